"""Plays the manager and its trials for NNI's dispatcher, in one process."""

import json

from nni.runtime.msg_dispatcher import MsgDispatcher


class Played:
    """One trial. `script` holds the scores that it would report, and `curve` those that it has."""

    def __init__(self, record, script):
        self.record, self.script = record, script
        self.id, self.point = f"trial-{record['parameter_id']}", record["parameters"]
        self.curve, self.event, self.final = [], None, None
        self.ended_at = None  # the epochs that the whole search had used by then


class Search:
    """`train(point)` returns a trial's scores by epoch, or None for a trial that fails."""

    def __init__(
        self, space, train, tuner, assessor=None, workers=1, intermediate=True, tells=False
    ):
        self.tells = tells  # whether a report has its trial's progress
        self.train, self.workers, self.intermediate = train, workers, intermediate
        self.trials, self.running, self.killed = [], [], set()
        self.epochs = 0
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

    def run(self, trials=float("inf"), epochs=float("inf")):
        """Go on until that many trials have ended, that many epochs are used, or none is left."""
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
        trial.curve.append(score)
        if len(trial.curve) == len(trial.script):
            trial.final = score
            self._report(trial, "FINAL", 0, score)
            return "SUCCEEDED"
        return "EARLY_STOPPED" if trial.id in self.killed else None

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
