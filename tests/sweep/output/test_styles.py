"""With epochs and the batch size in the search, early stopping changes no winner.

Each trial really trains. Its output is then played to a sweep's reader and to the assessor, so
that no stop depends on the machine's speed.
"""

import itertools
import random
import runpy
from pathlib import Path

import pytest
from nni.assessor import AssessResult

from sweep_output import read
from trialyard.search import Assessor

SCRIPT = Path(__file__).with_name("in_four_styles.py")
OPTIONS = {"epochs": [4, 8, 16], "batch": [32, 64], "lr": [0.003, 0.03, 0.3]}
SPACE = {name: {"_type": "choice", "_value": values} for name, values in OPTIONS.items()}


def finished_with_early_stopping(trials, mode):
    assessor = Assessor(mode)
    for id_, (point, trial) in enumerate(trials):
        assessor.observe_start(id_, SPACE, point)
        for count, share in enumerate(trial.shares, 1):
            assessor.observe_progress(id_, share, is_late=False)
            if is_stopped := assessor.assess_trial(id_, trial.scores[:count]) is AssessResult.Bad:
                break
        assessor.trial_end(id_, not is_stopped)
        if not is_stopped:
            yield trial.result["default"]


@pytest.mark.parametrize(
    ("style", "mode", "name", "tells_progress"),
    [
        ("timm", "maximize", "Acc@1", False),
        ("trainer", "minimize", "eval_loss", True),
        ("trainer-without-bar", "minimize", "eval_loss", False),
        ("keras", "minimize", "val_loss", True),
        ("nanogpt", "minimize", "val loss", False),
    ],
)
def test_the_winner_is_that_without_early_stopping(capsys, style, mode, name, tells_progress):
    main, trials, first = runpy.run_path(SCRIPT)["main"], [], None
    for values in itertools.product(*OPTIONS.values()):
        point = dict(zip(OPTIONS, values, strict=True))
        main([style, *(f"--{name}={value}" for name, value in point.items())])
        output = [capsys.readouterr().out.encode(), b""]
        first = first or read(output, name).decision
        trials.append((point, read(output, name, decision=first)))
    assert first.tells_progress == tells_progress

    best = max if mode == "maximize" else min
    winner, stopped = best(trial.result["default"] for _, trial in trials), 0
    for seed in range(10):
        random.Random(seed).shuffle(trials)
        finished = list(finished_with_early_stopping(trials, mode))
        assert best(finished) == winner
        stopped += len(trials) - len(finished)
    assert stopped > 10 * len(trials) / 4
