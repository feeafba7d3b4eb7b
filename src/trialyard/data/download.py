"""Finds a data set's original files: in the cache, in a system package, or on the web."""

import gzip
import hashlib
import os
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from trialyard.core.errors import TrialyardError
from trialyard.core.files import atomic_write
from trialyard.core.process import cache_folder


@dataclass(frozen=True)
class Source:
    name: str
    url: str  # of the folder that holds the files
    md5: dict[str, str]  # by file name, as the files are published
    package: str = ""  # a Debian package with the same files
    package_folder: Path | None = None
    unpacked_md5: dict[str, str] = field(default_factory=dict)  # Debian compresses them anew

    @property
    def folder(self) -> Path:
        return cache_folder() / "downloads" / self.name

    def fetch(self, file: str) -> Path:
        """The path of a verified copy of `file`."""
        for folder in filter(None, (self.folder, self.package_folder)):
            if self._is_verified(folder / file):
                return folder / file
        if not (ask_relay(self.name, self.folder / file) and self._is_verified(self.folder / file)):
            self._download(file)
        return self.folder / file

    def _is_verified(self, path: Path) -> bool:
        try:
            with path.open("rb") as file:
                if hashlib.file_digest(file, _md5).hexdigest() == self.md5[path.name]:
                    return True
            if expected := self.unpacked_md5.get(path.name):
                return _md5(gzip.decompress(path.read_bytes())).hexdigest() == expected
        except (OSError, EOFError, zlib.error):
            pass
        return False

    def _download(self, file: str) -> None:
        import requests
        from rich.console import Console
        from rich.progress import DownloadColumn, Progress

        self.folder.mkdir(parents=True, exist_ok=True)
        columns = (*Progress.get_default_columns(), DownloadColumn())
        digest = _md5()
        try:
            with requests.get(self.url + file, stream=True, timeout=(10, 60)) as response:
                response.raise_for_status()
                total = int(response.headers.get("Content-Length", 0)) or None
                with (
                    atomic_write(self.folder / file) as copy,
                    Progress(*columns, console=Console(stderr=True)) as progress,
                ):
                    task = progress.add_task(file, total=total)
                    for chunk in response.iter_content(1 << 16):
                        copy.write(chunk)
                        digest.update(chunk)
                        progress.advance(task, len(chunk))
                    if digest.hexdigest() != self.md5[file]:
                        raise self._failure(file, "its checksum is wrong")
        except requests.HTTPError:
            raise self._failure(file, f"HTTP {response.status_code}") from None
        except requests.RequestException as error:
            raise self._failure(file, type(error).__name__) from None

    def _failure(self, file: str, reason: str) -> TrialyardError:
        install = f"run `sudo apt-get install {self.package}`, or " if self.package else ""
        return TrialyardError(
            f"cannot download {self.url}{file} ({reason}); "
            f"{install}copy {', '.join(self.md5)} into {self.folder}"
        )


def ask_relay(source: str, path: Path) -> bool:
    """On a Ray node, which may have no way to the web, get `path` from the manager's machine."""
    if not (relay := os.environ.get("TRIALYARD_RELAY")):
        return False
    import requests

    with requests.Session() as session:
        session.trust_env = False  # it is on loopback, whatever proxy is set
        session.put(relay, json={"type": "original", "source": source, "path": str(path)})
    return path.exists()


def _md5(content: bytes = b"") -> "hashlib._Hash":
    return hashlib.md5(content, usedforsecurity=False)
