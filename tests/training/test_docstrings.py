"""The examples in the docstrings of the public names run, and print what they show."""

import doctest
import importlib

import pytest
import torch

from trialyard.models import registry


@pytest.mark.parametrize(
    "name",
    [
        *("data.catalog", "data.splits", "models.registry", "models.bundles.networks.saving"),
        *("training.settings", "training.fitting"),
        *("evaluators.functional", "evaluators.report", "evaluators.supervised"),
    ],
)
def test_the_examples_run(name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "NETWORKS", dict(registry.NETWORKS))
    torch.manual_seed(0)
    failed, attempted = doctest.testmod(importlib.import_module(f"trialyard.{name}"))
    assert attempted
    assert not failed
