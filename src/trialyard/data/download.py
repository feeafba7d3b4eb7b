"""Finds a data set's published files: in the cache, in a system package, or on the web.

The checksums are those that torchvision lists. Run as a program, this module prints the paths of
a source's files, so that the manager can send them to a Ray node.
"""

import gzip
import hashlib
import os
import sys
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from trialyard.core.errors import TrialyardError
from trialyard.core.files import atomic_write
from trialyard.core.process import cache_folder

WEIGHTS_FILE = "model.safetensors"  # in a network's repository on Hugging Face's hub


@dataclass(frozen=True)
class Source:
    """Where a data set is published, and the checksums of its files."""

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
        """Return the path of a verified copy of `file`, which is downloaded if there is none."""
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
    """On a Ray node, ask the manager's machine for `path`. Return whether it has arrived."""
    if not (relay := os.environ.get("TRIALYARD_RELAY")):
        return False
    import requests

    with requests.Session() as session:
        session.trust_env = False  # it is on loopback, whatever proxy is set
        session.put(relay, json={"type": "original", "source": source, "path": str(path)})
    return path.exists()


def _md5(content: bytes = b"") -> "hashlib._Hash":
    return hashlib.md5(content, usedforsecurity=False)


MNIST = Source(
    "mnist",
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    {
        "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
        "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
        "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
    },
)
FASHION_MNIST = Source(
    "fashion-mnist",
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    {
        "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
        "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
        "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
    },
    package="dataset-fashion-mnist",
    package_folder=Path("/usr/share/datasets/fashion-mnist"),
    unpacked_md5={
        "train-images-idx3-ubyte.gz": "f4a8712d7a061bf5bd6d2ca38dc4d50a",
        "train-labels-idx1-ubyte.gz": "9018921c3c673c538a1fc5bad174d6f9",
        "t10k-images-idx3-ubyte.gz": "8181f5470baa50b63fa0f6fddb340f0a",
        "t10k-labels-idx1-ubyte.gz": "15d484375f8d13e6eb1aabb0c3f46965",
    },
)
CIFAR_10 = Source(
    "cifar-10",
    "https://www.cs.toronto.edu/~kriz/",
    {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"},
)
FLOWERS_102 = Source(
    "flowers-102",
    "https://www.robots.ox.ac.uk/~vgg/data/flowers/102/",
    {
        "102flowers.tgz": "52808999861908f626f3c1f4e79d11fa",
        "imagelabels.mat": "e0620be6f572b9609742df49c70aed4d",
        "setid.mat": "a5357ecc9cb78c4bef273ce3793fc85c",
    },
)


def published_files(name: str) -> list[Path]:
    """Return the local paths of a data set's files, or of the weights of `timm/NAME`."""
    if name.startswith("timm/"):
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        cached = try_to_load_from_cache(name, WEIGHTS_FILE)
        return [Path(cached if isinstance(cached, str) else hf_hub_download(name, WEIGHTS_FILE))]
    known = {source.name: source for source in (MNIST, FASHION_MNIST, CIFAR_10, FLOWERS_102)}
    return list(map(known[name].fetch, known[name].md5))


if __name__ == "__main__":
    print(*published_files(sys.argv[1]), sep="\n")
