"""One process at a time has an experiment, and a killed start leaves nothing behind."""

import os

import pytest

from harness import Experiment, choice, free_port, wait_for
from spies import ECHO, GATED, before_the_manager, waiting_at_gate
from trialyard.core.files import LOCK_FILE, holder

# With so many files open, the lock gets a high descriptor.
RESUME = """
    import os, sys
    from nni.experiment import Experiment

    files = [open(os.devnull) for _ in range(40)]
    Experiment(None, id=sys.argv[1]).resume(int(sys.argv[2]))
"""


def test_of_several_resumes_at_once_one_runs_and_only_its_manager_has_the_lock(lab):
    experiment = lab.create(GATED, {"x": choice(*range(8))}, maxTrialNumber=4)
    wait_for(lambda: waiting_at_gate(experiment))
    experiment.stop()
    lab.write("resume.py", RESUME)
    doors = [
        ("nnictl", "resume", experiment.id, "--port"),
        ("nnictl", "resume", experiment.id, "--foreground", "--port"),
        ("trialyard", "resume", experiment.id, "--port"),
        ("python", "resume.py", experiment.id),
    ]
    ports = [free_port() for _ in range(2)]
    racers = [lab.spawn(*doors[0], port) for port in ports]
    errors = [racer.communicate()[1] for racer in racers]
    assert sorted(racer.returncode for racer in racers) == [0, 2]
    assert "in use by" in "".join(errors)
    assert len(lab.processes("-m trialyard.engine ")) == 1

    experiment.stop()
    script = lab.spawn(*doors[3], port := free_port())
    wait_for(lambda: lab.listed()[experiment.id]["port"] == port)
    experiment = Experiment(lab, port)
    output = experiment.trials()[2].folder / "trial.stdout"
    wait_for(lambda: lab.processes("trial.py"))
    wait_for(lambda: lab.listed()[experiment.id]["status"] == "RUNNING" and output.exists())
    lock = str(experiment.folder / LOCK_FILE)
    holders = [one.pid for one in lab.processes() if lock in [f.path for f in one.open_files()]]
    assert holders == [experiment.manager.pid] == [holder(experiment.folder).pid]

    latest = experiment.folder.with_name("_latest")
    latest.unlink()
    before = lab.listed(), (experiment.folder / "versions.json").read_bytes()
    for door in doors[1:]:
        refused = lab.run(*door, port, check=False)
        assert refused.returncode == 2
        assert f"in use by process {experiment.manager.pid} " in refused.stderr
        assert "Traceback" not in refused.stderr
    assert (lab.listed(), (experiment.folder / "versions.json").read_bytes()) == before
    assert not os.path.lexists(latest)

    lab.write("go", "")
    assert script.wait(120) == 0
    assert [trial.final for trial in experiment.trials()] == [0, 1, 2, 3]
    assert holder(experiment.folder) is None


@pytest.mark.parametrize("command", [("trialyard", "run"), ("nnictl", "create", "--config")])
def test_a_launcher_that_is_killed_as_it_starts_leaves_no_manager(lab, command):
    # The launcher lists the experiment once it has started the manager, and waits here for that.
    (lab.home / "nni-experiments").mkdir()
    os.mkfifo(lab.home / "nni-experiments/.experiment")
    launcher = lab.spawn(*command, lab.config(ECHO), "--port", free_port())
    wait_for(lambda: lab.processes("-m trialyard.engine "))
    launcher.kill()
    launcher.wait()
    wait_for(lambda: not lab.processes(), timeout=60)


def test_a_manager_that_never_came_up_is_no_start_of_the_search(lab):
    before_the_manager(lab, "os._exit(1)")
    failed = lab.run("trialyard", "run", lab.config(ECHO), check=False)
    assert "manager ended as it started" in failed.stderr
    assert list(lab.folder.rglob("nnictl_stderr.log"))
    assert not list(lab.folder.rglob("versions.json"))
