"""`export` of a trial that has no bundle: the files that it saved, as they are."""

import shutil
from pathlib import Path

from trialyard.core.errors import TrialyardError
from trialyard.core.files import MODEL_FOLDER, OUTPUT, atomic_write
from trialyard.models.bundles.folder import (
    USE_FORCE,
    current_bundle,
    output_folder,
    refuse_existing,
)
from trialyard.models.bundles.manifest import NAME
from trialyard.results.records import TrialRecord


def own_files(trial: TrialRecord) -> list[str]:
    """Return the names of the files that a sweep's trial saved, unless it saved a bundle."""
    if (current_bundle(trial.folder / MODEL_FOLDER) / NAME).exists():
        return []
    output = trial.folder / OUTPUT
    return sorted(str(path.relative_to(output)) for path in output.rglob("*") if path.is_file())


def copy_files(trial: TrialRecord, names: list[str], folder: Path, overwrite: bool) -> None:
    with output_folder(folder):
        if not overwrite:
            refuse_existing(folder, USE_FORCE)
        for name in names:
            try:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                source = trial.folder / OUTPUT / name
                with source.open("rb") as file, atomic_write(folder / name) as copy:
                    shutil.copyfileobj(file, copy)
            except OSError as error:
                raise TrialyardError(f"cannot copy {name} to {folder}: {error.strerror}") from None
