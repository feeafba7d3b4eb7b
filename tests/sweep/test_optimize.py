"""`trialyard.optimize`, called from scripts and from a real Jupyter kernel."""

import contextlib
import functools
import json
import signal
import threading
from types import SimpleNamespace

import psutil
import pytest
from scipy import stats

import trialyard
from harness import BIN, Lab, wait_for
from trialyard.core.errors import InputError
from trialyard.search import Tuner
from trialyard.sweep.functions.space import read_space


def last_line(output):
    return json.loads(output.splitlines()[-1])


@pytest.fixture(scope="module")
def generator(tmp_path_factory):
    """A search over a generator that uses torch, after its caller has trained."""
    with contextlib.closing(Lab(tmp_path_factory.mktemp("generator"))) as lab:
        lab.write("helpers.py", "SCALE = None\ndef scaled(x): return SCALE * x")
        script = """
            import json, os, pathlib, signal, time, torch, trialyard
            import helpers

            def make():
                weights = torch.ones(300, 300, requires_grad=True)
                torch.set_num_threads(2)
                (weights @ weights).sum().backward()
                data = torch.arange(5.0)

                def objective(params):
                    x, helpers.SCALE = params["x"], 10
                    assert params["layer"] is torch.nn.ReLU and params["sizes"] == (1, 2, 3)
                    data.add_(1)  # which no other trial may see
                    if x == 7:
                        os.kill(os.getpid(), signal.SIGSEGV)
                    try:
                        for epoch in range(9):
                            acc = helpers.scaled(x) + epoch + data[0]
                            yield {"acc": acc, "pid": os.getpid(), "done": (epoch + 1) / 9}
                            time.sleep(600 if x == 1 and epoch == 6 else 0)
                    finally:
                        pathlib.Path(__file__).with_name(f"finally-{x}").touch()

                return objective

            space = {"x": "choice(9,8,7,1,start=9)", "layer": [torch.nn.ReLU], "sizes": [(1, 2, 3)]}
            result = trialyard.optimize(make(), space, maximize="acc", seed=0, progress="done")
            assert result.trials.equals(trialyard.load_results(result.id))
            assert result.best.parameters["layer"] is torch.nn.ReLU
            rows = result.trials.set_index("x")
            seen = [result.best.score, rows.status.to_dict(), rows.curve[9], rows.pid.nunique()]
            print(json.dumps(seen))
        """
        output = lab.run("python", lab.write("search.py", script))

        score, statuses, curve, processes = last_line(output.stdout)
        yield SimpleNamespace(
            lab=lab, output=output, score=score, statuses=statuses, curve=curve, processes=processes
        )


def test_each_trial_is_a_process_with_its_own_copy_of_the_data(generator):
    score, curve, processes = generator.score, generator.curve, generator.processes
    assert (score, curve, processes) == (99, list(range(91, 100)), 3)


def test_a_crash_fails_its_trial_and_a_stopped_one_runs_its_finally(generator):
    lab, statuses = generator.lab, generator.statuses
    assert (statuses["7"], statuses["1"]) == ("FAILED", "EARLY_STOPPED")
    assert (lab.folder / "finally-1").exists()


def test_the_caller_sees_the_address_and_the_crash(generator):
    output = generator.output
    assert "Web UI: http://127.0.0.1:" in output.stdout
    assert "SIGSEGV" in output.stderr


def test_optimize_leaves_no_process(generator):
    lab = generator.lab
    assert not lab.processes()


@pytest.mark.slow
def test_ctrl_c_returns_what_has_finished_and_the_name_goes_on(lab):
    script = """
        import json, os, pathlib, sys, time, trialyard

        def objective(params):
            waited = pathlib.Path(__file__).with_name("waited")
            if os.environ["NNI_TRIAL_SEQ_ID"] == "2" and not waited.exists():
                waited.touch()
                time.sleep(600)
            return (params["x"] - 1) ** 2

        space = {"x": {"_type": "uniform", "_value": [0, 2]}}
        trials, metric = int(sys.argv[1]), sys.argv[2]
        result = trialyard.optimize(objective, space, minimize=metric, trials=trials, name="bowl")
        print(json.dumps([result.id, sorted(result.trials.status), result.best.score]))
    """
    path = lab.write("search.py", script)
    first = lab.spawn("python", path, 3, "loss")
    wait_for((lab.folder / "waited").exists)
    first.send_signal(signal.SIGINT)
    id_, statuses, score = last_line(first.communicate()[0])
    assert (first.returncode, statuses) == (0, ["INTERRUPTED", "SUCCEEDED", "SUCCEEDED"])
    assert not lab.processes()

    again = last_line(lab.run("python", path, 5, "loss").stdout)
    assert again[:2] == [id_, ["SUCCEEDED"] * 5]
    assert again[2] <= score
    refused = lab.run("python", path, 5, "other", check=False)
    assert (refused.returncode, "choose another name" in refused.stderr) == (2, True)


def test_a_partial_from_a_module_that_searches_as_it_loads(lab):
    script = """
        import functools, trialyard

        def shifted(params, by):
            return params["x"] + by

        print(trialyard.optimize(functools.partial(shifted, by=3), {"x": [1, 2]}, maximize="a"))
    """
    lab.write("study.py", script)
    *_, headline, best = lab.run("python", "-c", "import study").stdout.splitlines()
    assert (headline.split()[0], "score 5" in best) == ("shifted", True)


def test_a_notebook_gets_a_summary_and_its_own_traceback(lab):
    from jupyter_client.manager import start_new_kernel

    env = {**lab.env, "PATH": f"{BIN}:{lab.env['PATH']}"}
    kernel, client = start_new_kernel(env=env, cwd=lab.folder)

    def cell(code):
        messages = []
        client.execute_interactive(code, output_hook=messages.append, timeout=240)
        return {message["msg_type"]: message["content"] for message in messages}

    try:
        cell("import trialyard\noffset = 3")
        shown = cell("trialyard.optimize(lambda p: p['x'] + offset, {'x': [1, 2]}, maximize='<b>')")
        page = shown["execute_result"]["data"]["text/html"]
        assert "score 5" in page
        assert "<th>&lt;b&gt;</th>" in page
        cell("def broken(params):\n    return params['x'] / params['typo']")
        error = cell("trialyard.optimize(broken, {'x': 'uniform(0,1)'}, maximize='a')")["error"]
        assert "return params['x'] / params['typo']" in error["evalue"]
        assert "KeyError: 'typo'" in error["evalue"]
        assert "function_trial" not in error["evalue"]
        assert len(lab.processes()) == 1
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


@pytest.mark.slow
def test_four_jobs_share_one_copy_of_a_large_array(lab):
    script = """
        import pathlib, time, numpy, trialyard

        data = numpy.ones(2**27)

        def objective(params):
            total = data.sum()
            pathlib.Path(__file__).with_name(f"read-{params['x']}").touch()
            while not pathlib.Path(__file__).with_name("measured").exists():
                time.sleep(0.1)
            return total

        print(trialyard.optimize(objective, {"x": range(4)}, maximize="sum", jobs=4).best.score)
    """
    caller = lab.spawn("python", lab.write("search.py", script))
    wait_for(lambda: len(list(lab.folder.glob("read-*"))) == 4, timeout=300)
    others = [process for process in lab.processes() if process != psutil.Process(caller.pid)]
    memory = sum(process.memory_full_info().pss for process in others)
    (lab.folder / "measured").touch()
    assert last_line(caller.communicate()[0]) == 2**27
    assert 2**30 < memory < 1.5e9
    for large in lab.home.glob("nni-experiments/*/function.pickle"):
        large.unlink(missing_ok=True)


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"function": lambda p: LOCK}, r"test_optimize.py:\d+\) cannot be sent.*it uses LOCK"),
        ({"function": functools.partial(lambda a, p: LOCK, 1)}, r"py:\d+\) cannot.*it uses LOCK"),
        ({"function": lambda a, b: 0}, "must take one argument"),
        ({"space": {"x": "uniform(2,1)"}}, r"space\['x'\].*reversed"),
        ({"space": {"x": (0, 1)}}, r'write "uniform\(0, 1\)"'),
        ({"space": {"x": 3}}, "no distribution"),
        ({"space": {"x": {"_type": "loguniform", "_value": [0, 1]}}}, "x: .*above 0"),
        ({"space": {"x": {"min": 1, "max": 9}}}, r'write "int\(1, 9\)"'),
        ({"space": {"o": {"lr": {"low": 0.1, "high": 1, "log": True}}}}, r'"loguniform\(0.1, 1\)"'),
        ({"space": {"x": stats.loguniform(0.1, 2)}}, r'write "loguniform\(0.1, 2\)"'),
        ({"space": {"x": [stats.norm(), 1]}}, "another library's distribution is not searched"),
        ({"space": {"x": ["int(1,4)", 8]}}, r"int\(1,4\) would not be searched there"),
        ({"space": {"x": [{"lr": "uniform(0,1)"}, {}]}}, "put it in a named option"),
        ({"score": "median"}, "score must be last, best or mean:K"),
        ({"grace": 20}, "grace: must be a share"),
        ({"timeout": "never"}, "no duration"),
        ({"maximize": None}, 'with maximize="NAME"'),
        ({"trials": 0}, "trials must be"),
        ({"budget": "soon"}, "no duration"),
        ({"budget": 0}, "budget must be above 0"),
    ],
)
def test_bad_input_is_named_before_anything_starts(monkeypatch, tmp_path, changes, problem):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("sys.excepthook", None)  # which the call replaces
    arguments = {"function": lambda p: 0, "space": {"x": [1, 2]}, "maximize": "a"} | changes
    with pytest.raises(InputError, match=problem):
        trialyard.optimize(**arguments)
    assert not (tmp_path / "nni-experiments").exists()


@pytest.mark.parametrize("options", [["max", max], [max, "max", "max #1"], [(1,), "(1,)", (1,)]])
def test_every_option_reaches_the_function_as_itself(options):
    space = read_space({"x": options})
    in_trial = type(space)(objects=space.objects)  # which is all that a trial gets of it
    assert [in_trial.values({"x": label})["x"] for label in space.specs["x"]["_value"]] == options


DIRECT = """
    import json, multiprocessing, pathlib, pickle, sys, trialyard
    import config

    class Model:
        pass

    def square(x):
        return x * x

    def main(params):
        import config as again

        assert type(pickle.loads(pickle.dumps(Model()))) is Model
        with multiprocessing.Pool(1) as pool:
            assert pool.map(square, [3]) == [9]
        assert config.is_unset() and params["opt"]["name"] == "sgd"
        pathlib.Path("model.txt").write_text(str(params["opt"]["lr"]))
        pathlib.Path(params["out"], "note.txt").write_text("kept")
        for score in (params["opt"]["lr"] + BONUS, 0):
            yield {"a": score, "seen": f"{again.EPOCHS} {config.SIZES} {config.Net.width}"}

    config.EPOCHS, config.Net.width = 3, 8
    config.SIZES["batch"] = 2
    BONUS = int(sys.argv[1])
    space = {"opt": {"lr": "int(1, 3)", "name": "sgd"}, "out": "{trial_dir}"}
    options = {"maximize": "a", "score": "best", "name": "direct", "trials": int(sys.argv[2])}
    result = trialyard.optimize(main, space, **options)
    best = result.best
    files = {path.name: path.read_text() for path in best.folder.iterdir()}
    print(json.dumps([result.id, best.score, best.parameters["opt"], best.metrics["seen"], files]))
"""
CONFIG = """
    import threading

    EPOCHS, SIZES, LOCK, UNSET = 100, {"batch": 64}, threading.Lock(), object()

    class Net:
        width = 512

    def is_unset(value=UNSET):
        return value is UNSET
"""


@pytest.mark.slow
def test_a_function_runs_as_in_its_caller_and_other_code_starts_another_search(lab):
    lab.write("config.py", CONFIG)
    script = lab.write("search.py", DIRECT)
    first, *_ = last_line(lab.run("python", script, 10, 2).stdout)
    lab.write("search.py", f"    # A comment moves every line.{DIRECT}")
    id_, score, group, seen, files = last_line(lab.run("python", script, 10, 3).stdout)

    assert (id_, score, group) == (first, 13, {"lr": 3, "name": "sgd"})
    assert seen == "3 {'batch': 2} 8"
    assert files == {"model.txt": "3", "note.txt": "kept"}
    assert not (lab.folder / "model.txt").exists()

    corrected = lab.run("python", script, 0, 3)
    assert last_line(corrected.stdout)[1] == 3
    assert f"are not those of {first}" in corrected.stderr


def test_groups_and_named_options_are_searched():
    optimizers = [{"_name": "adam", "lr": "loguniform(1e-4, 1)"}, {"_name": "lbfgs"}]
    space = read_space({"net": {"head": {"width": [8, 16]}, "weights": {0: 2}}, "opt": optimizers})
    tuner = Tuner(seed=0)
    tuner.update_search_space(space.specs)
    points = [space.values(tuner.generate_parameters(number)) for number in range(8)]
    assert {point["net"]["head"]["width"] for point in points} == {8, 16}
    assert all(point["net"]["weights"] == {0: 2} for point in points)
    rates = [point["opt"]["lr"] for point in points if point["opt"]["_name"] == "adam"]
    assert len(set(rates)) > 1
    assert all(1e-4 <= rate <= 1 for rate in rates)


@pytest.mark.parametrize(
    ("setup", "loaded"),
    [("pass", [0, 1, 1]), ("os.environ['A'] = '1'", [0, 0, 0]), ("import settings", [0, 0, 0])],
)
def test_what_a_trial_imports_is_loaded_for_the_next_unless_it_sets_variables(lab, setup, loaded):
    lab.write("settings.py", "import os; os.environ['A'] = '1'")
    script = f"""
        import os, sys, trialyard

        def objective(params):
            {setup}
            was_loaded = "colorsys" in sys.modules
            import colorsys
            return int(was_loaded)

        result = trialyard.optimize(objective, {{"x": "uniform(0, 1)"}}, maximize="s", trials=3)
        print(sorted(result.trials.score))
    """

    assert last_line(lab.run("python", lab.write("search.py", script)).stdout) == loaded
