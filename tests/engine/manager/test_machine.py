"""The state machine keeps its promises in any order of events."""

import itertools
import json
import random
from collections import defaultdict

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from harness import choice
from trialyard.core.errors import InputError
from trialyard.core.status import Status
from trialyard.engine.backends.base import Exit, Place, describe_gpus
from trialyard.engine.manager import commands
from trialyard.engine.manager.commands import NEW, Message
from trialyard.engine.manager.machine import Search, State
from trialyard.engine.manager.past import Past

RETRIES = 2
EXITS = [Exit(0), Exit(1), Exit(-9), Exit(-2), Exit(143), Exit(cause="the node was lost")]


class PlayedSearch(RuleBasedStateMachine):
    """Plays the tuner, the trials and the user. `runs` has whether each run has started."""

    @initialize(
        slots=st.integers(1, 3),
        limit=st.integers(1, 6),
        points=st.integers(0, 8),
        scheduler=st.none() | st.randoms(),
    )
    def start(self, slots, limit, points, scheduler):
        config = {"trialConcurrency": slots, "maxTrialNumber": limit, "maxTrialDuration": "5s"}
        config["searchSpace"] = {"x": choice(1, 2)}
        ids = (f"t{number}" for number in itertools.count())
        self.search = Search(config, ids.__next__, retries=RETRIES)
        self.points, self.most_slots, self.parameter_ids = points, slots, itertools.count()
        self.inbox, self.runs, self.starts, self.stops = [], {}, defaultdict(int), set()
        self.events, self.curves, self.finals = defaultdict(list), defaultdict(dict), {}
        self.told_ends, self.numbers, self.was_live = [], {}, True
        self.scheduler, self.held, self.frozen = scheduler, set(), set()
        self.pausing, self.resuming = [], []
        self.queued, self.withdrawn = set(), set()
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
                self.held.discard(command.trial_id)
            elif isinstance(command, commands.ReleaseTrial):
                assert command.trial_id not in self.frozen
                self.held.remove(command.trial_id)
            elif isinstance(command, commands.PauseTrial):
                assert command.trial_id in self.held - self.frozen
                self.pausing.append(command.trial_id)
            elif isinstance(command, commands.ResumeTrial):
                assert command.trial_id in self.frozen - self.stops - set(self.resuming)
                self.resuming.append(command.trial_id)
            elif isinstance(command, commands.StoreEvent) and command.trial_id:
                assert not self.has_ended(command.trial_id)
                self.events[command.trial_id].append(Status(command.event))
            elif isinstance(command, commands.StoreReport):
                self.store(command)
            elif isinstance(command, commands.TellTuner):
                self.inbox.append(command)
        self.was_live = self.search.state.is_live

    def store(self, report):
        assert self.events[report.trial_id][-1] is Status.RUNNING or report.trial_id in self.frozen
        if report.kind == "FINAL":
            assert self.finals.setdefault(report.trial_id, report) is report
            return
        curve = self.curves[report.trial_id]
        for sequence in [one for one in curve if report.replaces_rest and one > report.sequence]:
            del curve[sequence]
        curve[report.sequence] = report.value

    def has_ended(self, trial_id):
        return any(status.has_ended for status in self.events[trial_id])

    def some_run(self, rng, has_started):
        ids = [id_ for id_, started in self.runs.items() if has_started in (None, started)]
        return rng.choice(ids)

    @precondition(lambda self: self.inbox)
    @rule()
    def tuner_answers(self):
        message, content = self.inbox.pop(0)
        hear = self.search.hear_tuner
        if message is Message.INITIALIZE:
            hear(Message.INITIALIZED, json.dumps({"schedules": bool(self.scheduler)}))
        elif message is Message.DECIDE:
            hear(Message.DECISION, json.dumps(self.any_decision(**json.loads(content))))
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

    def any_decision(self, trial, paused, may_start, **_):
        run = self.scheduler.choice([None, trial, *paused, *[NEW] * 3 * may_start])
        stop = [one for one in [trial, *paused] if one and self.scheduler.random() > 0.85]
        return {"run": run, "stop": [one for one in stop if one != run]}

    @precondition(lambda self: self.inbox)
    @rule()
    def tuner_catches_up(self):
        for _ in range(100):
            if self.inbox:
                self.tuner_answers()
        assert not self.inbox

    @precondition(lambda self: self.pausing)
    @rule(is_safe=st.sampled_from([True, True, False]))
    def manager_pauses(self, is_safe):
        if self.search.is_to_pause(id_ := self.pausing.pop()) and is_safe:
            self.frozen.add(id_)
            self.search.trial_paused(id_)
        else:
            self.search.trial_cannot_pause(id_)
        self.carry_out()

    @precondition(lambda self: self.resuming)
    @rule()
    def manager_resumes(self):
        if (id_ := self.resuming.pop(0)) in self.frozen - self.stops:
            self.frozen.remove(id_)
            self.held.remove(id_)
            self.search.trial_resumed(id_)
        self.carry_out()

    @precondition(lambda self: self.frozen)
    @rule()
    def memory_runs_short(self):
        self.search.memory_ran_short()
        self.carry_out()
        assert self.frozen & self.stops or self.frozen <= set(self.resuming)

    @precondition(lambda self: self.scheduler and True in self.runs.values())
    @rule(rng=st.randoms())
    def trial_trains_an_epoch(self, rng):
        if (id_ := self.some_run(rng, has_started=True)) not in self.held:
            report = {
                "type": "PERIODICAL",
                "sequence": max(self.curves[id_], default=0) + 1,
                "value": "1",
            }
            self.search.trial_reported(id_, report)
            if self.search.trial_awaits_answer(id_):
                self.held.add(id_)
            self.carry_out()

    @precondition(lambda self: False in self.runs.values())
    @rule(rng=st.randoms())
    def trial_starts(self, rng):
        self.runs[id_ := self.some_run(rng, has_started=False)] = True
        self.search.trial_started(id_, Place("here", id_), can_pause=True)
        self.search.trial_asked(id_)
        self.carry_out()

    @precondition(lambda self: True in self.runs.values())
    @rule(rng=st.randoms(), sequence=st.integers(-1, 3), score=st.integers(0, 2))
    def trial_reports(self, rng, sequence, score):
        id_, kind = self.some_run(rng, has_started=True), "FINAL" if sequence < 0 else "PERIODICAL"
        self.search.trial_reported(id_, {"type": kind, "sequence": sequence, "value": str(score)})
        self.carry_out()
        if kind == "FINAL":
            assert id_ in self.finals or self.search.state is State.STOPPING
        else:
            assert self.curves[id_][sequence] == str(score)

    @precondition(lambda self: True in self.runs.values())
    @rule(rng=st.randoms(), exit_=st.sampled_from(EXITS))
    def trial_exits(self, rng, exit_):
        self.end_run(self.some_run(rng, has_started=True), exit_)

    def end_run(self, id_, exit_):
        del self.runs[id_]
        was_stopped = id_ in self.stops or (id_ in self.frozen and id_ not in self.resuming)
        self.held.discard(id_)
        self.frozen.discard(id_)
        self.resuming = [one for one in self.resuming if one != id_]
        self.search.trial_exited(id_, exit_)
        self.carry_out()
        if exit_.code == 0 and not was_stopped:
            assert self.events[id_][-1] is Status.SUCCEEDED
        if id_ in self.runs:  # it is retried
            assert exit_.code not in (0, 1, -2)
            assert not was_stopped
            assert id_ not in self.finals

    @precondition(lambda self: self.events)
    @rule(rng=st.randoms())
    def assessor_gives_a_verdict(self, rng):
        id_ = rng.choice(sorted(self.events))  # perhaps long after its end
        was_stopped = id_ in self.stops
        self.search.hear_tuner(Message.KILL_TRIAL, json.dumps(id_))
        self.carry_out()
        is_paused = id_ in self.frozen  # and so would never end by itself
        assert id_ not in self.finals or is_paused or (id_ in self.stops) == was_stopped

    @precondition(lambda self: self.runs)
    @rule(rng=st.randoms())
    def user_cancels(self, rng):
        self.search.cancel_trial(self.some_run(rng, has_started=None))
        self.carry_out()

    @rule(make_room=st.booleans())
    def user_queues(self, make_room):
        try:
            self.queued.add(self.search.add_trial({"x": 2}, make_room))
        except InputError:
            assert not (make_room and self.search.state.is_live)
        self.carry_out()

    @precondition(lambda self: self.queued)
    @rule(rng=st.randoms())
    def user_withdraws(self, rng):
        if (number := rng.choice(sorted(self.queued))) in self.numbers.values():
            with pytest.raises(InputError, match="is not queued"):
                self.search.withdraw_trial(number)
        else:
            self.search.withdraw_trial(number)
            self.queued.remove(number)
            self.withdrawn.add(number)
        self.carry_out()

    @rule(most=st.integers(1, 8), seconds=st.sampled_from([1, 4, 100]))
    def user_sets_any_limits(self, most, seconds):
        search, before = self.search, dict(self.search.config)
        changes = {"maxTrialNumber": most, "maxExperimentDuration": f"{seconds}s"}
        is_new_time = before.get("maxExperimentDuration") != f"{seconds}s"
        used = len({*self.numbers.values(), *self.queued})
        if most < used or (is_new_time and seconds <= search.seconds):
            with pytest.raises(InputError, match="limit must be"):
                search.update_all(changes)
            assert search.config == before
        else:
            search.update_all(changes)
            assert search.config == before | changes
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
        assert len((self.runs.keys() - self.frozen) | set(self.resuming)) <= self.most_slots
        assert len(self.starts) <= self.search.config["maxTrialNumber"]
        assert len(set(self.numbers.values())) == len(self.numbers)
        assert self.withdrawn.isdisjoint(self.numbers.values())
        assert max(self.starts.values(), default=0) <= RETRIES + 1
        assert self.search.state is not State.DONE or not self.runs

    def teardown(self):
        """Left alone, every search comes to an end, and the tuner hears of each trial's once."""
        for _ in range(1000):
            if self.inbox:
                self.tuner_answers()
            elif self.pausing:
                self.manager_pauses(is_safe=True)
            elif self.resuming:
                self.manager_resumes()
            elif able_to_end := self.runs.keys() - self.held:
                if not self.runs[id_ := min(able_to_end)]:
                    self.search.trial_started(id_, Place("here", id_))
                    self.search.trial_asked(id_)
                self.end_run(id_, Exit(0))
        assert (self.search.state.is_searching, self.inbox, self.runs) == (False, [], {})
        assert self.search.state is not State.DONE or self.queued <= {*self.numbers.values()}
        ended = sorted(filter(self.has_ended, self.events))
        if self.search.state is State.STOPPING:
            assert all(self.events[id_][-1] is Status.WAITING for id_ in self.events.keys() - ended)
            assert all(map(self.has_ended, self.finals))
        else:
            assert sorted(self.told_ends) == ended == sorted(self.events)


TestAnyOrderOfEvents = PlayedSearch.TestCase
TestAnyOrderOfEvents.settings = settings(max_examples=200, stateful_step_count=80)


def test_long_searches_with_a_scheduler_keep_the_same_promises():
    """Hypothesis seldom plays the many steps in a row that lead to a pause and a resume."""
    resumed = 0
    for rng in map(random.Random, range(300)):
        play = PlayedSearch()
        play.start(rng.randint(1, 3), rng.randint(3, 9), rng.randint(2, 12), scheduler=rng)
        for _ in range(rng.randrange(400)):
            has_run, has_trials = True in play.runs.values(), len(play.events) > 2
            steps = [
                (40 * bool(play.inbox), play.tuner_answers),
                (20 * bool(play.pausing), play.manager_pauses, rng.random() < 0.8),
                (20 * bool(play.resuming), play.manager_resumes),
                (20 * (False in play.runs.values()), play.trial_starts, rng),
                (20 * has_run, play.trial_trains_an_epoch, rng),
                (1 * has_run, play.trial_exits, rng, rng.choice(EXITS)),
                (0.3 * has_run, play.trial_reports, rng, -1, 1),
                (0.3 * bool(play.runs), play.user_cancels, rng),
                (0.3 * bool(play.events), play.assessor_gives_a_verdict, rng),
                (0.3 * bool(play.frozen), play.memory_runs_short),
                (0.2, play.user_queues, True),
                (0.1 * bool(play.queued), play.user_withdraws, rng),
                (0.05, play.user_sets_any_limits, rng.randint(1, 12), rng.choice([4, 100])),
                (0.2, play.user_changes_the_limits, rng.randint(1, 3), 1),
                (0.5, play.time_passes, rng.choice([0.25, 3, 11])),
                (0.05 * has_trials, play.search_ends, rng.random() < 0.5),
            ]
            [(_, step, *arguments)] = rng.choices(steps, [step[0] for step in steps])
            step(*arguments)
            play.limits_hold()
        play.teardown()
        resumed += sum(
            events.count(Status.RUNNING) - play.starts[id_] > 0
            for id_, events in play.events.items()
        )
    assert resumed > 100


def test_a_queued_trial_runs_though_the_time_ran_out_while_it_waited():
    search = Search({"trialConcurrency": 1, "maxExperimentDuration": "5s"}, iter("ab").__next__)
    search.hear_tuner(Message.INITIALIZED, "")
    search.hear_tuner(Message.NEW_TRIAL, '{"parameter_id": 0, "parameters": {}}')
    number = search.add_trial({"x": 1})
    search.tick(7)
    search.trial_exited("a", Exit(0))
    assert [trial.number for trial in search.open.values()] == [number]
    search.trial_exited("b", Exit(0))
    assert search.state is State.DONE


def test_a_resume_with_an_outgrown_limit_has_the_limit_that_it_has_reached():
    search = Search({"trialConcurrency": 1, "maxTrialNumber": 2}, str, past=Past(count=37))
    assert search.config["maxTrialNumber"] == 37
    search.update_all({"maxTrialNumber": 3}, is_resume=True)
    assert search.config["maxTrialNumber"] == 37


def test_a_trial_is_stored_with_where_it_runs():
    search = Search({"trialConcurrency": 1}, lambda: "a")
    search.hear_tuner(Message.INITIALIZED, "")
    search.hear_tuner(Message.NEW_TRIAL, '{"parameter_id": 0, "parameters": {}}')
    search.trial_started("a", Place("here", "a", describe_gpus({"CUDA_VISIBLE_DEVICES": "0,2"})))
    assert (search.commands[-1].event, search.commands[-1].message) == ("RUNNING", "GPUs 0, 2")


def test_a_pause_counts_against_no_time_limit():
    search = Search({"trialConcurrency": 1, "maxTrialDuration": "5s"}, iter("ab").__next__)
    search.hear_tuner(Message.INITIALIZED, '{"schedules": true}')
    search.hear_tuner(Message.NEW_TRIAL, '{"parameter_id": 0, "parameters": {}}')
    search.trial_started("a", Place("here", "a"), can_pause=True)
    search.tick(4)
    search.trial_reported("a", {"type": "PERIODICAL", "sequence": 0, "value": "1"})
    assert search.trial_awaits_answer("a")
    search.hear_tuner(Message.DECISION, json.dumps({"run": NEW, "stop": []}))
    search.trial_paused("a")
    search.tick(100)
    assert (search.open["a"].seconds, search.open["a"].stopped_as) == (4, None)
    assert commands.TellTuner(Message.REQUEST_TRIALS, "1") == search.commands[-2]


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
