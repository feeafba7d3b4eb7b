"""The environment variables of a search, so that a resume gives its trials the same.

No secret is stored: of a variable that may be one, only the name and perhaps a short checksum.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.files import atomic_write
from trialyard.core.masking import is_secret, masked_line
from trialyard.core.text import printable, say
from trialyard.results.code import read_revisions
from trialyard.results.experiment import open_experiment

ENVIRONMENT_FILE = "environment.json"
ENVIRONMENT_VERSION = 1
LONGEST_SCRIPT = 1 << 20  # bytes that are searched for a variable's name

# These describe a login, a job, a machine or one run of trialyard. They are never stored.
_OF_THE_SESSION = re.compile(
    r"_.*|HOME|USER(NAME)?|LOGNAME|SHELL|SHLVL|(OLD)?PWD|HOST(NAME)?|MAIL|TMP(DIR)?|TEMP|LANG(UAGE)?"
    r"|PATH|MANPATH|INFOPATH|PS\d|PROMPT.*|HIST[A-Z]*|LESS[A-Z]*|PAGER|EDITOR|VISUAL|BROWSER"
    r"|TERM|TERM(_|INFO|CAP).*|(LS_?|NO_|FORCE_|CLI)?COLOR(S|TERM|FGBG)?|COLUMNS|LINES|STY|WINDOW(ID)?"
    r"|(WAYLAND_)?DISPLAY|XAUTHORITY|TMUX.*|INVOCATION_ID|JOURNAL_STREAM|KRB5CCNAME|MOTD_SHOWN"
    r"|(LC|SSH|XDG|DBUS|GPG|GNOME|KDE|VSCODE|GIT|WSL|SUDO|SYSTEMD|BASH|JPY|JUPYTER(HUB)?)_.*"
    r"|(SLURM[A-Z]*|PBS|LSB|LSF|SGE|PMIX?|OMPI|KUBERNETES|CONDA|MAMBA|PYENV|LMOD|NNI)_.*"
    r"|VIRTUAL_ENV.*|PYTHONHOME|(?i:(https?|ftp|all|no)_proxy)|TRIALYARD_(?!DATA$|SEED$).*"
)
# These say where to run. A resume may be given others, and else gets the search's.
_OF_RESOURCES = re.compile(
    r"[A-Z]+_VISIBLE_DEVICES|\w+_NUM_THREADS|LD_LIBRARY_PATH|CUDA_HOME|RAY_ADDRESS|TRIALYARD_DATA"
)
# A new token changes no score, so these do not even get a checksum.
_CREDENTIAL = re.compile(
    r"TOKEN(?!S|I[SZ])|SECRET|PASS(W|PHRASE|$|_)|PWD|_PW$|CRED|AUTH(?!OR(S?$|_))|COOKIE|API_?KEY"
    r"|ACCESS_?KEY|PRIVATE|(^|_)(PAT|PIN|JWT)$",
    re.IGNORECASE,
)
_MAYBE_SECRET = re.compile(r"KEY|WEBHOOK|DSN|CONNECTION|SIGNATURE|SALT|LICENSE", re.IGNORECASE)
_RANDOM = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{16,}|[A-Za-z\d]{24,}|-----BEGIN")


def record_environment(folder: Path) -> None:
    """Store this process's variables as those of a new search."""
    values, withheld = {}, {}
    for name, value in sorted(_own(os.environ).items()):
        if _must_be_withheld(name, value):
            withheld[name] = _checksum(name, value)
        else:
            values[name] = value
    stored = {"version": ENVIRONMENT_VERSION, "values": values, "withheld": withheld}
    with atomic_write(folder / ENVIRONMENT_FILE, permissions=0o600) as file:
        file.write(json.dumps(stored, indent=1).encode())


def restore_environment(folder: Path) -> dict[str, str]:
    """Return the whole environment for a resume, and say how it differs from this process's.

    Raises InputError if the search's code names a withheld variable that is missing or changed.
    """
    if not (folder / ENVIRONMENT_FILE).exists():  # it began with stock NNI or an earlier release
        record_environment(folder)
    values, withheld = _read(folder / ENVIRONMENT_FILE)
    now = _own(os.environ)
    kept = {
        name: value
        for name, value in now.items()
        if _OF_RESOURCES.fullmatch(name)
        or name in withheld
        or (name not in values and _must_be_withheld(name, value))
    }
    lost = [
        name
        for name, checksum in withheld.items()
        if name not in now or _checksum(name, now[name]) != checksum
    ]
    if needed := _named_in_code(folder, lost):
        raise InputError(
            printable(
                f"the search's code uses {', '.join(needed)}, which is unset or has another value "
                "here. It may be a secret, so it was not stored. Resume from a shell that has it "
                f"as at the start, or else take it out of {folder / ENVIRONMENT_FILE}"
            )
        )
    result = values | kept
    if changed := sorted({name for name, _ in result.items() ^ now.items()}):
        say(
            f"note: trials get {', '.join(changed)} as at the search's start, and not as here. "
            f"To change that, edit {folder / ENVIRONMENT_FILE}"
        )
    if lost:
        say(f"note: unset or changed since the start, and not stored: {', '.join(lost)}")
    return {name: value for name, value in os.environ.items() if name not in now} | result


def _own(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: x for name, x in variables.items() if not _OF_THE_SESSION.fullmatch(name)}


def _must_be_withheld(name: str, value: str) -> bool:
    if not value or (value.startswith("/") and all(map(os.path.exists, value.split(os.pathsep)))):
        return False
    is_named_so = is_secret(name) or _CREDENTIAL.search(name) or _MAYBE_SECRET.search(name)
    return bool(is_named_so or _RANDOM.search(value) or masked_line(value) != value)


def _checksum(name: str, value: str) -> str:
    """Sixteen bits notice a change, and are too few to give the value away."""
    if _CREDENTIAL.search(name):
        return ""
    return hashlib.sha256(os.fsencode(masked_line(value))).hexdigest()[:4]


def _read(file: Path) -> tuple[dict[str, str], dict[str, str]]:
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        stored = json.loads(file.read_bytes())
        if stored["version"] > ENVIRONMENT_VERSION:
            raise TrialyardError(f"{file} has version {stored['version']}; upgrade trialyard")
        values, withheld = stored["values"], stored["withheld"]
        if all(isinstance(one, str) for one in (*values.values(), *withheld.values())):
            return values, withheld
    raise InputError(
        f"{file} is damaged: each variable's value must be a JSON string. Mend it, or delete it "
        "to go on with this shell's variables"
    )


def _named_in_code(folder: Path, names: list[str]) -> list[str]:
    if not names:
        return []
    words = {word for text in _code(folder) for word in re.findall(r"\w+", text)}
    return [name for name in names if name in words]


def _code(folder: Path) -> Iterator[str]:
    """The trials' command, the scripts that it names, and the files of a sweep's code."""
    experiment = open_experiment(folder, curves=False)
    yield experiment.trial_command
    place = Path(experiment.trial_setting("trialCodeDirectory") or ".")
    files = [place / name for name in re.findall(r"[\w./-]+\.\w+", experiment.trial_command)]
    files += [Path(name) for last in read_revisions(folder)[-1:] for name in last.files]
    for file in filter(os.path.isfile, files):
        with contextlib.suppress(OSError), file.open(errors="replace") as script:
            yield script.read(LONGEST_SCRIPT)
