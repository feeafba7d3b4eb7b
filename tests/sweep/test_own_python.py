"""A sweep runs in the user's active environment, which has nothing of ours installed."""

import json
import os
import re
import sys

import pytest

from harness import BIN, ROOT, free_port
from sweeping import activate_environment, latest, started_warm, sweep
from trialyard.core.process import active_environment
from trialyard.results.provenance import read_starts
from trialyard.sweep.command import Command

DESCRIBING = """
    import importlib.util, json, os, shutil, sys

    was_loaded = sys.modules.get("own_library") is not None
    import own_library

    ours = [name for name in ("trialyard", "nni", "yaml") if importlib.util.find_spec(name)]
    seen = [sys.prefix, was_loaded, ours, shutil.which("trialyard"), os.environ["VIRTUAL_ENV"]]
    json.dump([*seen, sys.path[1:]], open("seen.json", "w"))
    print("acc", sys.argv[1])
"""


@pytest.mark.parametrize(
    ("command", "is_warm"),
    [("python train.py", True), ("train.py", True), ("sh -c 'python train.py $0'", False)],
)
def test_python_is_that_of_the_active_environment(lab, command, is_warm):
    prefix, packages = activate_environment(lab)
    (packages / "own_library.py").touch()
    lab.write("train.py", DESCRIBING)
    output = sweep(lab, "--maximize acc", f"{command} 'int(1,2)'")

    assert f"Trials run in the active environment, {prefix}" in output.stderr
    plain = lab.run(prefix / "bin/python", "-c", "import json, sys; print(json.dumps(sys.path))")
    for trial in latest(lab).trials:
        seen = json.loads((trial.folder / "output/seen.json").read_text())
        assert seen == [str(prefix), is_warm, [], None, str(prefix), json.loads(plain.stdout)[1:]]
    assert not lab.processes()


def test_a_resume_from_another_shell_keeps_the_environment(lab):
    plain = dict(lab.env)
    _, packages = activate_environment(lab)
    (packages / "own_library.py").touch()
    lab.write("train.py", DESCRIBING)
    sweep(lab, "--maximize acc --trials 1", "python train.py 'int(1,2)'")
    lab.run("trialyard", "resume", "--more", 1, "--port", free_port(), env=plain)
    assert [(one.succeeded, started_warm(one)) for one in latest(lab).trials] == [(True, True)] * 2


def test_the_recorded_versions_are_those_that_the_trials_ran_with(lab):
    _, packages = activate_environment(lab)
    lab.write(packages / "torch-1.2.dist-info/METADATA", "Name: torch\nVersion: 1.2\n")
    sweep(lab, "--maximize acc", "echo acc 'choice(1)'")
    [start] = read_starts(latest(lab).folder)
    assert (start["versions"]["torch"], "numpy" in start["versions"]) == ("1.2", False)


def test_a_missing_library_in_our_environment_says_to_activate_ones_own(lab):
    lab.write("train.py", DESCRIBING)
    output = sweep(lab, "--maximize acc", "python train.py 'int(1,9)'", check=False)
    assert "Trials ran in trialyard's own environment. Activate yours" in output.stderr


def test_a_script_that_calls_an_unrepaired_nni_is_each_trial_anew(lab):
    activate_environment(lab, has_libraries=True)
    script = """
        import nni, numpy

        nni.report_final_result({"acc": nni.get_next_parameter()["x"], "n": nni.get_sequence_id()})
    """
    lab.write("train.py", script)
    sweep(lab, "--maximize acc", "python train.py --x 'int(1,2)'")
    for trial in latest(lab).trials:
        assert (trial.score, trial.metrics["n"]) == (trial.parameters["x"], trial.number)
        assert started_warm(trial)


def test_the_first_python_on_the_path_decides_among_environments(tmp_path, monkeypatch):
    for name, mark in (("venv", "pyvenv.cfg"), ("conda", "conda-meta"), ("system", "lib")):
        (tmp_path / name / "bin").mkdir(parents=True)
        (tmp_path / name / mark).touch()
        (tmp_path / name / "bin/python").symlink_to(sys.executable)

    def active(*folders, **variables):
        monkeypatch.setenv("PATH", os.pathsep.join(str(tmp_path / one / "bin") for one in folders))
        for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
            monkeypatch.setenv(name, str(tmp_path / variables[name]) if name in variables else "")
        return os.path.basename(active_environment() or "ours")

    assert active("system") == "ours"
    assert active("conda", "system") == "conda"  # as in a container, with no variable
    assert active("conda", "venv", VIRTUAL_ENV="venv", CONDA_PREFIX="conda") == "conda"
    assert active("system", VIRTUAL_ENV="venv") == "venv"
    assert active(BIN.parent, "conda", VIRTUAL_ENV=BIN.parent, CONDA_PREFIX="conda") == "ours"


def test_another_version_in_the_folder_of_our_python_is_not_ours(tmp_path, monkeypatch):
    for name in ("python3.9", "python3.12"):
        (tmp_path / name).touch(0o700)
    (tmp_path / "python3").symlink_to("python3.12")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python3"))
    assert Command(["python3.12", "train.py"]).other_python is None
    assert Command(["python3.9", "train.py"]).other_python == str(tmp_path / "python3.9")


@pytest.mark.parametrize("name", ["evaluators/ranks", "evaluators/trainer_state"])
def test_what_combines_lightnings_ranks_loads_without_trialyard(name):
    source = (ROOT / f"src/trialyard/{name}.py").read_text()
    assert not re.search(r"(from|import) trialyard", source)
