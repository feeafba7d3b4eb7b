"""The division of a budget among trials on images."""

import pytest
from PIL import Image

from trialyard.core.errors import InputError
from trialyard.data import load
from trialyard.training.images.recipe import Recipe
from trialyard.tune import image_plans
from trialyard.tune.image_plans import plan_from_scratch
from trialyard.tune.task import Budget


def plan_at(monkeypatch, dataset, seconds, slowness=1):
    """The plan on a machine whose speed is given, since a measured one would vary."""

    def pace(model, batch, precision):
        return slowness * (sum(one.numel() for one in model.parameters()) + 5e4) * 1.5e-9

    monkeypatch.setattr(image_plans, "seconds_to_train", pace)
    data, budget = load(dataset), Budget(seconds)
    work = image_plans.measure_workload(data, Recipe(network="residual_convnet"), budget)
    return plan_from_scratch(work, budget)


def test_the_network_is_sized_to_the_budget_and_the_machine(monkeypatch):
    cases = [(30, 1), (600, 4), (600, 1), (3600, 1), (600, 0.02)]
    plans = [plan_at(monkeypatch, "fashion-mnist", *case).stages for case in cases]
    widths = [stages["long"]["width"] for stages in plans]
    assert widths == sorted(set(widths))
    assert [plans[index]["long"]["side"] for index in (0, 2, 4)] == [32, 64, 128]
    for (seconds, _), stages in zip(cases, plans, strict=True):
        total = stages["short_trials"] * stages["short"]["seconds"] + stages["long"]["seconds"]
        assert 0.7 * seconds < total < seconds


def test_more_time_buys_more_augmentation_and_then_an_ensemble(monkeypatch):
    plans = [plan_at(monkeypatch, "fashion-mnist", minutes * 60) for minutes in (2, 20, 120, 2400)]
    assert [plan.starts[0]["erase"] for plan in plans] == [0, 0.25, 0.35, 0.35]
    assert [plan.stages["long"]["members"] for plan in plans] == [1, 1, 1, 2]


def test_few_images_get_many_full_trials(monkeypatch):
    plan = plan_at(monkeypatch, "digits", 3600)
    assert plan.stages is None
    assert plan.starts[0]["width"] == min(plan.space["width"]["_value"])
    assert [start["members"] for start in plan.starts] == [1, 1, 8, 8]


def test_a_budget_that_cannot_even_score_a_network_is_refused(monkeypatch):
    with pytest.raises(InputError, match=r"too small: scoring 15,000 images .* --budget \d+m"):
        plan_at(monkeypatch, "fashion-mnist", 30, slowness=200)


@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize(("side", "expected"), [(100, False), (130, True)])
def test_images_are_read_larger_only_if_their_files_have_the_pixels(tmp_path, side, expected):
    for number in range(20):
        (folder := tmp_path / "set" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (side + number, side)).save(folder / f"{number}.png")
    assert image_plans.can_be_finer(load(tmp_path / "set"), 128) == expected
