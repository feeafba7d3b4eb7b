"""Copies the code folder to a machine, and a trial's folder there and back."""

import asyncio
import contextlib
import logging
import os
import tarfile
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import asyncssh

from trialyard.core.files import STDERR, STDOUT
from trialyard.engine.backends.ray.transfer import BATCH_BYTES, digest, inside, state_of, walk
from trialyard.engine.backends.ray.uploads import Uploads
from trialyard.engine.backends.ssh.link import Link

LOGS = [STDOUT, STDERR]
CONFIG_BYTES = 1 << 20  # a larger file is data

_log = logging.getLogger("NNIManager")


class Code:
    """An archive of the code folder as it is now, without credentials or links out of it."""

    def __init__(self, folder: Path, machines: list[Mapping[str, Any]]) -> None:
        uploads = Uploads(folder)
        names = uploads.code_files()
        logins = [name for name in names if _holds_a_login(folder / name, machines)]
        names = [name for name in names if name not in logins]
        if left := [*uploads.left_behind, *logins]:
            _log.info("Not sent to the machines, since they may be private: %s", ", ".join(left))
        states = ((name, state_of(folder / name) or (0, 0)) for name in names if name[-1] != "/")
        self.name = f"code-{digest(folder, states)[:8]}"  # of its folder on a machine
        self._archive = tempfile.TemporaryFile()  # noqa: SIM115  (for the manager's lifetime)
        with tarfile.open(
            None, "w:gz", self._archive, compresslevel=1, dereference=True
        ) as archive:
            for name in names:
                archive.add(folder / name, name, recursive=False, filter=_without_owner)
        self._archive.flush()

    async def send(self, link: Link, folder: str) -> None:
        archive, offset = f"{folder}.tar.gz", 0
        async with link.sftp.open(archive, "wb") as file:
            while data := os.pread(self._archive.fileno(), BATCH_BYTES, offset):
                offset += await file.write(data)
        await link.call("unpack", archive=archive, folder=folder)


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def _holds_a_login(path: Path, machines: list[Mapping[str, Any]]) -> bool:
    """Return whether it is a machine's key, or a config with a password or a passphrase."""
    if any(os.path.realpath(path) == os.path.realpath(m.get("sshKeyFile") or "") for m in machines):
        return path.is_file()
    if path.suffix not in (".yml", ".yaml", ".json") or not path.is_file():
        return False
    with path.open("rb") as file:
        text = file.read(CONFIG_BYTES).lower().replace(b"_", b"")
    return b"machinelist" in text and any(x in text for x in (b"passw", b"passphrase"))


class Mirror:
    """Keeps the folder `here` a copy of the trial's folder `there`."""

    def __init__(self, link: Link, here: Path, there: str) -> None:
        self._link, self.here, self.there = link, here, there
        self._fetched: dict[str, list[int]] = {}  # each file's size and time, as it was there
        self._files, self._logs = asyncio.Lock(), asyncio.Lock()
        self._is_open = False

    async def open(self, ran_there_last: bool) -> None:
        """Give a run what an earlier one left, so that it finds its checkpoints and its logs."""
        self.here.mkdir(parents=True, exist_ok=True)
        if await self._link.call("prepare", folder=self.there, keep=ran_there_last):
            for name, _ in walk(self.here, follow=False):
                await self._link.sftp.makedirs(self._path(name).rpartition(b"/")[0], exist_ok=True)
                await self._link.sftp.put(
                    os.fsencode(self.here / name),
                    self._path(name),
                    preserve=True,
                    follow_symlinks=True,
                )
        for name in LOGS:
            (self.here / name).touch()
        self._is_open = True

    async def fetch_logs(self) -> None:
        """Append what the trial has printed since the last time."""
        async with self._logs:
            if not self._is_open:
                return
            listed = await self._link.call("files", folder=self.there, names=LOGS)
            for name, (size, _) in listed.items():
                with (self.here / name).open("ab") as log:
                    if log.tell() > size:  # the trial has emptied it
                        log.seek(log.truncate(0))
                    if log.tell() < size:
                        async with self._link.sftp.open(self._path(name), "rb") as file:
                            while log.tell() < size and (
                                data := await file.read(BATCH_BYTES, log.tell())
                            ):
                                log.write(data)

    async def fetch(self) -> None:
        """Copy each file that has changed, and delete those that the trial has deleted."""
        await self.fetch_logs()
        async with self._files:
            if not self._is_open:
                return
            listed = await self._link.call("files", folder=self.there, names=None)
            for name, state in listed.items():
                if name not in LOGS and self._fetched.get(name) != state:
                    with contextlib.suppress(asyncssh.SFTPNoSuchFile):
                        await self._fetch_file(name)
                        self._fetched[name] = state
            self._delete_all_but([*listed, *LOGS])

    async def close(self, is_complete: bool) -> None:
        """Fetch no more. The machine's copy is deleted if this one `is_complete`."""
        async with self._files, self._logs:
            self._is_open = False
        if is_complete:
            await self._link.call("remove", folder=self.there)

    async def _fetch_file(self, name: str) -> None:
        """A file appears whole or not at all."""
        path = inside(self.here, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(".fetching")
        try:
            await self._link.sftp.get(
                self._path(name), os.fsencode(draft), preserve=True, follow_symlinks=True
            )
            draft.chmod(draft.stat().st_mode & 0o777 | 0o600)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def _delete_all_but(self, names: Iterable[str]) -> None:
        for name in dict(walk(self.here, follow=False)).keys() - names:
            (self.here / name).unlink(missing_ok=True)
            self._fetched.pop(name, None)

    def _path(self, name: str) -> bytes:
        return os.fsencode(f"{self.there}/{name}")
