"""Architecture search with NNI's manager, each model a trial."""

import json
import runpy
import signal

import pytest
from nni.nas.space import model_context

from harness import ROOT, Experiment, free_port, wait_for
from models.bundles.checks import check_export
from trialyard.evaluators import Regression

pytestmark = pytest.mark.slow

# Uses NNI alone. A model's score is its width, except that 1 diverges. While the file `hold`
# exists, trials from the fourth on wait; while `broken` exists, trials fail.
SEARCH = """
    import json, math, os, sys, time
    import nni
    from nni.nas import strategy
    from nni.nas.evaluator import FunctionalEvaluator
    from nni.nas.experiment import NasExperiment
    from nni.nas.nn.pytorch import ModelSpace, MutableLinear

    class Widths(ModelSpace):
        def __init__(self):
            super().__init__()
            self.layer = MutableLinear(1, nni.choice("width", list(range(1, 9))))

    def score(model, unused):
        assert not os.path.exists("broken"), "the data is gone"
        while nni.get_sequence_id() >= 3 and os.path.exists("hold"):
            time.sleep(0.02)
        width = model.layer.out_features
        nni.report_final_result({"default": math.nan if width == 1 else width})

    class Faulty(strategy.Random):
        def _run(self):
            self.engine.register_model_event_callback("training_end", lambda event: 1 / 0)
            super()._run()

    name, port, trials = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    evaluator = FunctionalEvaluator(score, unused=nni.choice("unused", ["a"]))
    evaluator.optimize_mode = "minimize"
    explore = Faulty() if name == "Faulty" else getattr(strategy, name)(seed=0)
    experiment = NasExperiment(Widths(), evaluator, explore, id="search")
    experiment.config.max_trial_number = trials
    experiment.config.trial_concurrency = 2
    succeeded = experiment.run_or_resume(port)
    status = experiment.get_status() if succeeded else None
    experiment.stop()
    widths = [sample["width"] for sample in experiment.export_top_models(8, formatter="dict")]
    print(json.dumps({"succeeded": succeeded, "status": status, "widths": widths}))
"""


class Search:
    def __init__(self, lab, name, trials=20):
        self.lab, self.port = lab, free_port()
        self.process = lab.spawn("python", lab.write("search.py", SEARCH), name, self.port, trials)

    def held(self):
        """The experiment, once three trials have ended and the next two wait."""

        def listed():
            assert self.process.poll() is None, self.process.communicate()
            path = self.lab.home / "nni-experiments/.experiment"
            return path.exists() and self.lab.listed().get("search", {}).get("port") == self.port

        wait_for(listed)
        experiment = Experiment(self.lab, self.port)
        statuses = 3 * ["SUCCEEDED"] + 2 * ["RUNNING"]

        def waiting():
            assert self.process.poll() is None, self.process.communicate()
            return [trial.status for trial in experiment.trials()] == statuses

        wait_for(waiting)
        return experiment

    def end(self):
        self.out, self.err = self.process.communicate(timeout=240)
        return self.process.returncode

    def result(self):
        assert self.end() == 0, self.out + self.err
        return json.loads(self.out.splitlines()[-1])


def hold(lab):
    return lab.write("hold", "")


def check_resumed(lab, name, before):
    (lab.folder / "hold").unlink()
    result = Search(lab, name).result()
    assert result == {"succeeded": True, "status": "DONE", "widths": [2, 3, 4, 5, 6, 7, 8, 1]}
    trials = before.trials()
    assert [trial.status for trial in trials] == 8 * ["SUCCEEDED"]
    assert sorted(trial.parameters["sample"]["width"] for trial in trials) == list(range(1, 9))
    assert sorted(trial.parameter_id for trial in trials) == list(range(8))


def test_ctrl_c_then_a_resume_with_a_larger_budget(lab):
    hold(lab)
    search = Search(lab, "GridSearch", trials=6)
    experiment = search.held()
    config = experiment.get("experiment")["params"]
    assert config["tuner"]["classArgs"] == {"optimize_mode": "minimize"}
    assert config["trialCommand"].split()[0].endswith("/trialyard-exec")
    assert set(config["searchSpace"]) == {"width", "unused"}

    search.process.send_signal(signal.SIGINT)
    assert search.result()["succeeded"] is None
    check_resumed(lab, "GridSearch", experiment)
    wait_for(lambda: not lab.processes())


def test_nnictl_ranks_and_stops_a_search(lab):
    hold(lab)
    search = Search(lab, "Random")
    experiment = search.held()
    [best] = json.loads(lab.run("nnictl", "trial", "ls", "search", "--head", 1).stdout)
    experiment.stop()
    result = search.result()
    assert (result["succeeded"], len(result["widths"])) == (False, 3)
    [trial] = (one for one in experiment.trials() if one.id == best["trialJobId"])
    assert trial.parameters["sample"]["width"] == result["widths"][0]


def test_a_dead_manager_ends_the_search_and_it_resumes(lab):
    hold(lab)
    search = Search(lab, "TPE")
    experiment = search.held()
    experiment.manager.kill()
    assert search.end() == 1
    assert search.err.splitlines() == [
        "error: NNI's manager has died; resume experiment search to go on"
    ]
    check_resumed(lab, "TPE", experiment)


def test_a_killed_search_resumes_in_place_of_its_manager(lab):
    hold(lab)
    search = Search(lab, "RegularizedEvolution")
    experiment = search.held()
    too_early = Search(lab, "RegularizedEvolution")
    assert too_early.end() == 2
    assert "first run: nnictl stop search" in too_early.err

    search.process.kill()
    wait_for(lambda: experiment.status() == "ERROR")
    check_resumed(lab, "RegularizedEvolution", experiment)
    wait_for(lambda: not lab.processes())


def test_a_search_whose_trials_all_fail_says_why(lab):
    lab.write("broken", "")
    search = Search(lab, "Random", trials=3)
    assert search.result() == {"succeeded": False, "status": None, "widths": []}
    assert "the data is gone" in search.out


def test_an_error_in_the_strategy_ends_the_search(lab):
    search = Search(lab, "Faulty")
    assert search.end() == 1
    assert "ZeroDivisionError" in search.err
    wait_for(lambda: not lab.processes())


def score_again(lab, dataset, evaluator, sample):
    """What the shipped search's model scores in this process."""
    definitions = (ROOT / "evaluators/nas.py").read_text().partition("with Trial()")[0]
    script = runpy.run_path(str(lab.write("definitions.py", definitions)))
    params = script["Params"](dataset=dataset, lr=0.03)
    with model_context(sample):
        model = script["Space"](*{"diabetes": (10, 1), "digits": (64, 10)}[dataset], params.seed)
    if evaluator == "lightning":
        return Regression.from_settings(params).fit(model)
    return script["train"](model, **params.model_dump(include=set(script["Settings"].model_fields)))


@pytest.mark.parametrize(
    ("dataset", "evaluator", "pick"),
    [
        ("diabetes", "lightning", min),
        pytest.param("digits", "functional", max, marks=pytest.mark.slow),
    ],
)
def test_the_shipped_search_prints_the_best_model(lab, page, dataset, evaluator, pick):
    port = free_port()
    flags = "--dataset", dataset, "--evaluator", evaluator, "--trials", 4, "--lr", 0.03
    run = lab.run("python", ROOT / "evaluators/nas.py", *flags, "--port", port, "--id", "shipped")
    assert {path.name for path in lab.folder.iterdir()} == {"home"}

    lab.run("nnictl", "view", "shipped", "--port", port, cwd=lab.home)
    experiment = Experiment(lab, port)
    trials = experiment.trials()
    assert [len(trial.curve) for trial in trials] == 4 * [2]
    best = pick(trials, key=lambda trial: trial.final["default"])
    line = json.loads(run.stdout.splitlines()[-1])
    assert line["default"] == best.final["default"]
    # Two models can tie in accuracy.
    tied = [one for one in trials if one.final["default"] == best.final["default"]]
    assert line["architecture"] in [one.parameters["sample"] for one in tied]
    assert f"out_features={line['architecture']['width']}" in run.stderr

    manifest = check_export(experiment.folder, lab.folder / "bundle", dataset)
    assert manifest.parameters == best.parameters["sample"]

    again = score_again(lab, dataset, evaluator, best.parameters["sample"])
    assert best.final == pytest.approx(again, rel=1e-4)  # so the trial was seeded

    page.goto(experiment.url)
    top = page.locator("#succTable [role=row][data-item-index='0']")
    assert any(one.id in top.inner_text() for one in tied)

    page.goto(f"{experiment.url}/detail")
    page.get_by_text("Hyper-parameter").first.click()
    axes = page.locator(".parcoords .dimension .label")
    axes.first.wait_for()
    assert axes.all_text_contents()[:4] == ["width", "activation", "second", "default"]
