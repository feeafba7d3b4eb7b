"""Whichever way an experiment starts, only its owner can enter its folder."""

import stat

from harness import free_port
from tests.results.stored import Stored
from trialyard.results.folders import lock_experiment
from trialyard.sweep.search import new_folder
from trialyard.tune.command import _new_experiment


def mode_of(folder):
    return stat.S_IMODE(folder.stat().st_mode)


def test_a_folder_is_private_before_anything_is_written_to_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with new_folder() as sweeps, _new_experiment() as tunes, lock_experiment(tmp_path / "new"):
        assert [*map(mode_of, (sweeps, tunes, tmp_path / "new"))] == [0o700] * 3


def test_an_experiment_that_its_owner_has_shared_stays_shared(tmp_path):
    (folder := Stored(tmp_path / "one").save()).chmod(0o750)
    with lock_experiment(folder):
        assert mode_of(folder) == 0o750


def test_nnictl_creates_and_loads_private_experiments(lab):
    lab.run("nnictl", "create", "--config", lab.config(), "--port", free_port(), umask=0)
    [id_] = lab.listed()
    assert mode_of(folder := lab.home / "nni-experiments" / id_) == 0o700
    lab.run("nnictl", "stop", id_)
    lab.run("nnictl", "experiment", "save", id_)
    lab.run("trialyard", "rm", "--yes", id_)
    lab.run("nnictl", "experiment", "load", "-p", f"nni_experiment_{id_}.zip", "-c", ".")
    assert mode_of(folder) == 0o700
