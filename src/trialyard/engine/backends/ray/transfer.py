"""Lists the files that may leave this machine, and packs them into messages of a bounded size."""

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from trialyard.core.masking import is_secret

_CREDENTIALS = re.compile(
    r"\.(ssh|aws|azure|gcloud|gnupg|kube|docker|kaggle|oci|ray|secrets?)/|gcloud/"
    r"|\.env(rc|[._-](?!example|sample|template).*)?|.*\.(env|pem|p12|pfx|keytab|kdbx)"
    r"|\.(netrc|pypirc|npmrc|pgpass|s3cfg|boto|git-credentials|vault-token|databrickscfg)"
    r"|\.\w+_history|id_(rsa|dsa|ecdsa|ed25519)(_sk)?|kaggle\.json|rclone\.conf"
    r"|(\.?secrets?|credentials|client_secret.*|service[_-]account.*)\.(json|toml|ya?ml)"
)


def is_credential(name: str) -> bool:
    """Return whether a relative path is a usual home of credentials. A folder's ends in `/`."""
    return bool(_CREDENTIALS.fullmatch(_last_part(name)))


def may_be_private(name: str) -> bool:
    """Return whether a file that git ignores is hidden or named like a secret, and so no data."""
    last = _last_part(name).rstrip("/")
    stem = last.partition(".")[0]
    return not stem or last.endswith(".key") or is_secret(stem)


def link_target(root: Path, name: str) -> Path | None:
    """Return where `name` leads, if it is a link."""
    path = root / name
    return Path(os.path.realpath(path)) if path.is_symlink() else None


def names_down_to(path: Path, root: Path) -> list[str]:
    """Return each folder between `root` and `path`, and then `path`, as `walk` names them."""
    relative = path.relative_to(root)
    folders = [f"{folder}/" for folder in relative.parents[:-1]]
    return [*folders, f"{relative}{'/' * path.is_dir()}"]


def _last_part(name: str) -> str:
    return name[name.rstrip("/").rfind("/") + 1 :]


BATCH_BYTES = 4 << 20
PIECE_OVERHEAD = 1024  # so that a batch of empty files ends too

State = tuple[int, int]  # a file's size and the time of its last change
Piece = tuple[str, int, bytes, int]  # a file's name, an offset, the bytes there, its permissions


def walk(
    root: Path, skip: Callable[[str], bool] = lambda _: False, follow: bool = True
) -> Iterator[tuple[str, State]]:
    """Yield the plain files under `root`, by relative name. A folder's ends in `/` for `skip`."""

    def visit(prefix: str, above: frozenset[tuple[int, int]]) -> Iterator[tuple[str, State]]:
        try:
            entries = sorted(os.scandir(root / prefix), key=lambda entry: entry.name)
        except FileNotFoundError:
            return
        for entry in entries:
            name = prefix + entry.name
            try:
                found = entry.stat()
            except OSError:  # deleted meanwhile, or a link to nothing
                continue
            place = (found.st_dev, found.st_ino)
            may_enter = stat.S_ISDIR(found.st_mode) and (follow or not entry.is_symlink())
            if stat.S_ISREG(found.st_mode) and not skip(name):
                yield name, (found.st_size, found.st_mtime_ns)
            elif may_enter and place not in above and not skip(f"{name}/"):
                yield from visit(f"{name}/", above | {place})

    with contextlib.suppress(FileNotFoundError):
        found = root.stat()
        yield from visit("", frozenset({(found.st_dev, found.st_ino)}))


def state_of(path: Path) -> State | None:
    with contextlib.suppress(OSError):
        found = path.stat()
        return found.st_size, found.st_mtime_ns
    return None


def contents(
    path: Path, skip: Callable[[str], bool] = is_credential
) -> Iterator[tuple[str, State]]:
    """Yield a file, or a folder's files without credentials, named from the folder above."""
    if path.is_dir():
        yield from ((f"{path.name}/{name}", state) for name, state in walk(path, skip))
    elif state := state_of(path):
        yield path.name, state


def digest(path: Path, files: Iterable[tuple[str, State]]) -> str:
    """Return a hash of a path and of its files' names, sizes and times."""
    return hashlib.sha256(ascii([str(path), *files]).encode()).hexdigest()[:24]


def batches(root: Path, names: Iterable[str]) -> Iterator[list[Piece]]:
    """Yield the content of the named files in batches, and leave out any that is gone."""
    batch: list[Piece] = []
    size = 0
    for name in names:
        with contextlib.suppress(FileNotFoundError), (root / name).open("rb") as file:
            found, offset = os.fstat(file.fileno()), 0
            while (data := file.read(min(BATCH_BYTES, found.st_size - offset))) or not offset:
                batch.append((name, offset, data, found.st_mode & 0o777))
                offset, size = offset + len(data), size + len(data) + PIECE_OVERHEAD
                if size >= BATCH_BYTES:
                    yield batch
                    batch, size = [], 0
                if not data:
                    break
    if batch:
        yield batch


def write_batch(root: Path, batch: list[Piece]) -> None:
    for name, offset, data, permissions in batch:
        path = inside(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab" if offset else "wb") as file:
            file.write(data)
        path.chmod(permissions | 0o600)


def inside(root: Path, name: str) -> Path:
    """Return `root / name`, or raise ValueError if the name would lead out of `root`."""
    if name.startswith("/") or ".." in name.split("/"):
        raise ValueError(f"{name!r} is no name of a file in {root}")
    return root / name
