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
from trialyard.core.text import stored_seconds
from trialyard.engine.backends.base import Exit, Place
from trialyard.engine.manager.commands import (
    Command,
    DropCheckpoints,
    Message,
    StartTrial,
    StopTrial,
    StoreEvent,
    StoreProfile,
    StoreReport,
    TellTuner,
)
from trialyard.engine.manager.slots import Demand
from trialyard.engine.manager.past import ADDED_TRIAL, Past
from trialyard.engine.manager.trials import FINAL, NEVER_ASKED, Trial, verdict, was_lost

FAILURE_LIMIT = 10  # trials, in a search in which none has succeeded
FIRST_FEW = 3  # trials that show that a script does not ask for its parameters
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
    def __init__(
        self,
        config: dict[str, Any],
        new_id: Callable[[], str],
        *,
        retries: int = 0,
        past: Past | None = None,
        tuner_echoes: bool = True,
    ) -> None:
        """A strategy of an architecture search echoes no ping, and is told nothing of the past."""
        self.config, self.state = config, State.RUNNING
        self.errors: list[str] = []
        self.commands: list[Command] = []
        self.open: dict[str, Trial] = {}  # the trials that hold a slot
        self._new_id, self._retries, self._tuner_echoes = new_id, retries, tuner_echoes
        self._past = past = past or Past()
        self.seconds, self.next_number, self._submitted = past.seconds, past.next_number, past.count
        self._interrupted: deque[Trial] = deque()
        self._added: deque[Trial] = deque(past.added)  # by a user
        self._offered: deque[Trial] = deque()  # by the tuner
        self._demand, self._is_tuner_ready, self._is_interrupting = Demand(), False, False
        self._needs_parameters = not has_one_point(config.get("searchSpace"))
        self._any_success = self._any_asked = False
        self._failures = self._never_asked = 0
        self._last_failure = ""
        for trial in past.cut_off:
            if self._set_aside(trial) is Status.WAITING:
                self._interrupted.append(trial)
        for outcome in past.outcomes:
            self._count(*outcome)
        self._failures_before = self._failures  # the script may have been mended since
        self._tell(Message.INITIALIZE, json.dumps(config.get("searchSpace")))

    # Events from the tuner.

    def hear_tuner(self, message: str, content: str) -> None:
        if message == Message.INITIALIZED:
            for kind, text in self._past.catch_up if self._tuner_echoes else ():
                self._tell(kind, text)
            self._past, self._is_tuner_ready = Past(), True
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
            trial = self.open.get(json.loads(content))
            # A verdict on the last epoch must not cost a trial its result.
            if trial and not trial.has_final and trial.progress != 1:
                self._stop(trial, Status.EARLY_STOPPED, "Stopped early by the assessor.")
        elif message == Message.ERROR:
            self.fail(f"The tuner or assessor failed: {content}")
        self._advance()

    # Events from a trial's run.

    def trial_waits(self, trial_id: str, reason: str) -> None:
        self._store(self.open[trial_id], Status.WAITING, message=reason)

    def trial_started(self, trial_id: str, place: Place) -> None:
        trial = self.open[trial_id]
        trial.place, trial.environment, trial.seconds = place, place.environment, 0
        self._store(trial, Status.RUNNING)

    def trial_asked(self, trial_id: str) -> None:
        self.open[trial_id].has_asked = True

    def trial_lost_run(self, trial_id: str, cause: str) -> None:
        self.open[trial_id].cause = cause

    def trial_reported(self, trial_id: str, report: dict[str, Any]) -> None:
        trial = self.open[trial_id]
        kind, sequence, value = report["type"], report["sequence"], report["value"]
        trial.progress = report.get("progress")
        if kind == FINAL and self._is_interrupting and trial.progress != 1:
            return  # it would be the result of a half-trained model
        if kind == FINAL and trial.progress == 1 and trial.stopped_as is Status.EARLY_STOPPED:
            # The stop came after its last step.
            trial.stopped_as, trial.stop_reason, trial.timed_out = Status.SUCCEEDED, None, False
        if report.get("restarts"):
            trial.reports.restart()
        is_new, replaces_rest = trial.reports.add(kind, sequence, value)
        if not is_new:
            return
        id_, share = trial.issued.get("parameter_id"), None if kind == FINAL else trial.progress
        self.commands.append(
            StoreReport(trial_id, id_, kind, sequence, value, share, replaces_rest)
        )
        told = {"trial_job_id": trial_id, "parameter_id": id_}
        if self._tuner_echoes:
            told = report | told | {"replaces_rest": replaces_rest}
            told |= {"parameters": trial.issued.get("parameters")} if id_ is None else {}
        else:  # a strategy refuses any field that NNI does not know
            told |= {"type": kind, "sequence": sequence, "value": value}
        self._tell(Message.REPORT, json.dumps(told))

    def trial_exited(self, trial_id: str, exit_: Exit) -> None:
        trial = self.open[trial_id]
        if trial.cause and exit_.code != 0 and not trial.stopped_as:
            exit_ = exit_._replace(cause=trial.cause)
        is_over = trial.stopped_as or trial.has_final or trial.attempts > self._retries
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
        if value is None:
            self.config.pop(key, None)
        else:
            self.config[key] = value
        if key == "searchSpace":
            self._needs_parameters = not has_one_point(value)
            self._tell(Message.UPDATE_SPACE, json.dumps(value))
        self._demand.news += 1
        self.commands.append(StoreProfile())
        self._advance()

    def add_trial(self, parameters: Any, make_room: bool = False) -> int:
        """Queue a trial, and return its number.

        With `make_room` the trial limit rises in the same step, before the tuner can take the room.
        """
        needed = self._submitted + len(self._added) + 1
        if needed > self._limit("maxTrialNumber"):
            if not (make_room and self.state.is_live):
                raise InputError("reach maxTrialNum")
            self.config["maxTrialNumber"] = needed
            self.commands.append(StoreProfile())
        trial = Trial(self._take_number(), json.dumps(ADDED_TRIAL | {"parameters": parameters}))
        self.commands.append(StoreEvent("", "ADD_CUSTOMIZED", json.dumps(parameters), trial.number))
        self._added.append(trial)
        self._advance()
        return trial.number

    def cancel_trial(self, trial_id: str) -> None:
        if trial_id not in self.open:
            raise InputError(f"Trial {trial_id} is not running.")
        self._stop(self.open[trial_id], Status.USER_CANCELED, "Canceled by the user.")

    def import_results(self, results: Any) -> None:
        self._tell(Message.IMPORT_DATA, text := json.dumps(results))
        self.commands.append(StoreEvent("", "IMPORT_DATA", text))

    def stop(self) -> None:
        self.state = State.STOPPING
        self.interrupt()

    # Events from the manager itself.

    def tick(self, seconds: float) -> None:
        """Time has passed in which the machine was awake."""
        limit = self._limit("maxTrialDuration")
        for trial in self.open.values():
            if trial.seconds is not None:
                trial.seconds += seconds
                if trial.seconds >= limit and not trial.stopped_as and not self._is_interrupting:
                    trial.timed_out = not trial.has_final
                    status = Status.SUCCEEDED if trial.has_final else Status.EARLY_STOPPED
                    self._stop(trial, status, f"Stopped at the time limit of {limit:g} s.")
        if self.state.is_searching:
            before, self.seconds = self.seconds, self.seconds + seconds
            if self.seconds // STORE_SECONDS > before // STORE_SECONDS:
                self.commands.append(StoreProfile())
            self._advance()

    def fail(self, error: str) -> None:
        """No new trial starts. Those in flight may still finish and be stored."""
        if self.state.is_live:
            self.state = State.ERROR
            self.errors.append(error)
            self.commands.append(StoreProfile())

    def interrupt(self) -> None:
        """End every run. Its trial runs again on resume."""
        if not self._is_interrupting:
            self._is_interrupting = True
            self.commands += (StopTrial(id_) for id_, t in self.open.items() if not t.stopped_as)

    # What follows from an event.

    def _limit(self, key: str) -> float:
        value = self.config.get(key)
        return math.inf if value is None else stored_seconds(value)

    @property
    def _ignores_parameters(self) -> bool:
        return self._never_asked >= FIRST_FEW and not self._any_asked

    @property
    def _budget(self) -> float:
        """The number of trials that may still start."""
        is_time_up = int(self.seconds) > self._limit("maxExperimentDuration")
        new_failures = self._failures - self._failures_before
        only_fails = not self._any_success and new_failures >= FAILURE_LIMIT
        if is_time_up or only_fails or self._ignores_parameters:
            return 0
        return self._limit("maxTrialNumber") - self._submitted

    @property
    def _free_slots(self) -> int:
        return int(self.config["trialConcurrency"]) - len(self.open)

    def _advance(self) -> None:
        if not (self.state.is_live and self._is_tuner_ready):
            return
        while self._free_slots > 0 and self._interrupted:
            self._submit(self._interrupted.popleft())
        for queue in (self._added, self._offered):
            while self._free_slots > 0 and self._budget > 0 and queue:
                self._submitted += 1
                self._submit(queue.popleft())
        wanted = int(min(self._free_slots, self._budget)) - len(self._offered)
        if more := self._demand.raise_to(wanted):
            self._tell(Message.REQUEST_TRIALS, str(more))
        if self.open or not (self._budget <= 0 or self._demand.is_refused):
            searching = State.TUNER_NO_MORE_TRIAL if self._demand.is_refused else State.RUNNING
            self.state = State.NO_MORE_TRIAL if self._budget <= 0 else searching
        elif self.state is not State.DONE:
            self._finish()

    def _finish(self) -> None:
        if self._ignores_parameters:
            self.fail(f"Stopped after the first few trials. {NEVER_ASKED}")
        elif self._failures and not self._any_success:
            self.fail(f"No trial succeeded and {self._failures} failed. {self._last_failure}")
        elif not self._submitted and self._demand.is_refused:
            self.fail("The tuner offered no trial. Check its classArgs and the space.")
        else:
            self.state = State.DONE
            self.commands.append(StoreProfile())

    def _take_number(self) -> int:
        self.next_number += 1
        return self.next_number - 1

    def _submit(self, trial: Trial) -> None:
        trial.id = trial.id or self._new_id()
        self.open[trial.id] = trial
        self._store(trial, Status.WAITING, trial.record)
        self._start(trial, is_retry=False)

    def _start(self, trial: Trial, is_retry: bool) -> None:
        trial.seconds = trial.cause = trial.progress = None
        trial.reports.restart()
        start = StartTrial(trial.id, trial.number, trial.record, is_retry, trial.environment)
        self.commands.append(start)

    def _stop(self, trial: Trial, status: Status, reason: str) -> None:
        if not trial.stopped_as and not self._is_interrupting:
            trial.stopped_as, trial.stop_reason = status, reason
            self.commands.append(StopTrial(trial.id))

    def _retry(self, trial: Trial, exit_: Exit) -> None:
        """The trial keeps its slot, and neither the budget nor the tuner hears of it."""
        cause = exit_.cause or exit_.signal
        message = f"Attempt {trial.attempts} was lost ({cause}). It runs again."
        ending = trial.ending(**exit_.stored(), attempts=trial.attempts)
        self._store(trial, Status.WAITING, ending, message)
        trial.attempts += 1
        self._start(trial, is_retry=True)

    def _close(self, trial: Trial, exit_: Exit) -> None:
        status, message = verdict(trial, exit_, self._needs_parameters)
        ending = trial.ending(**exit_.stored(), attempts=trial.attempts, timedOut=trial.timed_out)
        self._store(trial, status, ending, message)
        if trial.stopped_as and status is not Status.SUCCEEDED and not trial.timed_out:
            self.commands.append(DropCheckpoints(trial.id))
        self._count(trial.id, status, message)
        self._any_asked |= trial.has_asked
        self._never_asked += message == NEVER_ASKED
        self._demand.news += 1
        end = {"trial_job_id": trial.id, "event": status, "hyper_params": trial.record}
        self._tell(Message.TRIAL_END, json.dumps(end))

    def _set_aside(self, trial: Trial) -> Status:
        """A trial that was cut off runs again on resume, unless its result is already in."""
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

    def _count(self, trial_id: str, status: Status, message: str | None) -> None:
        self._any_success |= status in (Status.SUCCEEDED, Status.EARLY_STOPPED)
        if status is Status.FAILED:
            self._failures += 1
            self._last_failure = f"Trial {trial_id}: {message or 'see its stderr.'}"

    def _store(
        self, trial: Trial, status: Status, data: str | None = None, message: str | None = None
    ) -> None:
        self.commands.append(StoreEvent(trial.id, status, data, trial.number, message, trial.place))

    def _tell(self, message: Message, content: str) -> None:
        self.commands.append(TellTuner(message, content))
