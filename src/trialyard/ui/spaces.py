"""Reads the form that edits a search space, and refuses what the trials could not use."""

import json
import shlex
import subprocess
import sys
from typing import Any

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.masking import Mask
from trialyard.core.space import Choice, parse, point_key
from trialyard.core.text import tuple_from
from trialyard.engine.config.files import Findings
from trialyard.results.experiment import Experiment
from trialyard.sweep.search import StoredSweep
from trialyard.ui.forms import with_edits

FUNCTION_TRIAL = "trialyard.sweep.function_trial"


def edited_space(
    experiment: Experiment, text: str, opened: str | None
) -> tuple[dict[str, Any], list[str]]:
    """Return the space with a form's edits, and warnings. `opened` is the form's text at first."""
    # Late, since NNI doubles the server's start.
    from trialyard.engine.config.algorithms import check_edited_space

    if " --returns=" in experiment.trial_command.partition(" -- ")[0]:
        raise InputError("This space is the one that the objective asks for; change it there.")
    mask, space = Mask(experiment.config), _read(text)
    if opened is not None:
        space = with_edits(mask.value(experiment.space), _read(opened), space)
    space = mask.revealed(space)
    if (sweep := StoredSweep.of(experiment)) and set(space) != set(sweep.command.parameters):
        names = ", ".join(sweep.command.parameters)  # every trial would ignore a new one
        raise InputError(f"A sweep's space needs exactly the parameters of its command: {names}.")
    check_edited_space(space, experiment.config, findings := Findings("The new space"))
    if not sweep and FUNCTION_TRIAL in experiment.trial_command:
        space = _keeping_objects(experiment, space)
    return space, findings.warnings


def _read(text: str) -> dict[str, Any]:
    try:
        space = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The space is not JSON: {error}") from None
    if not isinstance(space, dict):
        raise InputError('The space must name its parameters, as in {"lr": ...}.')
    return space


def _keeping_objects(experiment: Experiment, space: dict[str, Any]) -> dict[str, Any]:
    """Return the space of `optimize` with a label for each new tuple.

    Its tuples, classes and followers are stored as labels. Any other new text among those would
    reach the function as text, and is refused.
    """
    old = {name: _options(spec) for name, spec in experiment.space.items()}

    def is_new(name: str, option: Any) -> bool:
        known = map(point_key, old.get(name, []))
        return isinstance(option, str | list) and point_key(option) not in known

    changed = [name for name in old if any(is_new(name, one) for one in _options(space[name]))]
    labels = _labels(experiment) if changed else {}
    for name in (name for name in changed if name in labels):
        has_lists = any(isinstance(option, list) for option in old[name])
        options = [
            _label_of(name, one, labels[name], has_lists) if is_new(name, one) else one
            for one in _options(space[name])
        ]
        space = space | {name: space[name] | {"_value": options}}
    return space


def _label_of(name: str, option: str | list[Any], labels: dict[str, bool], has_lists: bool) -> Any:
    """Return a new option as it is stored. `labels` says of each whether it is a tuple's."""
    has_tuples = any(labels.values())
    if isinstance(option, list):
        if has_lists or not has_tuples:
            return option
        if not any(isinstance(item, list) for item in option):
            return repr(tuple(option))
    elif option in labels:
        return option
    elif has_tuples and (found := tuple_from(option)) is not None:
        return repr(found)
    example = next((label for label in labels if labels[label]), None)
    advice = f'Write a tuple as "{example}", and add' if example else "Add"
    raise InputError(
        f"The options of {name} stand for Python objects, and {json.dumps(option)} names none of "
        f"them. {advice} any other object in the call of optimize."
    )


def _options(spec: Any) -> list[Any]:
    return found.options if isinstance(found := parse(spec), Choice) else []


def _labels(experiment: Experiment) -> dict[str, dict[str, bool]]:
    job = next(word for word in shlex.split(experiment.trial_command) if word.endswith(".pickle"))
    done = subprocess.run(
        [sys.executable, "-P", "-m", "trialyard.sweep.functions.labels", job],
        cwd=experiment.trial_setting("trialCodeDirectory"),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
    )
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise TrialyardError(f"The function cannot be loaded to check the new options: {cause}")
    labels: dict[str, dict[str, bool]] = json.loads(done.stdout.splitlines()[-1])
    return labels
