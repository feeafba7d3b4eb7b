"""The state of a search, and what each event does to it. It does no input or output.

Each public method is an event. What must then be done waits in `commands`, in order.
"""

import enum
import json
import math
from collections import deque
from collections.abc import Callable
from typing import Any

from trialyard.core.errors import InputError
from trialyard.core.space import has_one_point
from trialyard.core.status import Status
from trialyard.core.text import counted, duration, stored_seconds
from trialyard.engine.backends.base import CROWDED_GPU, Exit, Place
from trialyard.engine.config import JOBS, TIME, TRIALS
from trialyard.engine.manager import commands
from trialyard.engine.manager.commands import Decision, Message
from trialyard.engine.manager.learning import Asked, SpaceLearner
from trialyard.engine.manager.past import ADDED_TRIAL, Past
from trialyard.engine.manager.slots import BY_ASSESSOR, Demand, Room, Schedule
from trialyard.engine.manager.trials import (
    FINAL,
    NEVER_ASKED,
    Phase,
    Tally,
    Trial,
    verdict,
    was_lost,
)
from trialyard.results.history import WITHDRAWAL

STORE_SECONDS = 10  # how often the time that it has searched is stored


class State(enum.StrEnum):
    """NNI's words for the state of a search."""

    RUNNING = "RUNNING"
    NO_MORE_TRIAL = "NO_MORE_TRIAL"  # its budget is used up, and its last trials run
    TUNER_NO_MORE_TRIAL = "TUNER_NO_MORE_TRIAL"
    DONE = "DONE"
    ERROR = "ERROR"
    STOPPING = "STOPPING"
    STOPPED = "STOPPED"
    VIEWED = "VIEWED"

    @property
    def is_searching(self) -> bool:
        return self in (State.RUNNING, State.NO_MORE_TRIAL, State.TUNER_NO_MORE_TRIAL)

    @property
    def is_live(self) -> bool:
        """Whether a trial may still start. A search that is done goes on when given more to do."""
        return self.is_searching or self is State.DONE


class Search:
    """One search: its trials in flight, its limits, and what it awaits from its tuner."""

    def __init__(
        self,
        config: dict[str, Any],
        new_id: Callable[[], str],
        *,
        retries: int = 0,
        past: Past | None = None,
        tuner_echoes: bool = True,
    ) -> None:
        """Begin a search, or go on from its `past`.

        A strategy of an architecture search echoes no ping, and is told nothing of the past.
        """
        self.config, self.state = config, State.RUNNING
        self.errors: list[str] = []
        self.commands: list[commands.Command] = []
        self.open: dict[str, Trial] = {}  # the trials in flight; all but the paused hold a slot
        self.schedules = False  # whether the tuner decides who gets each slot
        self._schedule = Schedule(self.open, self._emit, self._stop_early)
        self._new_id, self._retries, self._tuner_echoes = new_id, retries, tuner_echoes
        self._past = past = past or Past()
        self.seconds, self.next_number, self._submitted = past.seconds, past.next_number, past.count
        self._interrupted: deque[Trial] = deque()
        self._added: deque[Trial] = deque(past.added)  # by a user
        self._offered: deque[Trial] = deque()  # by the tuner
        self._demand, self._is_tuner_ready, self._is_interrupting = Demand(), False, False
        self._needs_parameters = not has_one_point(config.get("searchSpace"))
        self._tally, self._learner = Tally(), SpaceLearner(past.asked)
        for trial in past.cut_off:
            if self._set_aside(trial) is Status.WAITING:
                self._interrupted.append(trial)
        for outcome in past.outcomes:
            self._tally.add(*outcome)
        self._tally.earlier_failures = self._tally.failures
        self._make_room(self._trials_used)  # a script may resume with a limit that is outgrown
        self._tell(Message.INITIALIZE, json.dumps(config.get("searchSpace")))

    # Events from the tuner.

    def hear_tuner(self, message: str, content: str) -> None:
        if message == Message.INITIALIZED:
            for kind, text in self._past.catch_up if self._tuner_echoes else ():
                self._tell(kind, text)
            self._past, self._is_tuner_ready = Past(), True
            self.schedules = bool(content and json.loads(content).get("schedules"))
        elif message == Message.NEW_TRIAL:
            self._demand.on_delivery()
            self._offered.append(Trial(self._take_number(), content))
        elif message == Message.NO_MORE_TRIALS and not self._tuner_echoes:
            self._demand.has_ended = True
        elif message == Message.NO_MORE_TRIALS and not self._demand.awaits_echo:
            self._demand.awaits_echo = True  # other requests may still be on their way
            self._tell(Message.PING, "")
        elif message == Message.PING:
            self._demand.on_echo()
        elif message == Message.KILL_TRIAL:
            self._stop_early(json.loads(content), BY_ASSESSOR)
        elif message == Message.DECISION and self.state.is_live:
            self._schedule.hear(Decision(**json.loads(content)))
        elif message == Message.ERROR:
            self.fail(f"The tuner or assessor failed: {content}")
        self._advance()

    # Events from a trial's run.

    def trial_waits(self, trial_id: str, reason: str) -> None:
        self.open[trial_id].phase = Phase.WAITING
        self._store(self.open[trial_id], Status.WAITING, message=reason)

    def trial_started(self, trial_id: str, place: Place, can_pause: bool = False) -> None:
        trial = self.open[trial_id]
        trial.place, trial.environment, trial.can_pause = place, place.environment, can_pause
        self.trial_resumed(trial_id)

    def trial_resumed(self, trial_id: str) -> None:
        trial = self.open[trial_id]
        trial.phase = Phase.RUNNING
        self._store(trial, Status.RUNNING, message=trial.place and trial.place.description)

    def trial_asked(self, trial_id: str) -> None:
        self.open[trial_id].has_asked = True

    def trial_chose(self, trial_id: str, parameters: dict[str, Any], specs: dict[str, Any]) -> None:
        """Take what an objective has asked for so far as its parameters, and not the tuner's."""
        trial = self.open[trial_id]
        trial.issued = trial.issued | {"parameters": dict(parameters), "asked": True}
        trial.asked, trial.has_new_values = dict(specs), True

    def trial_pruned(self, trial_id: str, reason: str) -> None:
        message = f"Pruned by its objective{f': {reason}' if reason else '.'}"
        self._stop(self.open[trial_id], Status.EARLY_STOPPED, message)

    def trial_lost_run(self, trial_id: str, cause: str) -> None:
        self.open[trial_id].cause = cause

    def trial_reported(self, trial_id: str, report: dict[str, Any]) -> None:
        trial = self.open[trial_id]
        kind, sequence, value = report["type"], report["sequence"], report["value"]
        trial.progress = report.get("progress")
        self._store_choices(trial, is_reporting=True)
        if kind == FINAL and self._is_interrupting and trial.progress != 1:
            return  # it would be the result of a half-trained model
        if kind == FINAL and trial.progress == 1 and trial.stopped_as is Status.EARLY_STOPPED:
            # The stop came after its last step.
            trial.stopped_as, trial.stop_reason, trial.timed_out = Status.SUCCEEDED, None, False
            trial.was_left_paused = False
        if report.get("restarts"):
            trial.reports.restart()
        is_new, replaces_rest = trial.reports.add(kind, sequence, value)
        if not is_new:
            return
        trial.has_new_point = kind != FINAL
        id_, share = trial.issued.get("parameter_id"), None if kind == FINAL else trial.progress
        self._emit(commands.StoreReport(trial_id, id_, kind, sequence, value, share, replaces_rest))
        told = {"trial_job_id": trial_id, "parameter_id": id_}
        if self._tuner_echoes:
            told = report | told | {"replaces_rest": replaces_rest, "seconds": trial.seconds}
            told |= {"parameters": trial.issued.get("parameters")} if id_ is None else {}
            told |= {} if trial.asked is None else {"asked": trial.issued["parameters"]}
        else:  # a strategy refuses any field that NNI does not know
            told |= {"type": kind, "sequence": sequence, "value": value}
        self._tell(Message.REPORT, json.dumps(told))

    def trial_awaits_answer(self, trial_id: str) -> bool:
        """Return whether the trial is held at its report until it is released, resumed or stopped.

        A trial that a user has queued has no parameter id, and runs to its end.
        """
        trial = self.open[trial_id]
        is_due, trial.has_new_point = trial.has_new_point, False
        is_due &= trial.phase is Phase.RUNNING and trial.issued.get("parameter_id") is not None
        is_due &= self.state.is_live and not (trial.stopped_as or trial.is_complete)
        if is_held := is_due and self.schedules and self._schedule.hold(trial):
            self._advance()
        return is_held

    def is_to_pause(self, trial_id: str) -> bool:
        """Return whether nothing has released or stopped the trial since its `PauseTrial`."""
        return self._schedule.is_held(trial_id) and self.state.is_live

    def trial_paused(self, trial_id: str) -> None:
        trial = self.open[trial_id]
        trial.phase = Phase.PAUSED
        # NNI's clients know no such status, and read this one as waiting.
        self._store(trial, Status.WAITING, trial.ending(paused=True), "Paused.")
        self._schedule.on_pause(trial_id, is_paused=True)
        self._advance()

    def trial_cannot_pause(self, trial_id: str) -> None:
        self._schedule.on_pause(trial_id, is_paused=False)
        self._advance()

    def trial_exited(self, trial_id: str, exit_: Exit) -> None:
        trial = self.open[trial_id]
        self._store_choices(trial)
        if trial.phase is Phase.PAUSED and not trial.stopped_as:
            trial.stopped_as = Status.SUCCEEDED if trial.has_final else Status.EARLY_STOPPED
            trial.stop_reason = f"It ended while it was paused. {exit_}"
        if exit_.timed_out and not trial.stopped_as:
            trial.stopped_as = Status.SUCCEEDED if trial.has_final else Status.EARLY_STOPPED
            trial.stop_reason, trial.timed_out = f"{exit_.problem}.", not trial.has_final
        if trial.cause and exit_.code != 0 and not trial.stopped_as:
            exit_ = exit_._replace(cause=trial.cause)
        trial.preemptions += exit_.was_preempted
        has_attempts = trial.attempts <= self._retries + trial.alone + trial.preemptions
        has_attempts |= exit_.was_preempted or exit_.cause == CROWDED_GPU
        is_over = trial.stopped_as or trial.has_final or not has_attempts
        if self._is_interrupting and not trial.stopped_as:
            self._set_aside(self.open.pop(trial_id))
        elif was_lost(exit_) and not is_over and self.state.is_live:
            self._retry(trial, exit_)
        else:
            self._close(self.open.pop(trial_id), exit_)
        self._advance()

    # Events from a user. InputError refuses one.

    def update(self, key: str, value: Any) -> None:
        """Change a limit or the space. None lifts a limit."""
        self.update_all({key: value})

    def update_all(self, changes: dict[str, Any], is_resume: bool = False) -> None:
        """Make all of these changes, or none of them.

        A limit below what is used is refused, unless a script resumes with the one it always had.
        """
        for key, value in changes.items():
            if value is not None and not is_resume:
                self._refuse_used_up(key, value)
        for key, value in changes.items():
            self._change(key, value)
        self._make_room(self._trials_used)
        self._advance()

    def _refuse_used_up(self, key: str, value: Any) -> None:
        if key == TRIALS and value < self._trials_used:
            queued = f" and has {len(self._added):,} queued" * bool(self._added)
            raise InputError(
                f"The trial limit must be at least {self._trials_used:,}, since the search has "
                f"started {counted(self._submitted, 'trial')}{queued}."
            )
        if key == TIME and self._limit(TIME) != stored_seconds(value) <= self.seconds:
            raise InputError(
                f"The time limit must be above the {duration(self.seconds)} that the search has "
                "used, since it counts from the start."
            )

    def _change(self, key: str, value: Any) -> None:
        if value is None:
            self.config.pop(key, None)
        else:
            self.config[key] = value
        if key == "searchSpace":
            self._needs_parameters = not has_one_point(value)
            self._tell(Message.UPDATE_SPACE, json.dumps(value))
        self._demand.news += 1
        self._emit(commands.StoreProfile())

    def add_trial(self, parameters: Any, make_room: bool = False) -> int:
        """Queue a trial, and return its number.

        It gets the next free slot, even once the time is up. With `make_room` the trial limit rises
        in the same step, before the tuner can take the room.
        """
        if not self.state.is_live:
            raise InputError("The search has failed or is stopping; resume it first.")
        if not make_room and self._trials_used >= self._limit(TRIALS):
            raise InputError(
                f"The trial limit of {self.config[TRIALS]:,} leaves no room for another trial "
                "(reach maxTrialNum); raise it first."
            )
        self._make_room(self._trials_used + 1)
        trial = Trial(self._take_number(), json.dumps(ADDED_TRIAL | {"parameters": parameters}))
        self._emit(commands.StoreEvent("", "ADD_CUSTOMIZED", json.dumps(parameters), trial.number))
        self._added.append(trial)
        self._advance()
        return trial.number

    def withdraw_trial(self, number: int) -> None:
        """Take a trial that a user has added out of the queue."""
        if not (trial := next((one for one in self._added if one.number == number), None)):
            raise InputError(f"Trial {number} is not queued; it may have started.")
        self._added.remove(trial)
        self._emit(commands.StoreEvent("", WITHDRAWAL, None, number))
        self._advance()

    def cancel_trial(self, trial_id: str) -> None:
        if trial_id not in self.open:
            raise InputError(f"Trial {trial_id} is not running.")
        self._stop(self.open[trial_id], Status.USER_CANCELED, "Canceled by the user.")

    def import_results(self, results: Any) -> None:
        self._tell(Message.IMPORT_DATA, text := json.dumps(results))
        self._emit(commands.StoreEvent("", "IMPORT_DATA", text))

    def stop(self) -> None:
        self.state = State.STOPPING
        self.interrupt()

    # Events from the manager itself.

    def tick(self, seconds: float) -> None:
        """Count time in which the machine was awake, and enforce the time limits."""
        limit = self._limit("maxTrialDuration")
        for trial in list(self.open.values()):
            self._store_choices(trial)
            if trial.phase in (Phase.RUNNING, Phase.HELD):
                trial.seconds += seconds
                if trial.seconds >= limit and not trial.stopped_as and not self._is_interrupting:
                    trial.timed_out = not trial.has_final
                    status = Status.SUCCEEDED if trial.has_final else Status.EARLY_STOPPED
                    self._stop(trial, status, f"Stopped at the time limit of {limit:g} s.")
        self._schedule.tick(seconds)
        if self.state.is_searching:
            before, self.seconds = self.seconds, self.seconds + seconds
            if self.seconds // STORE_SECONDS > before // STORE_SECONDS:
                self._emit(commands.StoreProfile())
            self._advance()

    def memory_ran_short(self) -> None:
        """Stop a paused trial, whose memory a running one may need."""
        self._schedule.free_memory()

    def fail(self, error: str) -> None:
        """Start no new trial. Those in flight may still finish and be stored."""
        if self.state.is_live:
            self.state = State.ERROR
            self.errors.append(error)
            self._schedule.release_all()
            self._schedule.stop_paused()
            self._emit(commands.StoreProfile())

    def interrupt(self) -> None:
        """End every run. Its trial runs again on resume."""
        if not self._is_interrupting:
            self._schedule.stop_paused()
            self._is_interrupting = True
            self.commands += (
                commands.StopTrial(id_) for id_, t in self.open.items() if not t.stopped_as
            )

    # What follows from an event.

    def _limit(self, key: str) -> float:
        value = self.config.get(key)
        return math.inf if value is None else stored_seconds(value)

    @property
    def _trials_used(self) -> int:
        """The number of trials that have started or are queued, which the limit always covers."""
        return self._submitted + len(self._added)

    def _make_room(self, trials: int) -> None:
        if trials > self._limit(TRIALS):
            self.config[TRIALS] = trials
            self._emit(commands.StoreProfile())

    @property
    def _is_time_up(self) -> bool:
        return int(self.seconds) > self._limit(TIME)

    @property
    def _budget(self) -> float:
        """The number of the tuner's trials that may still start."""
        if self._is_time_up or self._tally.is_hopeless:
            return 0
        return self._limit(TRIALS) - self._trials_used

    @property
    def _free_slots(self) -> int:
        taken = sum(trial.phase is not Phase.PAUSED for trial in self.open.values())
        return int(self.config[JOBS]) - taken

    def _advance(self) -> None:
        """Fill the free slots, and notice the end of the search."""
        if not (self.state.is_live and self._is_tuner_ready):
            return
        if self._is_time_up:
            self._schedule.stop_paused()
        while self._free_slots > 0 and self._interrupted:
            self._submit(self._interrupted.popleft())
        self._start_from(self._added, self._free_slots)
        room = max(0, self._schedule.hand_out(self._free_slots))
        room -= self._start_from(self._offered, min(room, self._budget))
        if more := self._demand.raise_to(int(min(room, self._budget)) - len(self._offered)):
            self._tell(Message.REQUEST_TRIALS, str(more))
        if self.schedules:
            self._ask_scheduler(reserved=int(max(0, min(room, self._budget))))
        if self.open or not (self._budget <= 0 or self._demand.is_refused):
            searching = State.TUNER_NO_MORE_TRIAL if self._demand.is_refused else State.RUNNING
            self.state = State.NO_MORE_TRIAL if self._budget <= 0 else searching
        elif self.state is not State.DONE:
            self._finish()

    def _ask_scheduler(self, reserved: int) -> None:
        """Put the next question to the scheduler, with `reserved` slots kept for new trials."""
        self._schedule.reserved = 0 if self._demand.is_refused else reserved
        room = Room(
            slots=self.config[JOBS],
            free_slots=self._free_slots,
            trials=self._budget,
            seconds=self._limit(TIME) - self.seconds,
            is_time_up=self._is_time_up,
            has_points=bool(self._offered) or not self._demand.is_refused,
            news=self._demand.news,
        )
        self._schedule.ask(room)

    def _start_from(self, queue: deque[Trial], room: float) -> int:
        """Start as many trials of `queue` as there is `room` for, and return their number."""
        count = max(0, int(min(room, len(queue))))
        for _ in range(count):
            self._submitted += 1
            self._submit(queue.popleft())
        return count

    def _finish(self) -> None:
        if problem := self._tally.problem:
            self.fail(problem)
        elif not self._submitted and self._demand.is_refused:
            self.fail("The tuner offered no trial. Check its classArgs and the space.")
        else:
            self.state = State.DONE
            self._emit(commands.StoreProfile())

    # Starting and ending a trial.

    def _stop_early(self, trial_id: str, reason: str) -> None:
        """Stop a trial, unless a verdict on its last epoch would cost it its result."""
        trial = self.open.get(trial_id)
        if trial and (trial.phase is Phase.PAUSED or not trial.is_complete):
            self._stop(trial, Status.SUCCEEDED if trial.has_final else Status.EARLY_STOPPED, reason)

    def _take_number(self) -> int:
        self.next_number += 1
        return self.next_number - 1

    def _submit(self, trial: Trial) -> None:
        trial.id = trial.id or self._new_id()
        self.open[trial.id] = trial
        self._store(trial, Status.WAITING, trial.record)
        self._start(trial, is_retry=False)

    def _start(self, trial: Trial, is_retry: bool) -> None:
        trial.phase, trial.seconds, trial.cause, trial.progress = Phase.WAITING, 0, None, None
        trial.has_reported = False
        trial.reports.restart()
        start = commands.StartTrial(
            trial.id, trial.number, trial.record, is_retry, trial.environment, trial.alone
        )
        self._emit(start)

    def _stop(self, trial: Trial, status: Status, reason: str) -> None:
        if not trial.stopped_as and not self._is_interrupting:
            trial.stopped_as, trial.stop_reason = status, reason
            self._emit(commands.StopTrial(trial.id))

    def _retry(self, trial: Trial, exit_: Exit) -> None:
        """Run a trial again in its slot. Neither the budget nor the tuner hears of it."""
        cause = exit_.cause or exit_.signal
        message = f"Attempt {trial.attempts} was lost ({cause}). It runs again."
        if cause == CROWDED_GPU:
            trial.alone = True
            message = "It ran out of GPU memory beside other trials. It runs again alone."
        ending = trial.ending(**exit_.stored(), attempts=trial.attempts)
        self._store(trial, Status.WAITING, ending, message)
        trial.attempts += 1
        self._start(trial, is_retry=True)

    def _close(self, trial: Trial, exit_: Exit) -> None:
        status, message = verdict(trial, exit_, self._needs_parameters)
        fields = exit_.stored() | {"attempts": trial.attempts, "timedOut": trial.timed_out}
        # A paused trial may have been the best, so a resume of a search that is cut off runs it.
        is_cut_off = trial.was_left_paused and not self.state.is_live
        ending = trial.ending(**fields, **{"interrupted": True} if is_cut_off else {})
        self._store(trial, status, ending, message)
        if (
            trial.stopped_as
            and status is not Status.SUCCEEDED
            and not (trial.timed_out or is_cut_off)
        ):
            self._emit(commands.DropCheckpoints(trial.id))
        self._tally.add(trial.id, status, message)
        self._tally.any_asked |= trial.has_asked
        self._tally.never_asked += message == NEVER_ASKED
        self._demand.news += 1
        record = trial.record if trial.asked is None else json.dumps(trial.issued)
        end = {"trial_job_id": trial.id, "event": status, "hyper_params": record}
        self._tell(Message.TRIAL_END, json.dumps(end))

    def _store_choices(self, trial: Trial, is_reporting: bool = False) -> None:
        """Store what an objective has asked for, and learn the space from it."""
        is_first_report = is_reporting and not trial.has_reported
        trial.has_reported |= is_reporting
        if trial.asked is None or not (trial.has_new_values or is_first_report):
            return
        if trial.has_new_values:
            record, trial.has_new_values = json.dumps(trial.issued), False
            event = commands.StoreEvent(trial.id, "ADD_HYPERPARAMETER", record, trial.number)
            self._emit(event)
        asked = Asked(trial.issued["parameters"], is_complete=trial.has_reported)
        space = self.config.get("searchSpace") or {}
        if (learnt := self._learner.learn(space, trial.id, asked, trial.asked)) != space:
            self._change("searchSpace", learnt)

    def _set_aside(self, trial: Trial) -> Status:
        """Store that a trial was cut off. It runs again on resume, unless its result is in."""
        status, message = (
            Status.WAITING,
            "Interrupted. It runs again when the experiment is resumed.",
        )
        if trial.has_final:
            status, message = (
                Status.SUCCEEDED,
                "Interrupted after it had reported its final result.",
            )
        self._store(trial, status, trial.ending(interrupted=True), message)
        return status

    def _store(
        self, trial: Trial, status: Status, data: str | None = None, message: str | None = None
    ) -> None:
        self._emit(commands.StoreEvent(trial.id, status, data, trial.number, message, trial.place))

    def _emit(self, command: commands.Command) -> None:
        self.commands.append(command)

    def _tell(self, message: Message, content: str) -> None:
        self._emit(commands.TellTuner(message, content))
