"""`trialyard sweep`, `resume` and `rerun` on real scripts."""

import contextlib
import csv
import json
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness import BIN, Lab, free_port, wait_for
from sweeping import latest, started_warm, sweep
from trialyard.results.inventory import state_of

SCRIPTS = Path(__file__).with_name("scripts")


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A finished sweep of a script with argparse."""
    with contextlib.closing(Lab(tmp_path_factory.mktemp("tuned"))) as lab:
        shutil.copy(SCRIPTS / "with_argparse.py", lab.folder / "train.py")
        command = (
            "python train.py --lr 'loguniform(1e-4,1e-1,start=3e-4)' --opt='choice(adam,sgd)' "
            "'choice(--bias,)' --seed {seed} --out {trial_dir}"
        )
        output = sweep(lab, "--maximize val_acc --trials 5 --jobs 2 --seed 1", command)

        experiment = latest(lab)
        best, left = experiment.best(), lab.processes()
        yield SimpleNamespace(lab=lab, output=output, experiment=experiment, best=best, left=left)


def test_a_sweep_runs_its_trials_from_the_start_value(tuned):
    output, experiment = tuned.output, tuned.experiment
    assert (experiment.name, len(experiment.trials), output.stderr) == ("train", 5, "")
    assert experiment.trials[0].parameters["lr"] == 3e-4


def test_a_trial_keeps_its_curve_its_metrics_and_its_model(tuned):
    best = tuned.best
    assert (len(best.curve), set(best.metrics)) == (3, {"default", "val_acc", "loss"})
    assert (best.folder / "output/model.pt").exists()


def test_trials_start_warm(tuned):
    experiment = tuned.experiment
    assert all(map(started_warm, experiment.trials))


def test_the_end_shows_the_config_and_a_command_that_gives_the_best_score(tuned):
    lab, output, experiment, best = tuned.lab, tuned.output, tuned.experiment, tuned.best
    assert f"Config: {experiment.folder / 'config.yml'}" in output.stdout
    pasted = shlex.split(re.search("Best command:\n(.*)", output.stdout)[1])
    assert lab.run(*pasted).stdout.split("=")[-1] == f"{best.score:.4f}\n"


def test_a_sweep_leaves_no_process(tuned):
    left = tuned.left
    assert not left


NOISY = """
    import random, sys

    x, seed = float(sys.argv[1]), int(sys.argv[2])
    print(f"error: {(x > 2) * 10 + random.Random(f'{x} {seed}').random()} seed_used={seed}")
"""


@pytest.mark.slow
def test_a_search_goes_on_by_its_name_and_a_rerun_tells_a_lead_from_luck(lab):
    lab.write("noisy.py", NOISY)
    sweep(lab, "--minimize error --trials 2 --name mine", "noisy.py 'choice(1,2,3,4)' {seed}")
    resumed = lab.run("trialyard", "resume", "mine", "--more", 1, "--port", free_port())
    assert [trial.status for trial in latest(lab).trials] == ["SUCCEEDED"] * 3
    assert "trial 2 succeeded" in resumed.stdout
    assert "trial 1 succeeded" not in resumed.stdout
    lab.run("trialyard", "resume", "mine", "--budget", "5m", "--port", free_port())
    search = latest(lab)
    assert sorted(trial.parameters["arg1"] for trial in search.trials) == [1, 2, 3, 4]

    flags = ["--top", 3, "--seeds", 4, "--jobs", 2, "--port", free_port()]
    output = lab.run("trialyard", "rerun", "mine", *flags).stdout

    again, scores, seeds = latest(lab), {}, {}
    for trial in again.trials:
        scores.setdefault(trial.parameters["arg1"], []).append(trial.score)
        seeds.setdefault(trial.parameters["arg1"], set()).add(trial.metrics["seed_used"])
    assert set(scores) == {trial.parameters["arg1"] for trial in search.ranked()[:3]}
    assert len(seeds[1]) == 4
    assert seeds[1] == seeds[2]
    assert seeds[1].isdisjoint(trial.metrics["seed_used"] for trial in search.trials)
    assert f"{sum(scores[1]) / 4:.6g}" in output
    assert re.search(f"over trial {search.ranked()[2].number} is more than luck", output)
    leader = again.comparison.leader
    assert f"12/12 runs done, best mean {leader.mean:.6g} ({leader.name})" in output
    assert not re.search(r"Best: |best -?\d", output)
    candidates = {one.number: one.parameters for one in again.comparison.candidates}
    assert candidates == {trial.number: trial.parameters for trial in search.ranked()[:3]}
    assert f"In the rerun {again.id}," in lab.run("trialyard", "results", "mine").stderr


def test_any_program_is_stopped_early_and_its_values_pass_no_shell(lab):
    # awk holds its output back unless that is a terminal.
    program = """BEGIN {
        for (i = 1; i <= 9; i++) {
            printf "epoch %d/9 \\033[1mtop-1\\033[0m is %d, %s\\n", i, x * 10 + i, note
            if (x == 1 && i == 6) while (1) i = i
        }
    }"""
    command = f"awk -v 'x=choice(9,8,7,1,start=9)' -v 'note=choice($(touch hacked); *)' '{program}'"
    sweep(lab, r"--maximize top --seed 0 --pattern 'is\s(\d+)'", command)

    trials = {trial.parameters["x"]: trial for trial in latest(lab).trials}
    assert (trials[9].score, trials[9].curve) == (99, list(range(91, 100)))
    assert trials[1].status == "EARLY_STOPPED"
    assert "$(touch hacked); *" in (trials[9].folder / "trial.stdout").read_text().splitlines()[-1]
    assert not list(lab.folder.rglob("hacked"))
    assert not lab.processes()


def test_names_and_options_that_look_like_numbers_stay_text(lab):
    options = "\"choice('1e3',0o7,no)\""
    sweep(lab, "--maximize a --name 1e3", f"sh -c 'echo a=1' {options}")
    assert latest(lab).name == "1e3"
    assert {trial.parameters["arg3"] for trial in latest(lab).trials} == {"1e3", "0o7", "no"}


def test_a_script_with_nni_calls_reports_through_them(lab):
    script = """
        import nni

        x = nni.get_next_parameter()["x"]
        for step in range(2):
            print(f"acc={x + step + 0.123:.1f}")
            nni.report_intermediate_result({"acc": x + step + 0.123})
        nni.report_final_result({"acc": x + 5.5})
    """
    lab.write("train.py", script)
    output = sweep(lab, "--maximize acc --jobs 2", "python train.py --x 'int(10,11)' --out runs")
    best = latest(lab).best()
    assert (best.score, len(best.curve), best.curve[1]) == (16.5, 2, 12.123)
    assert "gave 2 points of acc, from its reports to NNI" in output.stdout


@pytest.mark.parametrize(
    ("ending", "most", "shown"),
    [("", 2, "it printed loss, accuracy"), ("1 / 0", 5, "ZeroDivisionError")],
)
def test_a_script_that_gives_no_score_stops_the_search(lab, ending, most, shown):
    script = f"import time\nprint('loss=0.5 accuracy: 0.9')\ntime.sleep(1)\n{ending}"
    lab.write("train.py", script)
    output = sweep(lab, "--maximize val_acc", "python train.py 'uniform(0,1)'", check=False)
    assert output.returncode == 1
    assert shown in output.stderr
    assert "| loss=0.5 accuracy: 0.9" in output.stderr
    assert len(latest(lab).trials) <= most
    assert state_of(latest(lab), is_live=False) == "failed"


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("--maximize a -- python missing.py x=int(1,2)", "there is no script missing.py"),
        ("--maximize a -- no-such-program x=int(1,2)", "there is no program"),
        ("--maximize a -- GPU=0 echo x=int(1,2)", "set a variable before `trialyard`"),
        ("--maximize a -- echo --lr 0.1", "has no distribution"),
        ("--maximize a -- echo x=int(2,1)", "x=int(2,1): the bounds are reversed"),
        ("--maximize a --minimize a -- echo x=int(1,2)", "'a' is a goal twice"),
        ("--maximize a --require b=5 -- echo x=int(1,2)", "'b=5' is no limit"),
        ("--maximize a --pattern [ -- echo x=int(1,2)", "--pattern [: unterminated"),
    ],
)
def test_bad_input_is_one_message_before_anything_starts(lab, arguments, problem):
    output = lab.run("trialyard", "sweep", *arguments.split(), check=False)
    [line] = output.stderr.splitlines()
    assert (output.returncode, problem in line) == (2, True), line
    assert not (lab.home / "nni-experiments").exists()


def test_a_killed_sweep_leaves_no_process(lab):
    command = ["--", "sh", "-c", f"touch {lab.folder}/started; sleep 600", "int(1,9)"]
    running = lab.spawn("trialyard", "sweep", "--maximize=a", f"--port={free_port()}", *command)
    wait_for((lab.folder / "started").exists)
    running.kill()
    running.communicate()
    wait_for(lambda: not lab.processes())
    assert [trial.status for trial in latest(lab).trials] == ["INTERRUPTED"]


def test_a_hydra_application(lab):
    overrides = "'model.n_estimators=logint(2,20)' 'model.max_features=choice(0.3,1.0)'"
    command = f"{BIN}/python {SCRIPTS}/with_hydra.py {overrides} hydra.run.dir={{trial_dir}}"
    sweep(lab, "--maximize validation_accuracy --trials 2", command)
    for trial in latest(lab).trials:
        logged = re.search(r"([\d.]+)%", (trial.folder / "output/with_hydra.log").read_text())
        assert trial.score == pytest.approx(float(logged[1]) / 100)
        assert started_warm(trial)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "goal"),
    [("lightning", "--maximize val_acc"), ("pytorch_lightning", "--minimize train_loss")],
)
def test_a_lightning_cli_application(lab, package, goal):
    source = (SCRIPTS / "with_lightning_cli.py").read_text()
    if package != "lightning":
        source = re.sub(r"\blightning(\.pytorch)?\b", package, source)
    lab.write("main.py", source)
    logger = "--trainer.logger CSVLogger --trainer.logger.save_dir {trial_dir}"
    command = f"python main.py fit --model.lr 'loguniform(1e-3,1)' --trainer.max_epochs 3 {logger}"
    sweep(lab, f"{goal} --trials 2", command)

    best, metric = latest(lab).best(), goal.split()[1]
    [log] = best.folder.glob("output/**/metrics.csv")
    logged = [row[metric] for row in csv.DictReader(log.read_text().splitlines())]
    assert best.curve == [float(value) for value in logged if value]
    assert (len(best.curve), best.score) == (3, best.curve[-1])
    assert started_warm(best)


@pytest.mark.slow
def test_hugging_faces_trainer(lab):
    flags = "--eval_strategy epoch --num_train_epochs 3 --output_dir {trial_dir} --report_to none"
    command = f"python {SCRIPTS}/with_hf_trainer.py --learning_rate 'loguniform(1e-4,1e-2)' {flags}"
    sweep(lab, "--minimize eval_loss --trials 2", command)

    best = latest(lab).best()
    history = json.loads((best.folder / "output/trainer_state.json").read_text())["log_history"]
    logged = [entry["eval_loss"] for entry in history if "eval_loss" in entry]
    assert best.curve == pytest.approx(logged, rel=1e-3)
    assert len(logged) == 3
    assert "eval_accuracy" in best.metrics


def test_a_burst_of_scores_is_stored_whole_and_in_order(lab):
    lab.write("train.py", "for epoch in range(450): print(f'epoch {epoch + 1} score {epoch}')")
    sweep(lab, "--maximize score --trials 1", "python train.py 'uniform(0,1)'")

    [trial] = latest(lab).trials
    assert (list(trial.curve), trial.score) == (list(range(450)), 449)
