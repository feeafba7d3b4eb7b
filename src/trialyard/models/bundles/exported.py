"""Finds the bundle that `trialyard tune` made of an experiment."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trialyard.core.errors import InputError
from trialyard.models.bundles.manifest import Manifest, read_manifest
from trialyard.models.bundles.replacement import current_bundle


@dataclass(frozen=True)
class Exported:
    folder: Path  # as `trialyard predict` takes it
    files: Path  # where its files lie now, which differs while they are moved in
    manifest: Manifest


def find_exported(experiment_id: str, config: Mapping[str, Any]) -> Exported | None:
    """The bundle in the folder where the experiment's trials ran, unless another search made it."""
    if not isinstance(place := config.get("trialCodeDirectory"), str):
        return None
    files = current_bundle(Path(place))
    try:
        manifest = read_manifest(files, verify=False)
    except InputError:
        return None
    made_by = (manifest.table or {}).get("experiment")
    made_by = made_by or (manifest.trial and manifest.trial.experiment)
    return Exported(Path(place), files, manifest) if made_by == experiment_id else None
