"""What a trial finds in its copy of the working folder, and which of its writes are noticed."""

import contextlib
import os
from pathlib import Path

import pytest

from trialyard.sweep.command import Command
from trialyard.sweep.workspace import Workspace, WriteGuard


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "user/code/project").mkdir(parents=True)
    monkeypatch.chdir(folder)
    return folder


def make(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")


@contextlib.contextmanager
def trial(project, *words):
    """Yield the guard, in the trial's copy. Its files are then in `kept`, beside the user's."""
    guard, named = WriteGuard(), Command(["python", *words]).own_paths()
    workspace = Workspace(project, project.parents[2] / "experiments/id/copies", guard, named)
    try:
        with contextlib.chdir(workspace.folder):
            yield guard
        workspace.move_changes(project.parents[2] / "kept")
    finally:
        workspace.close()
        guard.close()


@pytest.mark.parametrize("words", [(), ("--data", "data"), ("--data=data/train/cats",)])
@pytest.mark.parametrize("count", [3, 300])
def test_a_walk_finds_all_of_the_data(project, words, count):
    make(*(f"data/train/cats/{n}.jpg" for n in range(count)), "data/val/cats/0.jpg")
    with trial(project, *words):
        assert len(list(Path("data").rglob("*.jpg"))) == count + 1
        assert sum(len(files) for _, _, files in os.walk("data")) == count + 1


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("lightning_logs/version_300/best.ckpt", ()),
        ("checkpoints/last.pt", ()),
        ("stuff/new/best.pt", ("--out", "stuff/new")),
    ],
)
def test_a_crowded_or_linked_folder_for_output_is_the_trials_own(project, tmp_path, path, words):
    make(*(f"{top}/version_{n}/a" for n in range(300) for top in ("lightning_logs", "stuff")))
    make(tmp_path / "scratch/last.pt")
    Path("checkpoints").symlink_to(tmp_path / "scratch")
    with trial(project, *words) as guard:
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text("new")
        assert guard.written() is None
    assert (tmp_path / "kept" / path).read_text() == "new"
    assert not Path(path).exists() or Path(path).read_text() == "mine"


@pytest.mark.parametrize("path", ["data/cache/x.npy", "linked/cache/x.npy", "../checkpoints/x.pt"])
def test_a_new_file_in_what_is_linked_is_noticed(project, tmp_path, path):
    make(*(f"data/images/{n}" for n in range(300)), "data/cache/a", "../checkpoints/a")
    make(tmp_path / "far/cache/a")
    Path("linked").symlink_to(tmp_path / "far")
    for folder in ("data/cache", "linked/cache", "../checkpoints"):
        Path(folder, "a").unlink()
        os.utime(folder, (0, 0))  # a folder's time is coarse
    with trial(project) as guard:
        assert guard.written() is None
        Path(path).touch()
        assert guard.written() == os.path.normpath(project / path)


def test_a_second_run_finds_the_firsts_files_and_another_trial_does_not(project, tmp_path):
    make("model.pt")
    paths, kept, origins = ("model.pt", "new/last.ckpt", "../beside.txt"), tmp_path / "kept", {}
    for run in ("1", "2", "another"):
        guard = WriteGuard()
        workspace = Workspace(project, tmp_path / "experiments/id/copies", guard)
        workspace.restore(kept, origins if run == "2" else {})
        with contextlib.chdir(workspace.folder):
            found = [Path(path).read_text() for path in paths if Path(path).exists()]
            Path("new").mkdir(exist_ok=True)
            for path in paths:
                Path(path).write_text(run)
        assert found == (["1"] * 3 if run == "2" else ["mine"])
        for path in kept.rglob("*"):
            os.utime(path, (0, 0))  # as a retry comes a second later
        origins = workspace.move_changes(kept)
        workspace.close()
        guard.close()
        assert sorted(origins) == ["model.pt", "new/last.ckpt", "parent/beside.txt"]


def test_in_the_home_folder_another_programs_files_stop_nothing(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    make(*(f"Downloads/{n}" for n in range(300)))
    with trial(project) as guard:
        make(project / "Downloads/paper.pdf")
        assert guard.written() is None
