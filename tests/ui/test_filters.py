"""The filter of the trials' table, in a real browser."""

import contextlib
import operator
import random
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from harness import Lab
from tests.results.stored import Stored
from tests.ui.pages import column, start_ui
from trialyard.results.experiment import open_experiment

# Returns the numbers of the trials that pass each filter, and what it refuses.
APPLY = """async filters => {
    const [{ searchOf }, { columnsOf }, { filtered }] = await Promise.all(
        ['search', 'columns', 'filter'].map(name => import(`/static/${name}.js`))
    );
    const search = searchOf('search');
    return filters.map(filter => {
        const { trials, refusals, notes } = filtered(search.listed, filter, columnsOf(search));
        return [trials.map(trial => trial.number).sort((a, b) => a - b), refusals.join(' '), notes.join(' ')];
    });
}"""  # noqa: E501
ODD = [None, [1, 2.0], "1", 1.0, True, "two words", "Adam", "adam", "(64, 32)", "a=b", "../x", ""]
ALL = list(range(24))


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    goals = {"maximize": "acc", "minimize": "ms", "require": "ms <= 8"}
    tuner = {"className": "trialyard.search.Tuner", "classArgs": goals}
    with contextlib.closing(Lab(tmp_path_factory.mktemp("filters"))) as lab:
        stored, rng = Stored(lab.folder / "search", tuner=tuner), random.Random(0)
        for number in ALL:
            parameters = {"lr": 10 ** rng.uniform(-6, 0), "width": rng.choice([32, 64, 1024])}
            parameters |= {"opt": rng.choice(["adam", "sgd", "rms"]), "odd": ODD[number % len(ODD)]}
            result = {"default": (acc := rng.random()), "acc": acc, "ms": rng.uniform(1, 10)}
            status = {3: "FAILED", 4: "EARLY_STOPPED", 5: "USER_CANCELED"}.get(number, "SUCCEEDED")
            stored.trial(parameters, result if status == "SUCCEEDED" else None, [result], status)
        stored.event(23 + 125, "t23", "SUCCEEDED")
        folder = stored.save()
        yield SimpleNamespace(address=start_ui(lab, folder)[1], experiment=open_experiment(folder))


@pytest.fixture
def apply(search, page):
    page.goto(f"{search.address}/trials")
    expect(column(page, "trial")).to_have_count(len(ALL))
    return lambda filters: dict(zip(filters, page.evaluate(APPLY, list(filters)), strict=True))


def test_every_header_and_value_on_the_screen_selects_its_trials(search, page, apply):
    titles = page.locator("thead th button").all_text_contents()
    texts = page.locator("tbody tr").evaluate_all(
        """rows => rows.map(row => [...row.querySelectorAll('[data-column]')].map(
            cell => (cell.querySelector('[data-column=status] .badge') ?? cell.firstChild)?.textContent))"""  # noqa: E501
    )
    assert {"Score", "Time", "Status", "odd"} <= set(titles)
    rows, expected = [dict(zip(titles, row, strict=True)) for row in texts], {}
    for title, text in {pair for row in rows for pair in row.items() if pair[0] != "Error"}:
        typed = f'"{text}"' if text in ("two words", "a=b") else text
        same = [int(row["Trial"]) for row in rows if row[title] == text]
        expected[f"{title}={typed}"] = [sorted(same), "", ""]
    assert {"Time=2 min 5 s", "Status=stopped early", 'odd="1"', "odd=[1, 2.0]"} <= expected.keys()
    assert apply(expected) == expected

    scores = {row["Score"]: int(row["Trial"]) for row in rows if row["Score"][0].isdigit()}
    for shown, number in scores.items():  # about half of them are rounded upwards
        found = apply([f"Score{sign}{shown}" for sign in (">=", "<=", ">", "<", "!=")]).values()
        assert [number in passing for passing, *_ in found] == [True, True, False, False, False]


def test_the_front_the_limit_breakers_and_nnis_statuses_can_be_selected(search, page, apply):
    experiment = search.experiment
    front = sorted(trial.number for trial in experiment.front())
    breakers = [one.number for one in experiment.trials if one.succeeded and one.metrics["ms"] > 8]
    assert min(len(front), len(breakers)) > 1
    expected = {
        **dict.fromkeys(["front", "Status=Front", "Score=front"], front),
        **dict.fromkeys(["breaks a limit", 'status="breaks a limit"'], breakers),
        "best": [experiment.best().number],
        "status!=front": sorted({*ALL} - {*front}),
        "status=FAILED, EARLY_STOPPED,USER_CANCELED": [3, 4, 5],
        "time>2m": [23],
    }
    assert {text: found[0] for text, found in apply(expected).items()} == expected
    page.get_by_label("Status", exact=True).first.select_option("breaks a limit")
    expect(column(page, "trial")).to_have_count(len(breakers))


def test_what_is_unclear_is_refused_and_named(apply):
    refusals = {
        **dict.fromkeys(["score>0,88", "score=0,88", "score>0, 88", "width=1,024"], "no comma"),
        **dict.fromkeys(["score>88%", "score>high", "lr<0.1,0.2", "lr>0x1"], "one number"),
        **dict.fromkeys(["0.5<score<0.9", "score>>1", ">0.9", '"open', "!failed"], "Write a term"),
        "lr=0,1..1,5": "no comma",
        "lr=0.1..0.01": "lower end",
        "opt>3": "holds no numbers",
        "lr<": "needs a value",
        "opt=adam or opt=sgd": 'no "or"',
    }
    for text, (passing, said, _) in apply(refusals).items():
        assert (passing, refusals[text] in said) == (ALL, True), (text, said)
    assert apply(["status!=faild"])["status!=faild"] == [ALL, "", "No trial has status=faild."]


SIGNS = {
    operator.lt: ["<"],
    operator.gt: [">"],
    operator.le: ["<=", "=<", "≤"],
    operator.ge: [">=", "=>", "≥"],
}


def random_term(rng):
    """Returns a term in one of its spellings, and the test that it stands for."""

    def value_of(trial):
        return trial.score if name == "score" else trial.parameters[name]

    def written(sign, text):
        gap = rng.choice(["", " "])
        return f"{rng.choice([name, name.upper(), name.title()])}{gap}{sign}{gap}{text}"

    name, is_negated = rng.choice(["score", "lr", "width", "opt"]), rng.random() < 0.3
    equals = rng.choice(["!=", "<>", "≠"] if is_negated else ["=", "=="])
    if name in ("width", "opt"):
        options = [32, 64, 1024] if name == "width" else ["adam", "sgd", "rms"]
        chosen = rng.sample(options, rng.randint(1, 2))
        text = rng.choice([",", ", "]).join(rng.choice(["{}", '"{}"']).format(x) for x in chosen)
        return written(equals, text), lambda trial: (value_of(trial) in chosen) != is_negated
    low, high = sorted(round(rng.random() ** rng.choice([1, 4]), 3) for _ in range(2))
    spell = rng.choice([str, "{:.2e}".format, lambda number: str(number).removeprefix("0")])
    if rng.random() < 0.3:

        def is_within(trial):
            return value_of(trial) is not None and low <= value_of(trial) <= high

        text = f"{spell(low)}..{high}"
        return written(equals, text), lambda trial: is_within(trial) != is_negated
    compare = rng.choice(list(SIGNS))
    text = written(rng.choice(SIGNS[compare]), spell(low))
    return text, lambda trial: value_of(trial) is not None and compare(value_of(trial), low)


def test_any_spelling_of_a_filter_selects_what_it_means(search, apply):
    rng, expected = random.Random(1), {}
    for _ in range(500):
        texts, tests = zip(*(random_term(rng) for _ in range(rng.randint(1, 3))), strict=True)
        passing = [one.number for one in search.experiment.trials if all(t(one) for t in tests)]
        expected[rng.choice([" ", "  ", ", ", " and "]).join(texts)] = [passing, ""]
    assert len({str(passing) for passing in expected.values()}) > 150
    assert {text: found[:2] for text, found in apply(expected).items()} == expected


def test_no_character_of_any_text_is_skipped_in_silence(page, apply):
    rng, pieces = random.Random(2), [*'<>=!,"“”\\[]().- ≥', "lr", "Time", "0", "5 s", "..", " "]
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 12))) for _ in range(2000)]
    texts += [piece * 3000 for piece in [*pieces, "lr=", "lr=1,", '"\\']]
    apply(set(texts))  # which raises if the script does
    read = page.evaluate(
        """async texts => {
            const { termsOf } = await import('/static/filter.js');
            return texts.map(text => termsOf(text).map(term => term.text).join(''));
        }""",
        texts,
    )
    no_separators = str.maketrans("", "", " ,")
    for text, terms in zip(texts, read, strict=True):
        assert terms.translate(no_separators) == text.translate(no_separators)


def test_the_table_is_as_it_was_left_after_a_look_at_a_trial(search, page):
    page.goto(f"{search.address}/trials")
    page.fill(".filter", "Trial=>21 score>0,5")
    expect(page.locator("#trials")).to_contain_text("score>0,5 is ignored. Write a number with a")
    page.dblclick("th:has-text('Trial') button")
    page.get_by_role("link", name="22", exact=True).click()
    page.get_by_role("link", name="Trials", exact=True).click()
    expect(column(page, "trial")).to_have_text(["23", "22", "21"])
    expect(page.locator(".filter")).to_have_value("Trial=>21 score>0,5")

    page.fill(".filter", "")
    page.goto(f"{search.address}/trials")
    expect(column(page, "trial")).to_have_count(len(ALL))
