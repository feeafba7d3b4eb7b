"""The fingerprint tells the share of training examples, and nothing of a single one."""

import numpy as np
import pandas as pd
import pytest

from trialyard.data.sheets.column import Column
from trialyard.models.bundles.manifest import Fingerprint
from trialyard.tables.prepare.splits import fingerprint_of, row_hashes

TRAINED, NEW = np.arange(20_000, dtype=np.uint64).reshape(2, -1)
FINGERPRINT = Fingerprint.of(TRAINED)
COLUMNS = [Column(name="x", kind="number"), Column(name="c", kind="category")]


@pytest.mark.parametrize("share", [0.1, 0.5, 1])
def test_the_share_is_estimated_and_no_training_example_is_called_new(share):
    count = int(share * 4000)
    found, is_new = FINGERPRINT.overlap(np.r_[TRAINED[:count], NEW[count:4000]])
    assert found == pytest.approx(share, abs=0.03)
    assert not is_new[:count].any()


def test_new_examples_raise_no_alarm_even_if_one_repeats():
    parts = [*NEW.reshape(-1, 10), *NEW.reshape(-1, 100), NEW]
    assert sum(FINGERPRINT.overlap(part) is not None for part in parts) <= 1
    assert not any(FINGERPRINT.overlap(np.r_[NEW[:50], [one] * 500]) for one in NEW[50:70])


def test_a_quarter_of_all_guesses_match_so_none_is_confirmed():
    _, is_new = FINGERPRINT.overlap(np.r_[TRAINED, NEW])
    assert 1 - is_new[len(TRAINED) :].mean() == pytest.approx(0.25, abs=0.02)
    assert 6 * len(FINGERPRINT.bits) < 4 * len(TRAINED)  # bits
    assert all(FINGERPRINT.overlap(TRAINED[at : at + 1]) is None for at in range(20))


def test_rows_that_could_all_be_tried_get_none():
    rng = np.random.default_rng(0)
    coarse, fine = pd.Series(rng.integers(0, 60, 500) * 1.0), pd.Series(rng.random(500))
    kinds, targets = pd.Series(rng.choice(["a", "b"], 500)), rng.random(500)
    assert fingerprint_of(COLUMNS, [coarse, kinds], targets) is None
    assert fingerprint_of(COLUMNS[:1], [coarse], targets) is None
    twice = [pd.concat([one, one]) for one in (fine, kinds)]
    assert fingerprint_of(COLUMNS, twice, np.tile(targets, 2)).repeats == 0


def test_rows_that_are_equal_by_chance_are_not_taken_for_training_rows():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        trained, new = pd.Series(rng.normal(size=300).round(3)), rng.normal(size=3000).round(3)
        fingerprint = fingerprint_of(COLUMNS[:1], [trained], rng.random(300) < 0.3)
        assert fingerprint.overlap(row_hashes(COLUMNS[:1], [new])) is None
        assert fingerprint.overlap(row_hashes(COLUMNS[:1], [trained]))[0] == 1


def test_a_stored_fingerprint_keeps_its_meaning():
    values = [np.array([0.1 + 0.2, -0.0, np.nan, 0.3, 0.0]), np.array([*"abéab"], object)]
    hashes = row_hashes(COLUMNS, values)
    assert hashes[3:].tolist() == hashes[:2].tolist()
    assert hashes[:3].tolist() == [16004337130577481589, 17059917599154288998, 14664504813049222997]
    assert Fingerprint.of(TRAINED[:12]).bits == "iCjBBAQ="
