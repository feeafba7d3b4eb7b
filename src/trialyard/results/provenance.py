"""What it takes to run a search or a trial again: its software, variables, command and seed.

No secret is stored: of a variable that may be one, only the name and perhaps a short checksum.
"""

import contextlib
import hashlib
import itertools
import json
import os
import platform
import re
import shlex
import time
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.files import MODEL_FOLDER, atomic_write
from trialyard.core.masking import is_secret, masked_line
from trialyard.core.objective import SCORE
from trialyard.core.process import PRECISION_VARIABLE
from trialyard.core.text import printable, say
from trialyard.results.code import read_revisions
from trialyard.results.comparison import rerun_arguments
from trialyard.results.experiment import Experiment, open_experiment
from trialyard.results.records import TrialRecord

VERSIONS_FILE = "versions.json"
VERSIONS_VERSION = 1
PACKAGES = (
    "trialyard",
    "nni",
    "torch",
    "torchvision",
    "pytorch-lightning",
    "scikit-learn",
    "numpy",
)


def record_start(folder: Path, cores: int, precision: str = "auto", command: str = "") -> None:
    """Store the software that a search runs on, each time that it starts or resumes.

    A failure never stops the search. A report then says that the versions are unknown.
    """
    versions = {"Python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    for flag in _sweep_flags(command):
        if flag.startswith("--environment="):
            ours = {name: versions[name] for name in ("trialyard", "nni") if name in versions}
            versions = _versions_in(Path(flag.partition("=")[2])) | ours
    system = f"{platform.system()} {platform.machine()}"
    start = {"time": time.time(), "system": system, "cores": cores, "versions": versions}
    with contextlib.suppress(OSError, InputError):
        starts = [*read_starts(folder), start]
        stored = {"version": VERSIONS_VERSION, "precision": precision, "starts": starts}
        with atomic_write(folder / VERSIONS_FILE) as file:
            file.write(json.dumps(stored, indent=1).encode())


def _versions_in(environment: Path) -> dict[str, str]:
    """Return the versions in the user's own environment, in which a sweep's trials run."""
    versions = {}
    for packages in {path.resolve() for path in environment.glob("lib/python*/site-packages")}:
        versions["Python"] = packages.parent.name.removeprefix("python")
        for name in PACKAGES:
            for found in metadata.distributions(name=name, path=[str(packages)]):
                versions[name] = found.version
    return versions


def search_precision(folder: Path, is_new: bool = False) -> str:
    """Return the TRIALYARD_PRECISION of a search's trials: as it is set here, else as it was.

    A search that has recorded none began before `auto` could mean bf16, so it stays in fp32.
    """
    if given := os.environ.get(PRECISION_VARIABLE) or (is_new and "auto"):
        return given
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return str(json.loads((folder / VERSIONS_FILE).read_bytes())["precision"])
    return "fp32"


def read_starts(folder: Path) -> list[dict[str, Any]]:
    """Read the recorded starts, oldest first. Stock NNI and a damaged record give none."""
    try:
        stored = json.loads((folder / VERSIONS_FILE).read_bytes())
        if stored["version"] <= VERSIONS_VERSION:
            keys = {"time": float, "system": str, "cores": int, "versions": dict}
            return [{key: kind(one[key]) for key, kind in keys.items()} for one in stored["starts"]]
    except (OSError, ValueError, LookupError, TypeError):
        return []
    raise InputError(f"{folder / VERSIONS_FILE} has version {stored['version']}; upgrade trialyard")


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
    """Return sixteen bits, which notice a change and are too few to give the value away."""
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
    """Yield the trials' command, the scripts that it names, and the files of a sweep's code."""
    experiment = open_experiment(folder, curves=False)
    yield experiment.trial_command
    place = Path(experiment.trial_setting("trialCodeDirectory") or ".")
    files = [place / name for name in re.findall(r"[\w./-]+\.\w+", experiment.trial_command)]
    files += [Path(name) for last in read_revisions(folder)[-1:] for name in last.files]
    for file in filter(os.path.isfile, files):
        with contextlib.suppress(OSError), file.open(errors="replace") as script:
            yield script.read(LONGEST_SCRIPT)


SWEEP_COMMAND = re.compile(r"-m trialyard\.sweep\.\w+_trial .*? --seed=(\d+)")
# Outside an experiment the warm launcher is only a slower `python`.
_LAUNCHER = re.compile(
    r"(?:\A\s*|(?<=\)\); ))(?:'[^']*/trialyard-exec'|(?:\S*/)?trialyard-exec)"
    r"(?=\s+(?!--ray|--slurm))"
)
_ONE_PLAIN_COMMAND = re.compile(r"""(?:'[^']*'|"[^"$`\\]*"|[^;&|()$`\n'"\\])*""")


def repeat_command(experiment: Experiment, trial: TrialRecord, cores: int | None) -> str | None:
    """Return a shell command that runs the trial again.

    It hands the script its parameters as NNI does, so any script will do.
    """
    command, folder = experiment.trial_command, experiment.trial_setting("trialCodeDirectory")
    if not command or trial.sent is None:
        return None
    variables = {"NNI_TRIAL_SEQ_ID": str(trial.number)}
    # torch's sums, and so its scores, depend on the threads. Older experiments did not store them.
    concurrency = experiment.config.get("trialConcurrency") or 1
    if threads := trial.ending.threads or (cores and max(1, cores // concurrency)):
        variables["OMP_NUM_THREADS"] = str(threads)
    has_trained_a_network = (
        trial.folder / MODEL_FOLDER
    ).exists() and "-m trialyard." not in command
    if has_trained_a_network and (precision := search_precision(experiment.folder)) != "auto":
        variables[PRECISION_VARIABLE] = precision
    variables["TRIALYARD_PARAMETERS"] = json.dumps(trial.sent)
    command = _LAUNCHER.sub("python", command).strip()
    if not _ONE_PLAIN_COMMAND.fullmatch(command):
        command = f"bash -c {shlex.quote(command)}"  # so that each of its parts gets the variables
    settings = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
    return f"cd {shlex.quote(folder or '.')} && \\\n{settings} \\\n{command}"


def cores_of(trial: TrialRecord, starts: list[dict[str, Any]]) -> int | None:
    """Return the number of cores of the machine on which the trial ended."""
    before = [start for start in starts if start["time"] <= (trial.ended or 0)]
    return before[-1]["cores"] if before else None


def is_rerun(experiment: Experiment) -> bool:
    """Return whether `trialyard rerun` made the experiment."""
    return bool(rerun_arguments(experiment.config))


def seed_given(experiment: Experiment, trial: TrialRecord) -> int | None:
    """Return the seed that `sweep`, `optimize` or `rerun` gave the trial."""
    if arguments := rerun_arguments(experiment.config):
        return int(arguments["first_seed"] + trial.number // len(arguments["points"]))
    first = SWEEP_COMMAND.search(experiment.trial_command)
    return int(first[1]) + trial.number if first else None


def score_name(experiment: Experiment) -> str | None:
    """Return the name of the metric that is the score, if the goals or the command tell it."""
    if (named := experiment.objective.metrics[0]) != SCORE:
        return named
    flags = (flag.partition("=") for flag in _sweep_flags(experiment.trial_command))
    return next((value for flag, _, value in flags if flag == "--metric"), None)


def _sweep_flags(command: str) -> list[str]:
    """Return the words of a sweep's trial command that precede the user's own."""
    words = shlex.split(command) if SWEEP_COMMAND.search(command) else []
    return list(itertools.takewhile("--".__ne__, words))


def is_seed(name: str) -> bool:
    """Return whether a parameter's name is that of a random seed."""
    return bool(re.search(r"(^|[._-])(seed|random_state)$", name, re.IGNORECASE))
