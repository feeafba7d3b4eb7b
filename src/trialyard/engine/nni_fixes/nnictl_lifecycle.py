"""Repairs of the `nnictl` commands that create, resume, view, delete, save and load experiments."""

import contextlib
import json
import logging
import os
import re
import shutil
import sqlite3
import tempfile
import zipfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from trialyard.core.errors import InputError, TrialyardError, suggest
from trialyard.core.files import (
    DATABASE,
    LOCK_FILE,
    WORKSPACES,
    atomic_write,
    experiments_home,
    make_experiment_folder,
)
from trialyard.core.status import SearchStatus
from trialyard.engine.nni_fixes.hook import Function, replace, wrap
from trialyard.engine.nni_fixes.python_api import stored_config
from trialyard.results.folders import refuse_in_use

_logger = logging.getLogger("nni.nnictl")


def _start(launcher: ModuleType, experiment: Any, args: Namespace) -> None:
    if args.foreground:
        experiment.start(args.port, args.debug, launcher.RunMode.Foreground)
        if not experiment._wait_completion():
            raise SystemExit(1)
        if experiment._proc:  # else it was stopped
            _logger.info(
                "The search is done. For more: trialyard resume %s --more N", experiment.id
            )
    else:
        experiment.start(args.port, args.debug, launcher.RunMode.Detach)
        _logger.info('To stop the experiment run "nnictl stop %s"', experiment.id)


def create_checked(launcher: ModuleType) -> None:
    """Check the config before an experiment is created.

    `create` shows a traceback for a bad config, and in the foreground exits 0 on an error.
    """

    @wrap(launcher)
    def create_experiment(original: Function, args: Namespace) -> None:
        from trialyard.engine.config.files import Findings, read_document
        from trialyard.engine.config.loading import config_from

        findings = Findings(str(Path(args.config)))
        document = read_document(Path(args.config), findings, is_config=True)
        config = config_from(document, findings)
        for warning in findings.warnings:
            _logger.warning("%s", warning)
        config._is_checked = True
        experiment = launcher.Experiment(config)
        experiment.url_prefix = args.url_prefix
        _start(launcher, experiment, args)


def _stopped_experiment(launcher: ModuleType, args: Namespace) -> Any:
    """Return the experiment to resume or view, or None if it is one of NNI 1."""
    from nni.tools.nnictl.config_utils import Experiments
    from nni.tools.nnictl.nnictl_utils import update_experiment

    update_experiment()
    listed = Experiments().get_all_experiments()
    entry = listed.get(args.id, {})
    if entry.get("status", SearchStatus.STOPPED) != SearchStatus.STOPPED:
        refuse_in_use(Path(entry["logDir"], args.id).expanduser())
        raise InputError(
            f"{args.id} is still up ({entry['status']}); first run: nnictl stop {args.id}"
        )
    if not (args.experiment_dir or entry):
        hint = suggest(args.id, listed) if listed else "there are none"
        raise InputError(f"unknown experiment {args.id!r}; {hint}")
    parent = os.path.abspath(os.path.expanduser(args.experiment_dir or entry["logDir"]))
    refuse_in_use(Path(parent, args.id))
    database = Path(parent, args.id, DATABASE)
    if not database.is_file():
        raise InputError(
            f"there is no {database}; --experiment_dir names the folder that holds {args.id}"
        )
    stored = stored_config(Path(parent, args.id))
    if stored.get("trainingServicePlatform"):
        return None
    stored["experimentWorkingDirectory"] = parent  # it may have been moved
    if not hasattr(args, "foreground"):  # only viewed, so its code may be gone
        for section in (stored, *(part for part in stored.values() if isinstance(part, dict))):
            section.update(
                {key: parent for key in section if key.lower().endswith("codedirectory")}
            )
    experiment = launcher.Experiment(launcher.ExperimentConfig(**stored), id=args.id)
    experiment.url_prefix = entry.get("prefixUrl")
    return experiment


def reopen_safely(launcher: ModuleType) -> None:
    """Resume or view an experiment where it lies now, and only if it is not in use.

    `resume` and `view` crash on an unknown id, ignore that a folder has moved, and can start a
    second manager on one database. `resume --foreground` stops the experiment at once.
    """

    @wrap(launcher)
    def resume_experiment(original: Function, args: Namespace) -> None:
        experiment = _stopped_experiment(launcher, args)
        if experiment is None or type(experiment.config) is not launcher.ExperimentConfig:
            return original(args)
        experiment._action = "resume"
        _start(launcher, experiment, args)

    @wrap(launcher)
    def view_experiment(original: Function, args: Namespace) -> None:
        experiment = _stopped_experiment(launcher, args)
        if experiment is None or type(experiment.config) is not launcher.ExperimentConfig:
            return original(args)
        experiment._action = "view"
        experiment.start(args.port, False, launcher.RunMode.Detach)


# Within an archive, as stock NNI lays it out.
_EXPERIMENT, _CODE, _ENTRY = "experiment", "code", "nnictl/.experiment"


def _listed(utils: ModuleType, id_: str | None) -> dict[str, Any]:
    listed = utils.Experiments().get_all_experiments()
    if id_ not in listed:
        problem = f"unknown experiment {id_!r}" if id_ else "give an experiment's id"
        raise InputError(f"{problem}; {suggest(id_, listed) if listed else 'there are none'}")
    return listed[id_]


def delete_whole(utils: ModuleType) -> None:
    """Delete an experiment with all its files, unless it is in use.

    `delete` fails on the folders that NNI 3 lacks, leaves its trials, takes a running experiment,
    and crashes with `--all` or without an answer.
    """

    @replace(utils)
    def experiment_clean(args: Namespace) -> None:
        from trialyard.results.folders import known_experiments, listing
        from trialyard.results.inventory import check_removable, remove

        if not args.all:
            _listed(utils, args.id)
        ids, known = (
            list(listing()) if args.all else [args.id],
            known_experiments(half_written=True),
        )
        folders = [one.folder for one in check_removable(known[id_] for id_ in ids)]
        if not folders:
            return utils.print_normal("There is no experiment.")
        try:
            answer = input(f"Delete {' '.join(ids)} for good? [y/N]: ")
        except (EOFError, RuntimeError):  # or no stdin at all
            raise InputError(
                f"no answer, so nothing was deleted; use: trialyard rm {' '.join(ids)} --yes"
            ) from None
        if answer.strip().lower() not in ("y", "yes"):
            return utils.print_normal("Nothing was deleted.")
        for folder in folders:
            _clean_workers(utils, folder)
        remove(folders)
        utils.print_normal(f"Deleted {' '.join(ids)}.")


def _clean_workers(utils: ModuleType, folder: Path) -> None:
    from trialyard.engine.nni_fixes.python_api import stored_config

    with contextlib.suppress(InputError):
        config = stored_config(folder)
        service = config.get("trainingService") or {}
        platform = config.get("trainingServicePlatform") or service.get("platform")
        if config.get("machineList"):
            utils.remote_clean(config["machineList"], folder.name)
        elif platform != "local":
            utils.print_warning(f"The files of {folder.name} on {platform} workers stay there.")


def save_and_load(utils: ModuleType) -> None:
    """Replace the commands that archive an experiment, which were written for NNI 1.

    `save` fails for a custom working directory and with `--saveCodeDir`. `load` always fails, after
    it has deleted whatever folder had the experiment's id.
    """

    @replace(utils)
    def save_experiment(args: Namespace) -> None:
        from trialyard.engine.nni_fixes.python_api import stored_config
        from trialyard.results.folders import listed_folder, lock_experiment

        entry = _listed(utils, args.id) | {"id": args.id, "status": SearchStatus.STOPPED}
        folder = listed_folder(args.id, entry)
        config = stored_config(folder)
        sources = {_EXPERIMENT: folder}
        if args.saveCodeDir:
            sources[_CODE] = _code_folder(config)
            if not sources[_CODE].is_dir():
                raise InputError(f"its code is no longer in {sources[_CODE]}")
        archive = Path(os.path.expanduser(args.path or "."), f"nni_experiment_{args.id}.zip")
        archive.parent.mkdir(parents=True, exist_ok=True)
        skipped = {archive.resolve(), folder.parent.resolve(), (folder / LOCK_FILE).resolve()}
        skipped.add((folder / WORKSPACES).resolve())  # which a killed sweep leaves
        with lock_experiment(folder):
            files = {
                Path(name, file.relative_to(source)): file
                for name, source in sources.items()
                for file in _files(source, skipped)
            }
            with (
                atomic_write(archive) as output,
                zipfile.ZipFile(
                    output, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False
                ) as zipped,
            ):
                zipped.writestr(_ENTRY, json.dumps(entry))
                for name, file in files.items():
                    zipped.write(file, name)
        utils.print_normal(f"Saved {args.id} to {archive}")

    @replace(utils)
    def load_experiment(args: Namespace) -> None:
        code = Path(os.path.expanduser(args.codeDir)).absolute()
        parent = Path(os.path.expanduser(args.logDir or experiments_home())).absolute()
        listing = utils.Experiments()
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent, prefix=".loading-") as draft:
            make_experiment_folder(Path(draft, _EXPERIMENT))
            entry = _unpack(Path(os.path.expanduser(args.path)), Path(draft))
            id_ = entry["id"]
            if id_ in listing.get_all_experiments() or os.path.lexists(parent / id_):
                raise InputError(f"there already is an experiment {id_}")
            config = _relocate(Path(draft, _EXPERIMENT), code, parent)
            _place_code(Path(draft, _CODE), code)
            if args.searchSpacePath:
                with atomic_write(Path(os.path.expanduser(args.searchSpacePath))) as file:
                    file.write(json.dumps(config.get("searchSpace"), indent=2).encode())
            Path(draft, _EXPERIMENT).rename(parent / id_)
        listing.add_experiment(
            id_,
            *map(entry.get, ("port", "startTime", "platform", "experimentName", "endTime")),
            status=SearchStatus.STOPPED.value,
            tag=entry.get("tag") or [],
            logDir=parent,
        )
        utils.print_normal(
            f"Loaded {id_}. Open it with `nnictl view {id_}` or `nnictl resume {id_}`"
        )


def _code_folder(config: dict[str, Any]) -> Path:
    return Path(config.get("trialCodeDirectory") or config.get("trial", {}).get("codeDir", "."))


def _files(folder: Path, skipped: set[Path]) -> Iterator[Path]:
    """Yield a folder's files, without those of linked folders, which may be whole data sets."""
    for path in sorted(folder.iterdir()):
        if path.resolve() in skipped:
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _files(path, skipped)


def _unpack(archive: Path, draft: Path) -> dict[str, Any]:
    """Unpack an archive into `draft`, and return the experiment's entry in NNI's list."""
    with contextlib.suppress(zipfile.BadZipFile, KeyError, ValueError, TypeError):
        with zipfile.ZipFile(archive) as zipped:
            entry = json.loads(zipped.read(_ENTRY))
            for member in zipped.infolist():
                file = Path(zipped.extract(member, draft))  # which keeps it within `draft`
                if member.external_attr >> 16 & 0o100:
                    file.chmod(file.stat().st_mode | 0o111)
        if re.fullmatch(r"[\w-]+", entry["id"]) and (draft / _EXPERIMENT / DATABASE).is_file():
            return entry
    raise InputError(f"{archive} is not a whole archive from `nnictl experiment save`")


def _relocate(folder: Path, code: Path, parent: Path) -> dict[str, Any]:
    """Point the stored config at the new places, and return it."""
    latest = "select rowid, params from ExperimentProfile order by revision desc, rowid desc"
    with contextlib.closing(sqlite3.connect(folder / DATABASE)) as database, database:
        if not (row := database.execute(latest).fetchone()):
            raise InputError("the saved experiment never started")
        config = json.loads(row[1])
        old = _code_folder(config)
        for section in (config, *(part for part in config.values() if isinstance(part, dict))):
            for key, value in section.items():
                is_code = key.lower().endswith(("codedirectory", "codedir")) and value
                if is_code and Path(value).is_relative_to(old):
                    section[key] = str(code / Path(value).relative_to(old))
                elif key == "experimentWorkingDirectory":
                    section[key] = str(parent)
        update = "update ExperimentProfile set params = ? where rowid = ?"
        database.execute(update, (json.dumps(config), row[0]))
    return config


def _place_code(saved: Path, code: Path) -> None:
    if not saved.exists():
        if not code.is_dir():
            raise InputError(f"the archive holds no code, and there is no folder {code}")
        return
    for file in _files(saved, set()):
        there = code / file.relative_to(saved)
        if there.exists() and not (there.is_file() and there.read_bytes() == file.read_bytes()):
            raise TrialyardError(f"{there} differs from the saved file; give another --codeDir")
    shutil.copytree(saved, code, dirs_exist_ok=True)
