"""The state machine keeps its promises in any order of events."""

import itertools
import json
from collections import defaultdict

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from harness import choice
from trialyard.core.errors import InputError
from trialyard.core.status import Status
from trialyard.engine.backends.base import Exit, Place
from trialyard.engine.manager import commands
from trialyard.engine.manager.commands import Message
from trialyard.engine.manager.machine import Search, State

RETRIES = 2
EXITS = [Exit(0), Exit(1), Exit(-9), Exit(-2), Exit(143), Exit(cause="the node was lost")]


class PlayedSearch(RuleBasedStateMachine):
    """Plays the tuner, the trials and the user. `runs` has whether each run has started."""

    @initialize(slots=st.integers(1, 3), limit=st.integers(1, 6), points=st.integers(0, 8))
    def start(self, slots, limit, points):
        config = {"trialConcurrency": slots, "maxTrialNumber": limit, "maxTrialDuration": "5s"}
        config["searchSpace"] = {"x": choice(1, 2)}
        ids = (f"t{number}" for number in itertools.count())
        self.search = Search(config, ids.__next__, retries=RETRIES)
        self.points, self.most_slots, self.parameter_ids = points, slots, itertools.count()
        self.inbox, self.runs, self.starts, self.stops = [], {}, defaultdict(int), set()
        self.events, self.curves, self.finals = defaultdict(list), defaultdict(dict), {}
        self.told_ends, self.numbers, self.was_live = [], {}, True
        self.carry_out()

    def carry_out(self):
        due, self.search.commands = self.search.commands, []
        for command in due:
            if isinstance(command, commands.StartTrial):
                assert command.trial_id not in self.runs
                assert self.was_live
                assert self.numbers.setdefault(command.trial_id, command.number) == command.number
                self.runs[command.trial_id] = False
                self.starts[command.trial_id] += 1
            elif isinstance(command, commands.StopTrial):
                assert command.trial_id in self.runs
                self.stops.add(command.trial_id)
            elif isinstance(command, commands.StoreEvent) and command.trial_id:
                assert not self.has_ended(command.trial_id)
                self.events[command.trial_id].append(Status(command.event))
            elif isinstance(command, commands.StoreReport):
                self.store(command)
            elif isinstance(command, commands.TellTuner):
                self.inbox.append(command)
        self.was_live = self.search.state.is_live

    def store(self, report):
        assert self.events[report.trial_id][-1] is Status.RUNNING
        if report.kind == "FINAL":
            assert self.finals.setdefault(report.trial_id, report) is report
            return
        curve = self.curves[report.trial_id]
        for sequence in [one for one in curve if report.replaces_rest and one > report.sequence]:
            del curve[sequence]
        curve[report.sequence] = report.value

    def has_ended(self, trial_id):
        return any(status.has_ended for status in self.events[trial_id])

    def some_run(self, data, has_started):
        ids = [id_ for id_, started in self.runs.items() if has_started in (None, started)]
        return data.draw(st.sampled_from(ids))

    @precondition(lambda self: self.inbox)
    @rule()
    def tuner_answers(self):
        message, content = self.inbox.pop(0)
        hear = self.search.hear_tuner
        if message is Message.INITIALIZE:
            hear(Message.INITIALIZED, "")
        elif message is Message.PING:
            hear(Message.PING, "")
        elif message is Message.TRIAL_END:
            self.told_ends.append(json.loads(content)["trial_job_id"])
        elif message is Message.REQUEST_TRIALS:
            offered = min(int(content), self.points)
            self.points -= offered
            for id_ in itertools.islice(self.parameter_ids, offered):
                hear(Message.NEW_TRIAL, json.dumps({"parameter_id": id_, "parameters": {"x": 1}}))
            if offered < int(content):
                hear(Message.NO_MORE_TRIALS, "")
        self.carry_out()

    @precondition(lambda self: False in self.runs.values())
    @rule(data=st.data())
    def trial_starts(self, data):
        self.runs[id_ := self.some_run(data, has_started=False)] = True
        self.search.trial_started(id_, Place("here", id_))
        self.search.trial_asked(id_)
        self.carry_out()

    @precondition(lambda self: True in self.runs.values())
    @rule(data=st.data(), sequence=st.integers(-1, 3), score=st.integers(0, 2))
    def trial_reports(self, data, sequence, score):
        id_, kind = self.some_run(data, has_started=True), "FINAL" if sequence < 0 else "PERIODICAL"
        self.search.trial_reported(id_, {"type": kind, "sequence": sequence, "value": str(score)})
        self.carry_out()
        if kind == "FINAL":
            assert id_ in self.finals or self.search.state is State.STOPPING
        else:
            assert self.curves[id_][sequence] == str(score)

    @precondition(lambda self: True in self.runs.values())
    @rule(data=st.data(), exit_=st.sampled_from(EXITS))
    def trial_exits(self, data, exit_):
        self.end_run(self.some_run(data, has_started=True), exit_)

    def end_run(self, id_, exit_):
        del self.runs[id_]
        was_stopped = id_ in self.stops
        self.search.trial_exited(id_, exit_)
        self.carry_out()
        if exit_.code == 0 and not was_stopped:
            assert self.events[id_][-1] is Status.SUCCEEDED
        if id_ in self.runs:  # it is retried
            assert exit_.code not in (0, 1, -2)
            assert not was_stopped
            assert id_ not in self.finals

    @precondition(lambda self: self.events)
    @rule(data=st.data())
    def assessor_gives_a_verdict(self, data):
        id_ = data.draw(st.sampled_from(sorted(self.events)))  # perhaps long after its end
        was_stopped = id_ in self.stops
        self.search.hear_tuner(Message.KILL_TRIAL, json.dumps(id_))
        self.carry_out()
        assert id_ not in self.finals or (id_ in self.stops) == was_stopped

    @precondition(lambda self: self.runs)
    @rule(data=st.data())
    def user_cancels(self, data):
        self.search.cancel_trial(self.some_run(data, has_started=None))
        self.carry_out()

    @rule(make_room=st.booleans())
    def user_queues(self, make_room):
        try:
            self.search.add_trial({"x": 2}, make_room)
        except InputError:
            assert not (make_room and self.search.state.is_live)
        self.carry_out()

    @rule(slots=st.integers(1, 4), more=st.integers(0, 2))
    def user_changes_the_limits(self, slots, more):
        self.most_slots = max(self.most_slots, slots)
        self.search.update("trialConcurrency", slots)
        self.search.update("maxTrialNumber", self.search.config["maxTrialNumber"] + more)
        self.carry_out()

    @rule(seconds=st.sampled_from([0.25, 3]))
    def time_passes(self, seconds):
        self.search.tick(seconds)
        self.carry_out()

    @precondition(lambda self: len(self.events) > 2)
    @rule(is_failure=st.booleans())
    def search_ends(self, is_failure):
        self.search.fail("trouble") if is_failure else self.search.stop()
        self.carry_out()
        assert is_failure or self.stops >= self.runs.keys()

    @invariant()
    def limits_hold(self):
        assert self.runs.keys() == self.search.open.keys()
        assert len(self.runs) <= self.most_slots
        assert len(self.starts) <= self.search.config["maxTrialNumber"]
        assert len(set(self.numbers.values())) == len(self.numbers)
        assert max(self.starts.values(), default=0) <= RETRIES + 1
        assert self.search.state is not State.DONE or not self.runs

    def teardown(self):
        """Left alone, every search comes to an end, and the tuner hears of each trial's once."""
        for _ in range(1000):
            if self.inbox:
                self.tuner_answers()
            elif self.runs:
                if not self.runs[id_ := min(self.runs)]:
                    self.search.trial_started(id_, Place("here", id_))
                    self.search.trial_asked(id_)
                self.end_run(id_, Exit(0))
        assert (self.search.state.is_searching, self.inbox, self.runs) == (False, [], {})
        ended = sorted(filter(self.has_ended, self.events))
        if self.search.state is State.STOPPING:
            assert all(self.events[id_][-1] is Status.WAITING for id_ in self.events.keys() - ended)
            assert all(map(self.has_ended, self.finals))
        else:
            assert sorted(self.told_ends) == ended == sorted(self.events)


TestAnyOrderOfEvents = PlayedSearch.TestCase
TestAnyOrderOfEvents.settings = settings(max_examples=150, stateful_step_count=60)


@pytest.mark.parametrize(("progress", "status"), [(1, "SUCCEEDED"), (0.5, "EARLY_STOPPED")])
def test_a_result_after_a_stop_counts_only_if_the_trial_had_reached_its_end(progress, status):
    search = Search({"trialConcurrency": 1}, lambda: "only")
    search.hear_tuner(Message.INITIALIZED, "")
    search.hear_tuner(Message.NEW_TRIAL, '{"parameter_id": 0, "parameters": {}}')
    search.hear_tuner(Message.KILL_TRIAL, '"only"')
    search.trial_reported(
        "only", {"type": "FINAL", "sequence": 0, "value": "1", "progress": progress}
    )
    search.trial_exited("only", Exit(0))
    assert [one for one in search.commands if isinstance(one, commands.StoreEvent)][
        -1
    ].event == status
