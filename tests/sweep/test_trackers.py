"""A sweep takes its score from the real trackers, offline, and from a file of metrics."""

import json
import shutil
from pathlib import Path

import pytest

from harness import wait_for
from sweeping import activate_environment, latest, started_warm, sweep
from trialyard.sweep.output.series import ScoreDecision, Source

OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_TRACKING_URI": "mlruns",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}
SCRIPT = """
    import sys
    {setup}
    for step in range(1, 4):
        loss = float(sys.argv[1]) * 3e-7 / step
        print(f"epoch {{step}}/3 val/loss={{loss:.4f}}")
        {log}
"""
WRITER = "import SummaryWriter; writer = SummaryWriter()"
# The source, how the script sets it up and logs, and a file that shows the library's own work.
TRACKERS = {
    "torch": (
        Source.TENSORBOARD,
        f"from torch.utils.tensorboard {WRITER}",
        "writer.add_scalar('val/loss', loss, step); writer.add_scalar('n', scalar_value=step)",
        "runs/*/events.out.*",
    ),
    "tensorboardX": (
        Source.TENSORBOARD,
        f"from tensorboardX {WRITER}",
        "writer.add_scalars('val', {'loss': loss}, step); writer.add_scalar('n', step)",
        "runs/*/val/loss/events.out.*",
    ),
    "wandb": (
        Source.WANDB,
        "import wandb; wandb.init()",
        "wandb.log({'val': {'loss': loss}, 'note': 'text'}); wandb.summary['n'] = step",
        "wandb/offline-run-*/*.wandb",
    ),
    "wandb-disabled": (
        Source.WANDB,
        "import wandb; run = wandb.init(mode='disabled')",
        "run.log({'val/loss': loss}, step=step); run.summary['n'] = step",
        None,
    ),
    "mlflow": (
        Source.MLFLOW,
        "import mlflow",
        "mlflow.log_metric('val/loss', loss, step); mlflow.log_metrics({'n': step}, step)",
        "mlruns/*/*/metrics/val/loss",
    ),
}


@pytest.mark.parametrize("name", TRACKERS)
def test_the_exact_score_comes_from_the_tracker_in_a_python_without_trialyard(lab, name):
    source, setup, log, own_file = TRACKERS[name]
    activate_environment(lab, has_libraries=True)
    lab.env |= OFFLINE
    lab.write("train.py", SCRIPT.format(setup=setup, log=log))
    sweep(lab, "--minimize val_loss --no-early-stopping", "python train.py 'int(1,2)'")

    experiment = latest(lab)
    for trial in experiment.trials:
        assert trial.curve == [trial.parameters["arg2"] * 3e-7 / step for step in (1, 2, 3)]
        assert (trial.metrics["n"], started_warm(trial)) == (3, True)
        assert not own_file or list((trial.folder / "output").glob(own_file))
    decision = ScoreDecision.read(experiment.folder)
    assert (decision.source, decision.tells_progress) == (source, True)
    wait_for(lambda: not lab.processes())  # wandb's own monitor ends a moment after its script


def test_a_python_that_a_shell_starts_is_followed_and_keeps_its_sitecustomize(lab):
    lab.write("own/sitecustomize.py", "import os; os.environ['SCALE'] = '10'")
    lab.env |= OFFLINE | {"PYTHONPATH": str(lab.folder / "own")}
    script = """
        import os, sys, wandb

        wandb.init(mode="disabled")
        wandb.log({"Acc/val": f'{int(sys.argv[1]) * int(os.environ["SCALE"]):.15f}'})
        wandb.log({"lr": 0.1})
    """
    lab.write("train.py", script)
    command = "sh -c 'python train.py $0' 'choice(2)'"
    assert "from what it logs to wandb" in sweep(lab, "--maximize acc/val", command).stdout
    assert latest(lab).best().score == 20
    assert "it printed Acc/val, lr" in sweep(lab, "--maximize acc", command, check=False).stderr


SPAWNING = """
    import sys, torch.distributed, torch.multiprocessing
    from tensorboardX import SummaryWriter

    def train(rank):
        store = f"file://{sys.argv[1]}"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
        SummaryWriter("logs").add_scalar("acc", rank + 1, 1)
        torch.distributed.destroy_process_group()

    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
"""


def test_spawned_ranks_that_log_their_own_scores_to_one_folder_are_refused(lab):
    lab.env["GLOO_SOCKET_IFNAME"] = "lo"
    lab.write("train.py", SPAWNING)
    output = sweep(lab, "--maximize acc", "python train.py {trial_dir}/s 'choice(1)'", check=False)
    assert "2 runs, folds or ranks each give their own acc" in output.stderr


@pytest.mark.slow
def test_lightning_is_followed_in_a_python_without_trialyard(lab):
    activate_environment(lab, has_libraries=True)
    shutil.copy(Path(__file__).with_name("scripts") / "with_lightning_cli.py", lab.folder)
    command = "with_lightning_cli.py fit --model.lr 'loguniform(1e-3,1)' --trainer.max_epochs 3"
    output = sweep(lab, "--maximize val_acc --trials 1", command)
    assert "gave 3 points of val_acc, from what it logs in Lightning" in output.stdout
    assert started_warm(latest(lab).best())


APPENDING = """
    import json, os, sys, time

    x, path = int(sys.argv[1]), sys.argv[2]
    os.makedirs(os.path.dirname(path), exist_ok=True)
    for epoch in range(1, 10):
        with open(path, "a") as log:
            print(json.dumps({"val": {"acc": x * 10 + epoch}, "done": epoch / 9}), file=log)
        time.sleep(600 if (x, epoch) == (1, 6) else 0.3 if x == 1 else 0)
"""


@pytest.mark.parametrize(
    ("pattern", "path"), [("runs/*/log.txt", "runs/old/log.txt"), ("{trial_dir}/log.txt",) * 2]
)
def test_a_metrics_file_is_read_as_it_grows_without_the_users_own_rows(lab, pattern, path):
    lab.write("train.py", APPENDING)
    own = [lab.write(f"runs/{name}/log.txt", '{"val_acc": 500}\n') for name in ("old", "older")]
    flags = f"--maximize val_acc --progress done --metrics-file {pattern}"
    sweep(lab, flags, f"python train.py 'choice(9,8,7,1,start=[9,8,7])' {path}")

    trials = {trial.parameters["arg2"]: trial for trial in latest(lab).trials}
    assert (trials[9].curve, trials[1].status) == (list(range(91, 100)), "EARLY_STOPPED")
    assert [json.loads(file.read_text()) for file in own] == [{"val_acc": 500}] * 2


@pytest.mark.parametrize(("path", "problem"), [("../m.csv", "the same file"), (".", "a folder")])
def test_a_metrics_file_that_is_not_the_trials_own_is_refused(lab, path, problem):
    output = sweep(lab, f"--maximize a --metrics-file {path}", "echo 'int(1,2)'", check=False)
    assert (output.returncode, problem in output.stderr) == (2, True)
