"""Experiments on a file system like NFS, and on one without locks."""

import errno
import fcntl
import os
import shutil
import subprocess

import psutil
import pytest

from tests.results.stored import Stored
from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.files import LOCK_FILE
from trialyard.results import inventory
from trialyard.results.experiment import open_experiment
from trialyard.results.folders import lock_experiment
from trialyard.sweep.workspace import _take_slot


def imitate_nfs(monkeypatch):
    unlink, rmdir, hidden = os.unlink, os.rmdir, set()

    def open_files():
        return {file.path for file in psutil.Process().open_files()}

    def hide_if_open(path, *, dir_fd=None):
        path = os.path.realpath(path if dir_fd is None else f"/proc/self/fd/{dir_fd}/{path}")
        if path not in open_files():
            return unlink(path)
        hidden.add(name := os.path.join(os.path.dirname(path), ".nfs0001"))
        os.rename(path, name)

    def drop_closed_first(path, **options):
        for name in filter(os.path.exists, hidden - open_files()):
            unlink(name)
        rmdir(path, **options)

    monkeypatch.setattr(os, "unlink", hide_if_open)
    monkeypatch.setattr(os, "rmdir", drop_closed_first)


@pytest.fixture
def nfs(tmp_path, monkeypatch):
    """A folder where a deleted file stays under a hidden name while it is open, as FUSE does it."""
    (disk := tmp_path / "disk").mkdir()
    (mounted := tmp_path / "mounted").mkdir()
    monkeypatch.setenv("HOME", str(mounted))
    command = ["bindfs", "--no-allow-other", disk, mounted]
    if shutil.which("bindfs") and subprocess.run(command).returncode == 0:
        yield mounted
        subprocess.run(["fusermount", "-uz", mounted], check=True)
    else:
        imitate_nfs(monkeypatch)
        yield mounted


def stored_in(folder):
    stored = Stored(folder)
    stored.trial({"x": 1}, 1)
    return stored.save()


def test_an_experiment_is_deleted_where_open_files_linger(nfs, monkeypatch):
    inventory.remove([stored_in(nfs / "one"), stored_in(nfs / "two")])
    assert not list(nfs.iterdir())

    monkeypatch.setattr(inventory, "CLOSING_SECONDS", 0.1)
    (folder := stored_in(nfs / "watched")).joinpath("log").mkdir(exist_ok=True)
    (folder / "trials").mkdir()
    with (folder / "trials/read.txt").open("w"), pytest.raises(TrialyardError, match="file open"):
        inventory.remove([folder])
    monkeypatch.setattr(inventory, "CLOSING_SECONDS", 60)
    inventory.remove([folder])
    assert not list(nfs.iterdir())


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_without_locks_results_are_read_and_writers_are_told_why_not(tmp_path, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    folder = stored_in(tmp_path / "one")
    monkeypatch.setattr(fcntl, "flock", refuse)
    for write in (lock_experiment, lambda _: inventory.remove([folder]), _take_slot):
        with pytest.raises(InputError, match=f"the file system of {folder} has no locks"):
            write(folder)
    assert not (folder / LOCK_FILE).exists()
    (folder / LOCK_FILE).touch()  # as a copy from another disk may have it
    assert open_experiment(folder).best().score == 1
