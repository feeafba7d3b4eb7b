"""Shared by every test that runs a shipped script in a search."""

import shutil

import numpy as np
import pytest

from trialyard import load_model
from trialyard.data import load
from trialyard.models.bundles.manifest import read_manifest
from trialyard.results.experiment import open_experiment
from trialyard.serving.export import export


def check_export(experiment_folder, bundle, dataset, size=None):
    """The exported model earns the manifest's scores, and those are the best trial's."""
    experiment = open_experiment(experiment_folder)
    manifest = export(experiment, bundle)
    scores = check_scores(bundle, dataset, size)
    if experiment.trials:
        best = experiment.best()
        assert (manifest.trial.id, manifest.parameters) == (best.id, best.parameters)
        assert scores["validation"] == pytest.approx(best.score, rel=1e-5)
        assert scores.get("test", 0) == pytest.approx(best.metrics.get("test_accuracy", 0))
    return manifest


def check_export_from_checkpoint(experiment_folder, bundle):
    """Trials of earlier releases kept only a checkpoint. It gives the same weights as `bundle`."""
    experiment, again = open_experiment(experiment_folder), bundle.with_name("from-checkpoint")
    shutil.rmtree(experiment.best().folder / "trialyard-model")
    manifest, expected = export(experiment, again), read_manifest(bundle)
    assert manifest.files["model.safetensors"] == expected.files["model.safetensors"]
    assert manifest.scores["validation"] == pytest.approx(expected.scores["validation"], rel=1e-5)


def check_scores(bundle, dataset, size=None):
    """Predict from the data as it is stored, so that the bundle has to resize it."""
    model, data, scores = load_model(bundle), load(dataset, size=size), {}
    for name in ("validation", "test") if data.test else ("validation",):
        split = getattr(data, name)
        predicted, targets = model.predict(split.inputs), split.targets.numpy()
        if data.classes:
            scores[name] = np.mean(predicted == np.array(data.classes)[targets])
            assert scores[name] == model.manifest["scores"][name]["accuracy"]
        else:
            scores[name] = np.mean((predicted - targets[:, 0]) ** 2)
            assert scores[name] == pytest.approx(model.manifest["scores"][name]["mse"], rel=1e-5)
    return scores


def contents(folder):
    """Every file below `folder`, hidden ones too."""
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
