"""Searches on a real Slurm. They are one module, so that they share it."""

import contextlib
import itertools
import json
import re

import pytest

from tests.engine.backends.machines import log_of, nodes_of
from tests.engine.backends.slurm.slurm_cluster import SlurmCluster, why_no_slurm
from tests.engine.backends.ssh.hosts import listening
from tests.harness import choice, wait_for
from trialyard.results.experiment import open_experiment

pytestmark = pytest.mark.slow

# Reports two epochs, which it saves, and waits for `go`. On SIGTERM it claims a final result.
WAITER = """
    import os, pathlib, signal, sys, time, nni

    x = nni.get_next_parameter()["x"]
    saved = pathlib.Path(os.environ["NNI_OUTPUT_DIR"], "saved")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(nni.report_final_result(-1)))
    os.write(1, b"resumes\\n" if saved.exists() else b"starts\\n")
    saved.touch()
    nni.report_intermediate_result(x)
    nni.report_intermediate_result(x + 0.5)
    held = b"x" * (400 << 20) if x == 400 else None
    while not any(map(os.path.exists, ["go", f"go-{x}"])):
        time.sleep(0.05)
    if x == 5:
        raise ValueError("five is wrong")
    nni.report_intermediate_result(x + 1)
    nni.report_final_result({"default": x, "gpus": os.environ.get("CUDA_VISIBLE_DEVICES")})
"""


@pytest.fixture(scope="module")
def slurm():
    if reason := why_no_slurm():
        pytest.skip(f"no Slurm cluster can be made: {reason}")
    with contextlib.closing(SlurmCluster()) as slurm:
        slurm.start()
        yield slurm


@pytest.fixture
def lab(slurm):
    with contextlib.closing(slurm.lab()) as lab:
        yield lab
    slurm.ask("scancel", "--user=root")
    wait_for(lambda: not slurm.jobs())


def create(lab, values, options="", **settings):
    command = f"trialyard-exec --slurm '{options}' trial.py"
    settings = {"trialCommand": command, "trialConcurrency": len(values), **settings}
    return lab.create(WAITER, {"x": choice(*values)}, **settings)


def running(experiment, count):
    def found():
        trials = [one for one in experiment.trials() if one.status == "RUNNING" and one.curve[1:]]
        return len(trials) == count and trials

    return wait_for(found)


def jobs_of(trial):
    return re.findall(r"as Slurm job (\d+)", log_of(trial))


def calls(lab, program):
    """When the user's processes called one of Slurm's programs."""
    rows = map(str.split, (lab.home / "calls").read_text().splitlines())
    return [float(row[0]) for row in rows if row[1] == program and "--test-only" not in row]


def messages(experiment):
    return [text or "" for [text] in experiment.query("select message from TrialJobEvent")]


def test_trials_wait_in_the_queue_get_their_gpus_and_report_with_no_open_port(slurm, lab):
    experiment = create(lab, (1, 2, 3, 4, 5, 6), "--gpus 1", maxTrialDuration="10m")
    started = running(experiment, 4)
    assert sorted(nodes_of(trial)[0] for trial in started) == ["n1", "n1", "n2", "n2"]
    assert {address for address, _ in listening(slurm.login)} == {"127.0.0.1"}
    wait_for(lambda: any(text.endswith("(Resources).") for text in messages(experiment)))
    waiting = [one for one in open_experiment(experiment.folder).trials if one.number > 3]
    assert [(one.status_word, one.seconds) for one in waiting] == [("waiting", None)] * 2

    lab.write("go", "")
    trials = {one.parameters["x"]: one for one in experiment.wait()}
    failed = trials.pop(5)
    assert (failed.status, len(jobs_of(failed))) == ("FAILED", 1)
    assert failed.message.endswith("ValueError: five is wrong")
    for x, trial in trials.items():
        assert (trial.status, trial.curve) == ("SUCCEEDED", [x, x + 0.5, x + 1])
        assert (log_of(trial, "trial.stdout"), log_of(trial, "trial.stderr")) == ("starts\n", "")
    assert sorted(trials[x].final["gpus"] for x in (1, 2, 3, 4)) == ["0", "0", "1", "1"]
    assert (len(calls(lab, "sbatch")), calls(lab, "sacct"), calls(lab, "scancel")) == (6, [], [])
    assert all(b - a >= 5 for a, b in itertools.pairwise(calls(lab, "squeue")))


def test_a_preempted_or_requeued_trial_goes_on_and_uses_up_no_retry(slurm, lab):
    lab.env["TRIALYARD_RETRIES"] = "0"
    experiment = create(lab, (1,), "--nodelist n1")
    [trial] = running(experiment, 1)
    [job] = jobs_of(trial)
    urgent = ["sbatch", "-p", "urgent", "-w", "n1", "-c", 2, "--wrap", "true"]
    for runs, push_aside in enumerate([urgent, ["scontrol", "requeue", job]], 2):
        slurm.ask(*push_aside)
        wait_for(lambda: f"queue as job {job}" in experiment.trials()[0].message)
        slurm.ask("scontrol", "update", f"JobId={job}", "StartTime=now")  # else in two minutes
        wait_for(lambda runs=runs: len(log_of(trial, "trial.stdout").split()) == runs)
        running(experiment, 1)
    lab.write("go", "")
    [trial] = experiment.wait()
    assert (trial.status, trial.curve, trial.final["default"]) == ("SUCCEEDED", [1, 1.5, 2], 1)
    assert log_of(trial, "trial.stdout").split() == ["starts", "resumes", "resumes"]
    assert jobs_of(trial) == [job] * 3


def test_a_trial_whose_job_is_preempted_for_good_or_cancelled_gets_a_new_one(slurm, lab):
    lab.env["TRIALYARD_RETRIES"] = "1"
    experiment = create(lab, (1,), "--partition spare")
    [trial] = running(experiment, 1)
    slurm.ask("sbatch", "-p", "urgent", "-w", "n1", "-c", 2, "--wrap", "true")
    wait_for(lambda: log_of(trial, "trial.stdout").count("resumes") == 1)
    slurm.ask("scancel", jobs_of(trial)[1])
    wait_for(lambda: log_of(trial, "trial.stdout").count("resumes") == 2)
    lab.write("go", "")
    assert [one.final["default"] for one in experiment.wait()] == [1]
    first, second, _ = jobs_of(trial)
    assert [text for text in messages(experiment) if "lost" in text] == [
        f"Attempt 1 was lost (Slurm preempted job {first}). It runs again.",
        f"Attempt 2 was lost (Slurm's job {second} ended as CANCELLED on n1). It runs again.",
    ]


def test_a_time_limit_and_a_lack_of_memory_are_named_and_not_retried(slurm, lab):
    experiment = create(lab, (1, 400), "--time 10 --mem 300")
    trial = wait_for(lambda: [one for one in experiment.trials()[:1] if one.curve[1:]])[0]
    slurm.ask("scontrol", "update", f"JobId={jobs_of(trial)[0]}", "TimeLimit=1")
    assert [len(jobs_of(one)) for one in experiment.wait()] == [1, 1]
    late, large = open_experiment(experiment.folder).trials
    assert (late.status_word, late.score) == ("timed out", 1.5)
    assert late.message == "Stopped at Slurm's time limit of 1:00."
    assert large.error == "Slurm killed it: out of memory with 300M; raise --mem in --slurm."


def test_a_stop_cancels_our_jobs_and_no_others_and_a_resume_goes_on(slurm, lab):
    experiment = create(lab, (1, 2, 3), "--exclusive")
    first, second = running(experiment, 2)
    name = f"--job-name=trialyard-{experiment.id}"
    [namesake] = slurm.ask("sbatch", "--parsable", "--hold", name, "--wrap", "true")
    [queued] = wait_for(lambda: {*slurm.jobs()} - {namesake, *jobs_of(first), *jobs_of(second)})
    slurm.ask("scontrol", "hold", queued)  # or it might start, and end by itself
    experiment.stop()
    wait_for(lambda: list(slurm.jobs()) == [namesake], timeout=20)
    assert len(calls(lab, "scancel")) == 1
    assert "KeyboardInterrupt" in log_of(first, "trial.stderr")
    assert not (experiment.folder / "slurm").exists()

    lab.write("go", "")
    experiment.resume()
    assert [one.final["default"] for one in experiment.wait()] == [1, 2, 3]
    assert log_of(first, "trial.stdout").split() == ["starts", "resumes"]


def test_a_resume_after_the_managers_death_adopts_its_jobs(slurm, lab):
    """One ends while the manager is down, one runs on, one starts, and one is still queued."""
    experiment = create(lab, (1, 2, 3, 4), "--exclusive")
    running(experiment, 2)
    wait_for(lambda: len(slurm.jobs()) == 4)
    [manager] = lab.processes("-m trialyard.engine ")
    manager.kill()
    lab.write("go-1", "")
    wait_for(lambda: sorted(slurm.jobs().values()) == ["PENDING", "RUNNING", "RUNNING"])

    experiment.resume()
    wait_for(lambda: experiment.trials()[0].status == "SUCCEEDED")
    lab.write("go", "")
    for x, trial in enumerate(experiment.wait(), 1):
        assert (trial.curve, trial.final["default"]) == ([x, x + 0.5, x + 1], x)
        assert (trial.status, log_of(trial, "trial.stdout")) == ("SUCCEEDED", "starts\n")
    assert len(calls(lab, "sbatch")) == 4


def test_the_jobs_of_a_deleted_experiment_end_by_themselves(slurm, lab):
    experiment = create(lab, (1, 2, 3), "--exclusive")
    running(experiment, 2)
    [manager] = lab.processes("-m trialyard.engine ")
    manager.kill()
    wait_for(lambda: not lab.processes("-m trialyard.engine "))
    lab.run("trialyard", "rm", "--yes", experiment.id)
    wait_for(lambda: not slurm.jobs())


def test_a_sweep_stops_bad_trials_early_and_keeps_the_winners_files(lab):
    script = """
        import argparse, os, time
        parser = argparse.ArgumentParser()
        parser.add_argument("--x", type=int, default=9)
        x = parser.parse_args().x
        for epoch in range(1, 11):
            print(f"epoch {epoch}/10 acc: {x + epoch / 100}")
            time.sleep(0.05 if x > 5 else 0.7)
        with open("model.pt", "w") as model:
            model.write(f"{x} {os.environ['OMP_NUM_THREADS']} {os.environ['SLURM_JOB_PARTITION']}")
    """
    folder = lab.write("code/train.py", script).parent
    command = ["python", "train.py", "--x", "choice(9,8,7,1,2,3)"]
    flags = ["--slurm", "-c 2 --partition urgent", "--maximize", "acc", "--seed", 0]
    lab.run("trialyard", "sweep", *flags, "--", *command, cwd=folder)
    trials = open_experiment(lab.home / "nni-experiments/_latest").trials
    assert any(one.status_word == "stopped early" and len(one.curve) < 10 for one in trials)
    lab.run("trialyard", "export", "-o", "best")
    assert (lab.folder / "best/model.pt").read_text() == "9 2 urgent"
    assert "starting cold" not in "".join(log_of(one, "trial.stderr") for one in trials)


def test_optimize_runs_each_call_in_a_job(lab):
    script = """
        import os, trialyard
        result = trialyard.optimize(
            lambda params: params["x"] + 10 * len(os.environ["CUDA_VISIBLE_DEVICES"].split(",")),
            {"x": [1, 2, 3]}, maximize="acc", jobs=3, slurm="--gpus 2",
        )
        print(sorted(result.trials.score))
    """
    said = lab.run("python", lab.write("code/search.py", script), cwd=lab.folder / "code")
    assert json.loads(said.stdout.splitlines()[-1]) == [21, 22, 23]


def test_run_takes_any_command_even_from_within_another_job(lab):
    lab.env |= {"SLURM_JOB_ID": "1", "SLURM_CPUS_PER_TASK": "64", "SQUEUE_PARTITION": "spare"}
    lab.write("run.sh", 'test "$OMP_NUM_THREADS" = 1 && exec python trial.py')
    script = (
        "import nni, time; time.sleep(7); nni.report_final_result(nni.get_next_parameter()['x'])"
    )
    config = lab.config(script, {"x": choice(42)}, trialCommand="sh run.sh")
    assert "score 42" in lab.run("trialyard", "run", config, "--slurm", "").stdout
    assert len(calls(lab, "sbatch")) == 1


def test_by_hand_the_command_runs_the_script_once_on_a_node(lab):
    lab.write("show.py", "import os; print(os.environ['SLURMD_NODENAME']); exit(7)")
    result = lab.run("trialyard-exec", "--slurm", "-w n2", "show.py", check=False)
    assert (result.returncode, result.stdout) == (7, "n2\n")


def test_a_trial_waits_while_the_limit_on_submitted_jobs_is_reached(slurm, lab):
    """Such a limit needs Slurm's database, so a script in front of `sbatch` gives its words."""
    refusing = f"""\
        #!/bin/sh
        test -e "$HOME/full" || exec {slurm.disk}/spies/sbatch "$@"
        echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1
    """
    lab.write("bin/sbatch", refusing).chmod(0o755)
    lab.env["PATH"] = f"{lab.folder}/bin:{lab.env['PATH']}"
    full, _ = lab.write("home/full", ""), lab.write("go", "")
    experiment = create(lab, (1, 2))
    wait_for(lambda: any("QOSMaxSubmitJobPerUserLimit" in text for text in messages(experiment)))
    full.unlink()
    assert [one.status for one in experiment.wait()] == ["SUCCEEDED"] * 2


def sweep_with(lab, options):
    lab.write("train.py", "print('acc: 1')")
    command = ["--maximize", "acc", "--", "python", "train.py", "choice(1,2)"]
    return lab.run("trialyard", "sweep", "--slurm", options, *command, check=False)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--partition gpu", "invalid partition specified: gpu"),
        ("--gpus 3", "node configuration is not available"),  # which two nodes have together
        ("--frob", "unrecognized option '--frob'"),
    ],
)
def test_what_slurm_refuses_gets_one_message_before_anything_starts(lab, options, cause):
    config = lab.config(trialCommand=f"trialyard-exec --slurm '{options}' trial.py")
    for refused in (sweep_with(lab, options), lab.run("trialyard", "check", config, check=False)):
        assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
        assert cause in refused.stderr
    assert not list(lab.home.glob("nni-experiments/*/db"))


def test_a_job_that_would_wait_for_ever_ends_the_search(slurm, lab):
    failed = sweep_with(lab, "--time 3:00:00")
    assert failed.returncode == 1
    assert "it would stay in the queue for ever (PartitionTimeLimit)" in failed.stderr
    assert not slurm.jobs()


def test_a_folder_that_the_nodes_lack_is_named(lab):
    lab.env["TRIALYARD_RETRIES"] = "0"
    lab.env["HOME"] = "/tmp"  # each machine has its own
    config = lab.config(trialCommand="trialyard-exec --slurm '' trial.py")
    failed = lab.run("trialyard", "run", config, check=False)
    assert failed.returncode == 1
    assert "before the trial started: every node needs /tmp/nni-experiments/" in failed.stderr
