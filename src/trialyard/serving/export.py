"""Export a trial's model as a bundle that stands alone, or else the files that it saved."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.files import (
    CHECKPOINTS,
    DATABASE,
    MODEL_FOLDER,
    ONE_SHOT_MODEL,
    OUTPUT,
    WHY_NO_MODEL,
    atomic_write,
)
from trialyard.core.text import printable
from trialyard.models.bundles.folder import (
    USE_FORCE,
    current_bundle,
    new_bundle,
    output_folder,
    refuse_existing,
)
from trialyard.models.bundles.manifest import (
    NAME,
    ONNX,
    ONNX_SAMPLES,
    Manifest,
    Origin,
    by_split,
    read_manifest,
)
from trialyard.models.bundles.networks.runtime import OnnxExportError
from trialyard.results.experiment import Experiment
from trialyard.results.records import TrialRecord
from trialyard.results.retention import KEPT


def export(
    experiment: Experiment,
    folder: Path,
    *,
    onnx: bool = False,
    overwrite: bool = False,
    trial: str | None = None,
    facts: Mapping[str, Any] | None = None,
) -> Manifest:
    """Write a trial's bundle to `folder`, and return its manifest.

    With `overwrite`, `folder` may hold files, of which only an earlier bundle's are replaced.

    `trial` is a number or an id, by default the best trial's. `facts` are further fields of its
    manifest.
    """
    with _target(folder, overwrite):
        return _export(experiment, folder, onnx, trial, facts)


def trial_to_export(experiment: Experiment, number_or_id: str | None) -> TrialRecord:
    trial = experiment.best() if number_or_id is None else experiment.trial(number_or_id)
    if not trial.succeeded and not (trial.ending.timed_out and trial.score is not None):
        raise InputError(f"trial {trial.number} has no result: its status is {trial.status_word}")
    return trial


def _export(
    experiment: Experiment,
    folder: Path,
    onnx: bool,
    chosen: str | None,
    facts: Mapping[str, Any] | None,
) -> Manifest:
    one_shot = current_bundle(experiment.folder / ONE_SHOT_MODEL)
    if not experiment.trials and (one_shot / NAME).exists():
        return _copy(one_shot, folder, read_manifest(one_shot), onnx)
    if not experiment.trials and experiment.config.get("experimentType") == "nas":
        raise TrialyardError(
            f"{printable(experiment.id)} has no trials. A one-shot search finds an architecture "
            "but trains no model of it: train one, and call trialyard.save_model(model, DIR)"
        )
    best = trial_to_export(experiment, chosen)
    with _model_of(best, experiment) as source:
        manifest = read_manifest(source).model_copy(update=facts)
        manifest.trial = Origin(
            experiment=experiment.id, id=best.id, number=best.number, score=best.score
        )
        manifest.parameters = manifest.parameters or best.parameters
        if not manifest.scores:
            manifest.scores, manifest.scored_by = by_split(best.metrics), "script"
        return _copy(source, folder, manifest, onnx)


def copy_bundle(source: Path, folder: Path, onnx: bool, overwrite: bool) -> Manifest:
    with _target(folder, overwrite):
        source = current_bundle(source)
        return _copy(source, folder, read_manifest(source), onnx)


@contextlib.contextmanager
def _target(folder: Path, overwrite: bool) -> Iterator[None]:
    with output_folder(folder):
        if not overwrite:
            refuse_existing(folder, USE_FORCE)
        yield


@contextlib.contextmanager
def _model_of(trial: TrialRecord, experiment: Experiment) -> Iterator[Path]:
    saved = current_bundle(trial.folder / MODEL_FOLDER)
    if (saved / NAME).exists():
        yield saved
        return
    why = _why_no_model(trial, experiment)
    if any((trial.folder / CHECKPOINTS).glob("*pt")):
        from trialyard.serving.from_checkpoint import pack_checkpoint  # it needs torch

        with tempfile.TemporaryDirectory() as temporary:
            if not (problem := pack_checkpoint(trial, experiment, Path(temporary))):
                yield Path(temporary)
                return
        why = f"{problem}, and {why}"
    which = f"the {'best' if _is_best(trial, experiment) else 'chosen'} trial"
    raise TrialyardError(
        printable(f"{which}, number {trial.number} ({trial.id}), has no model: {why}")
    )


def _is_best(trial: TrialRecord, experiment: Experiment) -> bool:
    return trial is experiment.ranked()[0]


def _why_no_model(trial: TrialRecord, experiment: Experiment) -> str:
    if not trial.folder.is_dir() and (experiment.folder / DATABASE).exists():
        return f"its folder {trial.folder} is gone, or is on another machine"
    with contextlib.suppress(OSError):
        return f"it was not saved: {(trial.folder / WHY_NO_MODEL).read_text(errors='replace')}"
    if not _is_best(trial, experiment):
        return f"of the models that a script saves, only the {KEPT} best and the Pareto front stay"
    return "its script saved none; call trialyard.save_model(model) before the final result"


def _copy(source: Path, folder: Path, manifest: Manifest, onnx: bool) -> Manifest:
    if ONNX_SAMPLES in manifest.files and (onnx or find_spec("onnxruntime")):
        _check_onnx(source, manifest)
    adds_onnx = onnx and ONNX not in manifest.files
    content = _as_onnx(source, manifest) if adds_onnx else None
    with new_bundle(folder, manifest) as draft:
        for name in manifest.files:
            shutil.copyfile(source / name, draft / name)
        if content:
            (draft / ONNX).write_bytes(content)
    return manifest


def _check_onnx(source: Path, manifest: Manifest) -> None:
    """Leave a trial's ONNX file out unless it gives the outputs that the model itself gave."""
    from safetensors.torch import load_file

    from trialyard.models.bundles.networks.onnx_file import onnx_mismatch

    del manifest.files[ONNX_SAMPLES]
    if problem := onnx_mismatch((source / ONNX).read_bytes(), load_file(source / ONNX_SAMPLES)):
        del manifest.files[ONNX]
        manifest.network["why_no_onnx"] = f"the trial's failed its check: {problem}"


def _as_onnx(source: Path, manifest: Manifest) -> bytes:
    if manifest.kind == "table":
        raise InputError("a table's model and encoders have no ONNX form; export it without --onnx")
    steps = manifest.preprocessing
    if manifest.network.get("kind") == "own" or not steps or not steps.shape:
        why = manifest.network.get("why_no_onnx", "the shape of its input is unknown")
        raise OnnxExportError(printable(f"this model has no ONNX file: {why}"))

    import torch

    from trialyard.models.bundles.networks.description import load_module
    from trialyard.models.bundles.networks.metadata import eval_mode
    from trialyard.models.bundles.networks.onnx_file import samples_of, to_onnx

    network = load_module(source, manifest)
    with eval_mode(network):
        example = torch.rand(3, *steps.shape)
        samples = samples_of(network, example, steps.any_size)
        return to_onnx(network, example, steps.any_size, samples)


# `export` of a trial that has no bundle: the files that it saved, as they are.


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
