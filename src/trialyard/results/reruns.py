"""Finds the reruns of a search, and says what they have shown of its best trial."""

import contextlib

from trialyard.core.text import brief, printable
from trialyard.results.comparison import AS_GOOD
from trialyard.results.experiment import Experiment, open_experiment
from trialyard.results.folders import folders_named
from trialyard.results.inventory import DAMAGE


def rerun_name(search: Experiment) -> str:
    """Return the name of a search's reruns, by which they are found."""
    return f"{search.name} rerun"


def reruns_of(search: Experiment) -> list[Experiment]:
    """Return the reruns of a search that this machine knows, the latest first."""
    reruns = []
    for folder in folders_named(rerun_name(search)):
        with contextlib.suppress(*DAMAGE):
            rerun = open_experiment(folder, curves=False)
            if rerun.comparison and rerun.comparison.search == search.id:
                reruns.append(rerun)
    return reruns


def finding_of(rerun: Experiment, search: Experiment) -> str:
    """Return in a sentence or two what a rerun has found so far."""
    if not (rerun.comparison and (leader := rerun.comparison.leader)):
        return f"The rerun {rerun.id} has no score so far."
    finding = f"In the rerun {rerun.id}, {leader.name} leads, with a mean of {brief(leader.mean)}."
    best = None if search.why_no_best() else search.best().number
    rivals = {one: said for one, said in rerun.comparison.verdicts.items() if one is not leader}
    if beaten := [verdict.sentence for one, verdict in rivals.items() if one.number == best]:
        finding += f" {beaten[0]}"
    elif near := [one.name for one, verdict in rivals.items() if verdict.words == AS_GOOD]:
        finding += f" Its lead over {' and '.join(near)} may be luck."
    return printable(finding.strip())
