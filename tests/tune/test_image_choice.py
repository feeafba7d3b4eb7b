"""The choice between a pretrained network and one from scratch, and the plan for the former."""

import csv
import math
import signal

import pytest
from PIL import Image

from harness import free_port, until_the_first_trial
from trialyard.core.errors import InputError
from trialyard.training.images.recipe import Recipe
from trialyard.tune.image_choice import SMALL, choose_network, pretrained_wins
from trialyard.tune.image_pretrained import DINOV2_SIDES, Pace, plan_pretrained
from trialyard.tune.image_survey import Survey, survey
from trialyard.tune.task import Budget


def pace_of(count):
    """About that of DINOv2 Small on two cores."""
    return Pace(count, count // 4, DINOV2_SIDES, forward=1.5e-6, exact=1.5e-6)


@pytest.mark.usefixtures("cache")
def test_tiny_images_and_a_short_budget_need_no_download(photos):
    tiny = choose_network(Recipe(dataset="digits"), None, Budget(3600))
    hurried = choose_network(Recipe(dataset=str(photos)), None, Budget(15))
    assert ("too small" in tiny.line, "too short" in hurried.line) == (True, True)
    assert (tiny.recipe.pretrained, hurried.recipe.pretrained) == (None, None)


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ((40, 40), Survey(16, 4, 40, True, 1)),
        ((400, 300), Survey(16, 4, 300)),
        ((900, 100), Survey(16, 4, 300, False, 9)),
    ],
)
def test_a_survey_tells_the_size_of_the_images(tmp_path, size, expected):
    for number in range(20):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.new("RGB", size).save(folder / f"{number}.png")
    assert survey(str(tmp_path), None) == expected


@pytest.mark.parametrize(
    ("pretrained", "scratch", "if_favoured", "if_not"),
    [
        (0.05, 0.3, True, True),
        (0.3, 0.05, False, False),
        (0.11, 0.1, True, False),
        (0.09, 0.1, True, False),
        (0.4, math.nan, True, True),
        (math.nan, 0.4, False, False),
    ],
)
def test_only_a_clear_lead_overrules_what_is_likely(pretrained, scratch, if_favoured, if_not):
    wins = [
        pretrained_wins(pretrained, scratch, 0.5, scored=300, is_favoured=is_favoured)
        for is_favoured in (True, False)
    ]
    assert wins == [if_favoured, if_not]


@pytest.mark.parametrize("count", [200, 8000, 100_000])
def test_the_last_layer_comes_first_and_fits_the_budget(count):
    pace = pace_of(count)
    for seconds in (360, 1800, 36_000):
        probe, tuned = plan_pretrained(SMALL, pace, Budget(seconds)).starts
        assert (probe["epochs"], tuned["epochs"] > 0) == (0, True)
        scoring = pace.scoring(probe["resize"])
        assert scoring + probe["share"] * (pace.probing(probe["resize"]) - scoring) < seconds


def test_more_time_buys_larger_images_and_more_epochs():
    plans = [plan_pretrained(SMALL, pace_of(8000), Budget(x)) for x in (90, 360, 3600, 36_000)]
    sides = [max(start["resize"] for start in plan.starts) for plan in plans]
    assert sides == sorted(sides)
    assert (sides[0] < 112, sides[-1]) == (True, 224)
    assert plans[-1].starts[1]["epochs"] > plans[0].starts[1]["epochs"]


def test_a_budget_that_cannot_even_score_the_network_is_refused():
    with pytest.raises(InputError, match=r"scoring 25,000 images .* --budget \d+m"):
        plan_pretrained(SMALL, pace_of(100_000), Budget(60))


@pytest.mark.slow
def test_photos_get_a_pretrained_network_that_then_needs_no_download(lab, photos, new_photos):
    lab.env |= {"TRIALYARD_DATA": str(lab.folder / "cache"), "HF_HOME": str(lab.folder / "hub")}
    flags = ["--budget", "1h", "--size", 70, "-o", "model", "--port", free_port()]
    process = lab.spawn("trialyard", "tune", photos, *flags)
    said = until_the_first_trial(process)
    process.send_signal(signal.SIGINT)
    _, err = process.communicate(timeout=240)
    if "cannot get the pretrained network" in err:
        pytest.skip(err)
    assert f"Downloading {SMALL} from Hugging Face, once: 88 MB, licence apache-2.0." in err
    assert f"Network: {SMALL}, pretrained (licence apache-2.0). In a short trial" in said
    lab.env |= {"HF_HOME": str(lab.folder / "empty"), "HF_HUB_OFFLINE": "1"}
    out = lab.run("trialyard", "predict", "model", new_photos).stdout
    predictions = [row["prediction"] for row in csv.DictReader(out.splitlines())]
    assert predictions == [file.parent.name for file in sorted(new_photos.glob("*/*"))]
