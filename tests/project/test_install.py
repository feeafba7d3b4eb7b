"""The package works away from its checkout."""

import shlex
import sys
import sysconfig
import tomllib
import venv
from contextlib import closing

import pytest
import yaml
from packaging.requirements import Requirement

from harness import BIN, ROOT, Lab
from trialyard.core.errors import install_command


def test_a_wheel_runs_a_search_outside_the_checkout(lab):
    lab.run("python", "-m", "build", "--wheel", "--no-isolation", "--outdir", lab.folder, ROOT)
    [wheel] = lab.folder.glob("*.whl")
    environment = lab.folder / "env"
    venv.create(environment, symlinks=True)
    python = environment / "bin/python"
    lab.run("python", "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel)
    # Borrow the gigabytes of dependencies. A path named so has its own .pth files ignored.
    packages = environment / "lib/python{}.{}/site-packages".format(*sys.version_info)
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    nnictl = environment / "bin/nnictl"
    nnictl.write_text(f"#!{python}\n{(BIN / 'nnictl').read_text()}")
    nnictl.chmod(0o755)

    with closing(Lab(lab.folder / "user", programs=environment / "bin")) as user:
        location = user.run("python", "-c", "import trialyard; print(trialyard.__file__)").stdout
        assert location.startswith(str(packages))
        user.run("trialyard", "init", "work")
        config = user.folder / "work/experiments/digits.yml"
        settings = yaml.safe_load(config.read_text()) | {"maxTrialNumber": 2}
        del settings["assessor"]  # it would rightly stop a trial that drew hopeless parameters
        config.write_text(yaml.safe_dump(settings))
        trials = user.start(config).wait()
    assert [(trial.status, 0 < trial.final["default"] <= 1) for trial in trials] == [
        ("SUCCEEDED", True)
    ] * 2


def test_init_copies_the_workspace_and_overwrites_no_edit(lab):
    lab.run("trialyard", "init", "my work")
    lab.run("trialyard", "init", "my work")
    folders = {path.name for path in (lab.folder / "my work").iterdir()}
    assert folders == {"trials", "evaluators", "search_spaces", "experiments"}
    edited = lab.write("my work/trials/fashion.py", "mine")
    result = lab.run("trialyard", "init", "my work", check=False)
    assert (result.returncode, edited.read_text()) == (2, "mine")
    assert "fashion.py" in result.stderr


def test_help_loads_neither_torch_nor_nni(lab):
    lab.env["PYTHONPROFILEIMPORTTIME"] = "1"
    result = lab.run("trialyard", "--help")
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "nni", "numpy"}


@pytest.mark.parametrize("extra", ["bohb", "onnx", "ray", "tuners"])
def test_a_hint_installs_an_extras_libraries_and_not_a_package_of_our_name(extra):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    words = shlex.split(install_command(extra))
    named = {Requirement(word) for word in words[words.index("install") + 1 :]}
    assert words[:3] == [sys.executable, "-m", "pip"]
    assert named == set(map(Requirement, project["optional-dependencies"][extra]))


def test_the_hubs_locks_print_no_traceback_with_the_filelock_that_nni_pins(lab):
    script = f"""
        import site
        site.addsitedir({str(ROOT / "src")!r})  # with the hook as it is now
        from huggingface_hub.utils import WeakFileLock
        with WeakFileLock("download.lock"):
            print("locked")
    """
    result = lab.run("python", lab.write("download.py", script))
    assert (result.stdout, result.stderr) == ("locked\n", "")
