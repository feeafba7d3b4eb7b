"""A value arrives as it was written: with its type, and with all its digits."""

import csv
import io
import json
from contextlib import nullcontext

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import choice, free_port
from trialyard import load_results
from trialyard.core.errors import InputError
from trialyard.core.space import point_key
from trialyard.engine.config.loading import load_config
from trialyard.engine.manager.web.routes import restored
from trialyard.results.experiment import open_experiment
from trialyard.results.formats import as_columns, as_csv, as_json, as_table
from trialyard.results.provenance import repeat_command
from trialyard.results.records import flattened, leaves
from trialyard.search import Tuner

BIG = 9007199254740993
OPTIONS = [1.0, 1, True, "1", BIG, 0.5]
BROWSER = {"Origin": "http://localhost", "Host": "localhost"}
VALUES = st.recursive(
    st.sampled_from([None, True, 1, 1.0, -0.0, 1e16, 1e22, BIG, 10**400, "1.0", '\\"1.0', "$&"])
    | st.integers()
    | st.integers().map(float)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.just("__proto__"), inner),
    max_leaves=8,
)


def texts(values):
    return [json.dumps(value, sort_keys=True) for value in values]


def test_any_value_passes_through_the_manager_unchanged(lab):
    values = []
    settings(max_examples=200)(given(VALUES)(lambda value: values.append([value])))()
    experiment = lab.create(trialCommand="true", maxTrialNumber=1)
    experiment.request("POST", "experiment/import-data", json=values).raise_for_status()
    [stored] = experiment.get("experiment/imported-data")
    assert texts(json.loads(stored)) == texts(values)


def test_values_survive_a_search_its_edits_reruns_resume_and_every_output(lab):
    script = """
        import nni

        parameters = nni.get_next_parameter()
        print(repr(parameters["x"]))
        nni.report_final_result({"default": 1.0, "got": repr(parameters["x"]), "n": 2**53 + 1})
    """
    experiment = lab.create(script, {"x": choice(*OPTIONS)}, maxTrialNumber=2)

    def edit(kind, key, value, **options):
        profile = experiment.get("experiment")
        profile["params"][key] = value
        url = f"experiment?update_type={kind}"
        experiment.request("PUT", url, json=profile, **options).raise_for_status()

    experiment.wait()
    experiment.stop()
    experiment.resume()
    imported = [{"parameter": {"x": 7.0}, "value": 2.0}]
    experiment.request("POST", "experiment/import-data", json=imported).raise_for_status()
    edit("MAX_TRIAL_NUM", "maxTrialNumber", 50)
    experiment.wait()
    edit("SEARCH_SPACE", "searchSpace", {"x": choice(BIG, 2.0)})
    experiment.wait()
    edit("SEARCH_SPACE", "searchSpace", {"x": choice(2, 3)}, headers=BROWSER)
    experiment.wait()
    for x in (2, BIG - 1):  # the first is in the space, and the second only in a trial
        experiment.request("POST", "trial-jobs", json={"x": x}, headers=BROWSER).raise_for_status()

    expected = [*OPTIONS, 2.0, 3, 2.0, BIG]
    assert [trial.final["got"] for trial in experiment.wait()] == list(map(repr, expected))
    listed = json.loads(lab.run("nnictl", "trial", "ls").stdout)
    sent = [json.loads(trial["hyperParameters"][0]) for trial in listed]
    assert texts(one["parameters"]["x"] for one in sent) == texts(expected)
    assert {one["parameter_index"] for one in sent} == {0}
    exported = experiment.get("export-data")
    assert texts(one["parameter"]["x"] for one in exported) == texts(expected)

    stored = open_experiment(experiment.folder)
    trials, shown = stored.trials, texts(expected)
    assert texts(stored.space["x"]["_value"]) == ["2.0", "3"]
    assert texts([stored.imported[0].parameters, trials[0].metrics["n"]]) == texts(
        [{"x": 7.0}, BIG]
    )
    assert texts(row["parameters"]["x"] for row in json.loads(as_json(trials))) == shown
    assert [line.split()[-1] for line in as_table(trials).splitlines()[1:]] == shown
    assert [row["x"].lower() for row in csv.DictReader(io.StringIO(as_csv(trials)))] == shown
    assert texts(load_results(experiment.folder).sort_values("number").x) == ["7.0", *shown]
    assert """'{"x": 1.0}'""" in repeat_command(stored, trials[0], None)


def test_a_rerun_takes_its_types_from_the_trial_most_like_it_and_then_from_the_space():
    space = {"x": choice(1, 1.0), "lr": {"_type": "uniform", "_value": [0, 1]}, "k": choice([2.0])}
    trials = [{"x": 1.0, "lr": 0.5, "n": 1}, {"x": 1, "lr": 0.25, "n": 2}]
    rerun = restored({"x": 1, "lr": 1, "n": 1, "k": [2]}, trials, space)
    assert texts([rerun]) == texts([{"x": 1.0, "lr": 1.0, "n": 1, "k": [2.0]}])


def test_our_tuner_tells_lookalike_options_apart():
    tuner = Tuner(seed=0, initial_points=[{"x": True}, {"x": 1.0, "y": 2}])
    tuner.update_search_space({"x": choice(*OPTIONS, BIG - 1), "y": choice(2.0)})
    points = tuner.generate_multiple_parameters(list(range(9)))
    assert texts(point["x"] for point in points[:2]) == ["true", "1.0"]
    assert sorted(texts(points)) == sorted(texts({"x": x, "y": 2.0} for x in [*OPTIONS, BIG - 1]))
    assert len(set(map(point_key, points))) == len(points)


NAMES = st.text('a."', max_size=4)
POINTS = st.dictionaries(NAMES, st.recursive(st.just(1), lambda x: st.dictionaries(NAMES, x)))


@settings(max_examples=50)
@given(POINTS)
def test_no_two_parameters_share_a_name(point):
    assert len(flattened(point)) == len(leaves(point))


def test_a_dotted_name_is_quoted_only_beside_its_nested_twin():
    rows = [{"a.b": 1, "model.lr": 3}, {"a": {"b": 2}}]
    assert as_columns(rows) == {'"a.b"': [1, None], "model.lr": [3, None], "a.b": [None, 2]}


@pytest.mark.parametrize("script", ["", "import nni; nni.report_final_result(1)"])
def test_a_script_that_never_asks_for_its_parameters_is_stopped_and_has_no_best(lab, script):
    config = lab.config(script, {"x": choice(*range(20))})
    run = lab.run("trialyard", "run", config, "--port", free_port(), check=False)
    assert (run.returncode, "Best" in run.stdout, ": 3 failed;" in run.stdout) == (1, False, True)
    assert "never called nni.get_next_parameter()" in run.stderr


@pytest.mark.parametrize(
    ("arguments", "is_refused"),
    [
        ("--lr {lr}", True),
        ("--lr='{lr:.3f}' | awk '{print}'", True),
        ("--out runs/{x}/model", True),
        ("--seed {seed}", True),
        ("--lr ${x} ${y:-1} {a,b} --name '{epoch}-{loss:.2f}'", False),
        ("""--json '{"x": {"y": 1}}' '{}' | awk '{print}' | jq '{x}'""", False),
        ("""&& python -c "print(f'{x}')" """, False),
        ("-m trialyard.sweep.command_trial -- t.py {x} {seed} {trial_dir}", False),
    ],
)
def test_check_refuses_a_placeholder_that_nothing_fills_in(lab, arguments, is_refused):
    config = lab.config(trialCommand=f"python trial.py {arguments}")
    with pytest.raises(InputError, match="trialyard sweep") if is_refused else nullcontext():
        load_config(config)
