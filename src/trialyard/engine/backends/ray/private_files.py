"""Which files never travel to a node unasked: credentials, and whatever a link leads out to."""

import os
import re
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
    """`name` is a relative path, and a folder's ends in `/`."""
    return bool(_CREDENTIALS.fullmatch(_last_part(name)))


def may_be_private(name: str) -> bool:
    """For what git ignores: that is mostly data, unless it is hidden or named like a secret."""
    last = _last_part(name).rstrip("/")
    stem = last.partition(".")[0]
    return not stem or last.endswith(".key") or is_secret(stem)


def link_target(root: Path, name: str) -> Path | None:
    """Where `name` leads, if it is a link."""
    path = root / name
    return Path(os.path.realpath(path)) if path.is_symlink() else None


def names_down_to(path: Path, root: Path) -> list[str]:
    """Each folder between `root` and `path`, and then `path`, as `walk` would name them."""
    relative = path.relative_to(root)
    folders = [f"{folder}/" for folder in relative.parents[:-1]]
    return [*folders, f"{relative}{'/' * path.is_dir()}"]


def _last_part(name: str) -> str:
    return name[name.rstrip("/").rfind("/") + 1 :]
