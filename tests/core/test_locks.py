"""The lock on a folder, between real processes."""

import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from trialyard.core.files import LOCK_FILE, FolderInUse, FolderLock, Holder, holder


def test_a_second_taker_is_told_who_holds_the_folder(tmp_path):
    with FolderLock(tmp_path):
        assert holder(tmp_path).pid == os.getpid()
        named = f"the model is in use by process {os.getpid()} on {socket.gethostname()}"
        with pytest.raises(FolderInUse, match=named):
            FolderLock(tmp_path, "the model")
    assert holder(tmp_path) is None
    assert not list(tmp_path.iterdir())


def test_a_child_keeps_the_lock_until_it_is_killed(tmp_path):
    with FolderLock(tmp_path) as lock:
        child = subprocess.Popen(
            [sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE, pass_fds=[lock.fileno()]
        )
        lock.hand_over(child.pid, "the manager")
    with child:
        assert holder(tmp_path) == Holder(child.pid, socket.gethostname(), "the manager")
        with pytest.raises(FolderInUse, match=f"process {child.pid} .*the manager"):
            FolderLock(tmp_path)
        child.kill()
    assert (tmp_path / LOCK_FILE).exists()
    assert holder(tmp_path) is None
    FolderLock(tmp_path).release()


def test_a_query_writes_nothing(tmp_path):
    assert holder(tmp_path / "missing") is None
    assert holder(tmp_path) is None
    assert not list(tmp_path.iterdir())
    with FolderLock(tmp_path):
        (tmp_path / LOCK_FILE).chmod(0o444)
        assert holder(tmp_path).pid == os.getpid()


def test_a_query_never_makes_a_taker_fail(tmp_path):
    done = threading.Event()

    def ask():
        while not done.is_set():
            holder(tmp_path)

    with ThreadPoolExecutor() as pool:
        asking = pool.submit(ask)
        try:
            for _ in range(100):
                FolderLock(tmp_path).hand_over(os.getpid())  # leaves the file for the query
        finally:
            done.set()
        asking.result()


def test_removing_the_file_never_lets_two_takers_in(tmp_path):
    def take(_):
        for _ in range(200):
            with suppress(FolderInUse), FolderLock(tmp_path):
                (tmp_path / "inside").mkdir()  # fails if another is inside
                (tmp_path / "inside").rmdir()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(take, range(4)))
