"""Whatever cuts a write short, the folder keeps a whole model."""

import contextlib
import errno
import itertools
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
from torch import nn

from harness import ROOT
from models.bundles.checks import contents
from trialyard import load_model, save_model
from trialyard.core.errors import InputError
from trialyard.core.files import FolderLock
from trialyard.models.bundles.manifest import GUIDE, read_manifest

OLD = Path(__file__).with_name("bundle-v1")
NEW = ROOT / "tests/released/stored/bundles/network"
CHANGES = ("rename", "replace", "link", "unlink", "rmdir", "mkdir", "fsync")


@pytest.fixture
def folder(tmp_path):
    folder = shutil.copytree(OLD, tmp_path / "model")
    (folder / "mine.txt").write_text("kept")
    return folder


@contextlib.contextmanager
def before_each_change(act):
    def preceded(change):
        return lambda *arguments, **named: (act(), change(*arguments, **named))[1]

    with pytest.MonkeyPatch.context() as patch:
        for name in CHANGES:
            patch.setattr(os, name, preceded(getattr(os, name)))
        yield


def without_links(*_, **__):
    raise OSError(errno.EPERM, "Operation not permitted")


@pytest.mark.parametrize("link", [os.link, without_links], ids=["hard links", "none"])
def test_a_kill_at_any_instant_leaves_a_model_that_loads(trialyard, folder, monkeypatch, link):
    monkeypatch.setattr(os, "link", link)
    instants = []
    with before_each_change(lambda: instants.append(contents(folder))):
        trialyard("export", NEW, "-o", folder, "--force")
    old, new = (load_model(one).manifest["files"] for one in (OLD, NEW))
    seen = []
    for number, (files, _) in enumerate(itertools.groupby(instants)):
        for name, content in files.items():
            (path := Path(str(number), name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        left = Path(str(number))
        seen.append(load_model(left).manifest["files"])
        trialyard("export", left, "-o", left, "--force")  # the next writer tidies up
        assert read_manifest(left).files == seen[-1]
        assert set(os.listdir(left)) == {*seen[-1], "manifest.json", *GUIDE, "mine.txt"}
    assert [files for files, _ in itertools.groupby(seen)] == [old, new]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_export_says_what_is_left(trialyard, folder, monkeypatch, number):
    before = contents(folder)
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(number))
    said = trialyard("export", NEW, "-o", folder, "--force", code=128 + number)
    assert f"stopped by {number.name}; {folder} keeps its earlier model" in said
    said = trialyard("export", NEW, "-o", "new/model", code=128 + number)
    assert "no model was written. Nothing is lost: run the command again" in said
    assert (contents(folder), os.listdir()) == (before, ["model"])


def test_a_signal_during_the_move_lets_it_finish(trialyard, folder, monkeypatch):
    link = os.link
    monkeypatch.setattr(os, "link", lambda *two: (signal.raise_signal(signal.SIGTERM), link(*two)))
    assert "holds the new model" in trialyard("export", NEW, "-o", folder, "--force", code=143)
    assert read_manifest(folder).files == read_manifest(NEW).files
    assert not list(folder.glob(".*"))


def test_a_full_disk_keeps_the_earlier_model_and_says_what_to_do(trialyard, folder):
    before, limits = contents(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        said = [trialyard("export", NEW, "-o", one, "--force", code=1) for one in (folder, "new")]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert all("File too large. Nothing is lost: make room, and try again" in one for one in said)
    assert (contents(folder), os.listdir()) == (before, ["model"])


def test_a_second_writer_is_refused_and_told_who_writes(trialyard, folder):
    before, holder = contents(folder), f"model is in use by process {os.getpid()}"
    with FolderLock(folder):
        assert holder in trialyard("export", NEW, "-o", folder, "--force", code=2)
        assert holder in trialyard("export", NEW, "-o", folder, code=2)
        with pytest.raises(InputError, match=holder):
            save_model(nn.Linear(2, 2), folder, overwrite=True)
    assert contents(folder) == before
