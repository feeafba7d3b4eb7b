"""Plays recorded trials to a tuner and an assessor behind NNI's dispatcher, in one process.

`Search` stands in for a manager that cannot pause. `ManagedSearch` has the real state machine.
"""

import heapq
import itertools
import json
import math

from nni.runtime.msg_dispatcher import MsgDispatcher
from nni.runtime.tuner_command_channel import CommandType

from trialyard.engine.backends.base import Exit, Place
from trialyard.engine.manager import commands, machine


class Played:
    """One trial. `script` holds the scores that it would report, and `curve` those that it has."""

    def __init__(self, record, script):
        self.record, self.script = record, script
        self.id, self.point = f"trial-{record['parameter_id']}", record["parameters"]
        self.curve, self.event, self.final = [], None, None
        self.ended_at = None  # the epochs or seconds that the whole search had used by then
        self.pauses = 0


class Search:
    """`train(point)` returns a trial's scores by epoch, or None for a trial that fails."""

    def __init__(
        self, space, train, tuner, assessor=None, workers=1, intermediate=True, tells=False
    ):
        self.tells = tells  # whether a report has its trial's progress
        self.train, self.workers, self.intermediate = train, workers, intermediate
        self.trials, self.running, self.killed = [], [], set()
        self.epochs, self.limit, self.schedules = 0, None, False
        self.dispatcher = MsgDispatcher("ws://_unittest_placeholder_", tuner, assessor)
        self.dispatcher.send = self._receive
        self.dispatcher.handle_initialize(space)

    def _receive(self, command, data):
        if command.name == "NewTrialJob":
            record = json.loads(data)
            self.trials.append(Played(record, self.train(record["parameters"])))
            self.running.append(self.trials[-1])
        elif command.name == "KillTrialJob":
            self.killed.add(json.loads(data))
        elif command.name == "Initialized":
            self.schedules = bool(data)
        elif command.name == "Decision":
            self.killed.update(json.loads(data)["stop"])

    def run(self, trials=float("inf"), epochs=float("inf")):
        """Go on until that many trials have ended, that many epochs are used, or none is left."""
        self.limit = None if trials == math.inf else trials
        while self.epochs < epochs:
            if (wanted := min(self.workers - len(self.running), trials - len(self.trials))) > 0:
                self.dispatcher.handle_request_trial_jobs(wanted)
            if not self.running:
                break
            trial = self.running.pop(0)
            if event := self._run_epoch(trial):
                self._end(trial, event)
            else:
                self.running.append(trial)
        return self

    def _run_epoch(self, trial):
        if trial.script is None:
            return "FAILED"
        self.epochs += 1
        score = trial.script[len(trial.curve)]
        if self.intermediate:
            self._report(trial, "PERIODICAL", len(trial.curve), score)
            if self.schedules and not (self.tells and len(trial.curve) + 1 == len(trial.script)):
                self._ask(trial)
        trial.curve.append(score)
        if len(trial.curve) == len(trial.script):
            trial.final = score
            self._report(trial, "FINAL", 0, score)
            return "SUCCEEDED"
        return "EARLY_STOPPED" if trial.id in self.killed else None

    def _ask(self, trial):
        left = self.limit and self.limit - len(self.trials)
        running = [one.id for one in (trial, *self.running)]
        question = commands.Question(
            trial.id, False, left != 0, [], running, self.workers, None, left
        )
        self.dispatcher.handle_decide(question._asdict())

    def _report(self, trial, kind, sequence, score):
        ids = {"parameter_id": trial.record["parameter_id"], "trial_job_id": trial.id}
        metric = {"type": kind, "sequence": sequence, "value": json.dumps(score)}
        if self.tells:
            metric["progress"] = (sequence + 1) / len(trial.script)
        self.dispatcher.handle_report_metric_data(ids | metric)

    def _end(self, trial, event):
        trial.event, trial.ended_at = event, self.epochs
        ending = {
            "trial_job_id": trial.id,
            "event": event,
            "hyper_params": json.dumps(trial.record),
        }
        self.dispatcher.handle_trial_end(ending)

    @property
    def finished(self):
        return [trial for trial in self.trials if trial.event == "SUCCEEDED"]

    @property
    def points(self):
        return [trial.point for trial in self.trials]


class ManagedSearch:
    """A search by the manager's own state machine, on a clock that only training advances.

    `train(point)` returns a trial's scores by epoch, where None makes it fail. An epoch takes
    `pace(point)` seconds, and the first `startup` more. At most `room` trials can be paused.
    """

    def __init__(
        self,
        space,
        train,
        tuner,
        assessor=None,
        *,
        workers=1,
        trials=None,
        seconds=None,
        tells=True,
        room=math.inf,
        pace=lambda point: 1,
        startup=0,
        result=lambda curve: curve[-1],
    ):
        self.train, self.tells, self.room = train, tells, room
        self.pace, self.startup, self.result = pace, startup, result
        self.now = self.epochs = self.most_paused = 0
        self._by_id, self._paused, self._due, self._order = {}, set(), [], itertools.count()
        config = {"searchSpace": space, "trialConcurrency": workers, "maxTrialNumber": trials}
        config["maxExperimentDuration"] = seconds
        self.machine = machine.Search(config, map(str, itertools.count()).__next__)
        self.dispatcher = MsgDispatcher("ws://_unittest_placeholder_", tuner, assessor)
        self.dispatcher.send = lambda command, data: self.machine.hear_tuner(command.value, data)

    def run(self, until=math.inf):
        """Go on until the search ends, or until that many seconds have passed."""
        self._carry_out()
        while self._due and self._due[0][0] <= until:
            moment, _, id_ = heapq.heappop(self._due)
            passed, self.now = moment - self.now, moment
            if passed:
                self.machine.tick(passed)
            if id_ in self.machine.open:
                self._end_epoch(id_, self._by_id[id_])
            self._carry_out()
        return self

    def _end_epoch(self, id_, trial):
        self.epochs += 1
        if (score := trial.script[len(trial.curve)]) is None:
            self.machine.trial_exited(id_, Exit(1))
            return
        report = {"type": "PERIODICAL", "sequence": len(trial.curve), "value": json.dumps(score)}
        trial.curve.append(score)
        if self.tells:
            report["progress"] = len(trial.curve) / len(trial.script)
        self.machine.trial_reported(id_, report)
        if not self.machine.trial_awaits_answer(id_):
            self._go_on(id_)

    def _go_on(self, id_):
        trial = self._by_id[id_]
        if len(trial.curve) < len(trial.script):
            seconds = self.pace(trial.point) + self.startup * (not trial.curve)
            heapq.heappush(self._due, (self.now + seconds, next(self._order), id_))
            return
        trial.final = self.result(trial.curve)
        report = {"type": "FINAL", "sequence": 0, "value": json.dumps(trial.final)}
        self.machine.trial_reported(id_, report | ({"progress": 1} if self.tells else {}))
        self.machine.trial_exited(id_, Exit(0))

    def _carry_out(self):
        """Do what the manager and its back end would, in no time."""
        search = self.machine
        while search.commands:
            match search.commands.pop(0):
                case commands.TellTuner(commands.Message.DECIDE, content):
                    self.dispatcher.handle_decide(json.loads(content))
                case commands.TellTuner(message, content):
                    data = content and json.loads(content)
                    self.dispatcher.process_command(CommandType(message), data)
                case commands.StartTrial(id_, _, record):
                    record = json.loads(record)
                    self._by_id[id_] = Played(record, self.train(record["parameters"]))
                    search.trial_started(id_, Place("here", id_), can_pause=self.room > 0)
                    search.trial_asked(id_)
                    self._go_on(id_)
                case commands.PauseTrial(id_) if len(self._paused) >= self.room:
                    search.trial_cannot_pause(id_)
                case commands.PauseTrial(id_):
                    self._paused.add(id_)
                    self._by_id[id_].pauses += 1
                    self.most_paused = max(self.most_paused, len(self._paused))
                    search.trial_paused(id_)
                case commands.ResumeTrial(id_):
                    self._paused.remove(id_)
                    search.trial_resumed(id_)
                    self._go_on(id_)
                case commands.ReleaseTrial(id_):
                    self._go_on(id_)
                case commands.StopTrial(id_):
                    self._paused.discard(id_)
                    search.trial_exited(id_, Exit(-15))
                case commands.StoreEvent(id_, event) if id_ and event.has_ended:
                    self._by_id[id_].event, self._by_id[id_].ended_at = event, self.now

    @property
    def trials(self):
        return list(self._by_id.values())

    finished, points = Search.finished, Search.points
