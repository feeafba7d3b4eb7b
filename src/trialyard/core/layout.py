"""Where an experiment's files lie."""

import contextlib
from pathlib import Path

LATEST = "_latest"  # NNI's link, beside the experiments, to the one started last

# Within an experiment's folder.
DATABASE = Path("db", "nni.sqlite")
TRIALS = Path("environments", "local-env", "trials")
# An architecture search that runs in its own process has no manager, and so no database.
NAS_IDENTITY = Path("checkpoint", "evaluator.json")
NAS_HISTORY = Path("checkpoint", "history.json")
NAS_TRIALS = Path("trials")
SEARCH_STATUS = Path("status.json")
ONE_SHOT_MODEL = Path("model")
CONFIG = Path("config.yml")  # of a search that a command wrote for itself
WORKSPACES = "working-copies"  # of the working folder, while a sweep runs

# Within a trial's folder.
STDOUT, STDERR = "trial.stdout", "trial.stderr"
MODEL_FOLDER = "trialyard-model"
WHY_NO_MODEL = "trialyard-model.error"  # why the model could not be saved
OUTPUT = "output"  # a sweep's {trial_dir}, with what the trial saved in its working folder
OUTPUT_MARKER = ".has-output"  # the output beside it holds files, and may be deleted
CHECKPOINTS = "checkpoints"
CHECKPOINTS_MARKER = ".trialyard"  # a checkpoints folder that has it may be deleted


def experiments_home() -> Path:
    """NNI's default place for experiments, and for its list of them."""
    return Path.home() / "nni-experiments"


def make_experiment_folder(folder: Path) -> None:
    """Make a new experiment's folder, for its owner alone. One that has started keeps its mode."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not any((folder / mark).exists() for mark in (DATABASE, NAS_IDENTITY)):
        with contextlib.suppress(OSError):  # some file systems have no modes
            folder.chmod(0o700)  # NNI may have made it first, for its log


def experiment_of(trial: Path) -> Path | None:
    """The folder of the experiment that a trial's folder lies in. A remote trial has none."""
    return next((one for one in trial.absolute().parents if (one / DATABASE).exists()), None)
