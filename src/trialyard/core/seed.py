"""The seed of the trial that this process is."""

import os

SEED_VARIABLE = "TRIALYARD_SEED"  # set for each trial of `trialyard rerun`


def trial_seed(first: int) -> int:
    """Outside a rerun, seeds count up from the first trial's."""
    number = int(os.environ.get("NNI_TRIAL_SEQ_ID") or 0)
    return int(os.environ.get(SEED_VARIABLE) or first + number)
