"""The state machine's two conversations about free slots: with a tuner, and with a scheduler."""

import json
import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from trialyard.engine.manager.commands import (
    NEW,
    Command,
    Decision,
    Message,
    PauseTrial,
    Question,
    ReleaseTrial,
    ResumeTrial,
    TellTuner,
)
from trialyard.engine.manager.trials import Phase, Trial

DECISION_SECONDS = 10  # after which a scheduler that hangs holds up no trial
BY_ASSESSOR = "Stopped early by the assessor."
AT_THE_END = "Stopped early, since the search ended while it was paused."


@dataclass
class Demand:
    """Counts the trials that were asked of the tuner, and knows when it has nothing left.

    A refusal may be for good or only until more results are in, so any news earns a new request.
    """

    requested: int = 0  # trials that were asked for and have not come
    news: int = 0  # counts the events that may change the tuner's mind
    asked_at: int = -1  # the news that the tuner had at the last request
    refused_at: int = -1
    awaits_echo: bool = False
    has_ended: bool = False  # an architecture search says so when its strategy has

    @property
    def is_refused(self) -> bool:
        """Whether the tuner has refused with everything known to it."""
        return self.has_ended or (not self.awaits_echo and self.refused_at == self.news)

    def raise_to(self, wanted: int) -> int:
        """Return how many more trials to ask for."""
        if wanted <= self.requested or self.awaits_echo or self.is_refused:
            return 0
        more, self.requested, self.asked_at = wanted - self.requested, wanted, self.news
        return more

    def on_delivery(self) -> None:
        self.requested, self.has_ended = max(0, self.requested - 1), False

    def on_echo(self) -> None:
        """Note the echo of a ping, which shows that every request before it is answered."""
        self.awaits_echo, self.requested, self.refused_at = False, 0, self.asked_at


class Room(NamedTuple):
    """What a search's limits leave to its scheduler."""

    slots: int
    free_slots: int
    trials: float
    seconds: float
    is_time_up: bool
    has_points: bool  # the tuner is not known to be exhausted
    news: int  # as in Demand


class Schedule:
    """Asks a scheduler who gets each slot, one question at a time, and carries out its answers."""

    def __init__(
        self,
        trials: Mapping[str, Trial],
        emit: Callable[[Command], None],
        stop_early: Callable[[str, str], None],
    ) -> None:
        """`trials` are those in flight, and `stop_early` takes one's id and a reason."""
        self._trials, self._emit, self._stop_early = trials, emit, stop_early
        self._held: deque[tuple[str, bool]] = deque()  # each id, and whether it may pause
        self._question: Question | None = None
        self._waited = 0.0  # seconds, for its answer
        self._pausing: Decision | None = None  # that answer, until the pause that it needs is done
        self._asked_at = -1  # the news at that question
        self._idle_at = -1  # the news at which the scheduler left a slot free
        self._successors: deque[str] = deque()  # awaiting a slot: ids of paused trials, or NEW
        self.reserved = 0  # free slots that await a new trial

    @property
    def paused(self) -> list[str]:
        """The ids of the paused trials that may still go on."""
        return [t.id for t in self._trials.values() if t.phase is Phase.PAUSED and not t.stopped_as]

    def is_held(self, trial_id: str | None) -> bool:
        trial = self._trials.get(trial_id or "")
        return bool(trial and trial.phase is Phase.HELD and not trial.stopped_as)

    def hold(self, trial: Trial) -> bool:
        """Hold a trial until the scheduler has decided, unless that hangs. Return whether it is."""
        if self._waited < DECISION_SECONDS:
            trial.phase = Phase.HELD
            self._held.append((trial.id, trial.can_pause))
        return trial.phase is Phase.HELD

    def hand_out(self, free_slots: int) -> int:
        """Resume the trials that the scheduler has chosen. Return the slots for new trials."""
        while self._successors and free_slots > self.reserved:
            if (chosen := self._successors.popleft()) == NEW:
                self.reserved += 1
            elif chosen in self.paused:
                self._trials[chosen].phase, free_slots = Phase.WAITING, free_slots - 1
                self._emit(ResumeTrial(chosen))
        if self.paused:
            return min(self.reserved, free_slots)
        self._successors.clear()
        return free_slots

    def ask(self, room: Room) -> None:
        """Ask about the next trial that is held, or else about a free slot."""
        while self._held and not self.is_held(self._held[0][0]):
            self._held.popleft()
        paused = [id_ for id_ in self.paused if id_ not in self._successors]
        has_slot = paused and room.free_slots > self.reserved + len(self._successors)
        if self._question or not (self._held or has_slot):
            return
        if not self._held and self._idle_at == room.news:
            if room.free_slots == room.slots and not self.reserved:
                self.stop_paused()  # nothing is left that could change the scheduler's mind
            return
        trial_id, may_pause = self._held.popleft() if self._held else (None, False)
        starts = max(0, room.trials - self.reserved - self._successors.count(NEW))
        self._asked_at = room.news
        self._question = Question(
            trial=trial_id,
            may_pause=may_pause and not room.is_time_up,
            may_start=starts > 0 and room.has_points,
            paused=paused,
            running=[id_ for id_, t in self._trials.items() if not (id_ in paused or t.stopped_as)],
            slots=room.slots,
            seconds_left=None if room.seconds == math.inf else max(0, room.seconds),
            trials_left=None if starts == math.inf else int(starts),
        )
        self._emit(TellTuner(Message.DECIDE, json.dumps(self._question._asdict())))

    def hear(self, decision: Decision) -> None:
        """Carry out a decision, or first order the pause that it needs."""
        question, is_late, self._waited = self._question, self._waited >= DECISION_SECONDS, 0
        if not question or is_late:
            self._question = None
        elif (
            question.trial
            and question.may_pause
            and question.trial not in (decision.run, *decision.stop)
            and self.is_held(question.trial)
        ):
            self._pausing = decision
            self._emit(PauseTrial(question.trial))
        else:
            self._follow(question, decision)

    def on_pause(self, trial_id: str, is_paused: bool) -> None:
        """Carry out the decision that needed this pause.

        After a failure the scheduler is asked again, and may stop the trial or let it go on.
        """
        question, decision = self._question, self._pausing
        self._question = self._pausing = None
        if is_paused and question and decision:
            self._follow(question, decision)
        else:
            self._held.appendleft((trial_id, False))

    def tick(self, seconds: float) -> None:
        if self._question and not self._pausing:
            self._waited += seconds
            if self._waited >= DECISION_SECONDS:
                self.release_all()

    def release_all(self) -> None:
        for trial_id in filter(self.is_held, self._trials):
            self._release(trial_id)

    def stop_paused(self) -> None:
        for trial_id in self.paused:
            self._trials[trial_id].was_left_paused = True
            self._stop_early(trial_id, AT_THE_END)

    def free_memory(self) -> None:
        """Stop the paused trial that has trained least, unless one is already on its way out."""
        paused = [trial for trial in self._trials.values() if trial.phase is Phase.PAUSED]
        if paused and not any(trial.stopped_as for trial in paused):
            least = min(paused, key=lambda trial: (trial.progress or 0, len(trial.reports.curve)))
            self._stop_early(least.id, "Stopped early while it was paused, to free its memory.")

    def _follow(self, question: Question, decision: Decision) -> None:
        self._question, self._idle_at = None, -1
        for trial_id in decision.stop:
            self._stop_early(trial_id, BY_ASSESSOR)
        if question.trial and self.is_held(question.trial):
            self._release(question.trial)
        elif decision.run in self.paused or (decision.run == NEW and question.may_start):
            self._successors.append(str(decision.run))
        elif not question.trial and decision.run not in question.paused:  # which has ended since
            self._idle_at = self._asked_at

    def _release(self, trial_id: str) -> None:
        self._trials[trial_id].phase = Phase.RUNNING
        self._emit(ReleaseTrial(trial_id))
