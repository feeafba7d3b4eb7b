"""`trialyard.optimize`, called from scripts and from a real Jupyter kernel."""

import functools
import json
import signal
import threading

import psutil
import pytest

import trialyard
from harness import BIN, wait_for
from trialyard.errors import InputError
from trialyard.sweep.function_space import read_space


def last_line(output):
    return json.loads(output.splitlines()[-1])


def test_a_generator_over_torch_after_the_caller_has_trained(lab):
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
                        yield {"acc": helpers.scaled(x) + epoch + data[0], "pid": os.getpid()}
                        time.sleep(600 if x == 1 and epoch == 6 else 0)
                finally:
                    pathlib.Path(f"finally-{x}").touch()

            return objective

        space = {"x": "choice(9,8,7,1,start=9)", "layer": [torch.nn.ReLU], "sizes": [(1, 2, 3)]}
        result = trialyard.optimize(make(), space, maximize="acc", seed=0)
        assert result.trials.equals(trialyard.load_results(result.id))
        assert result.best.parameters["layer"] is torch.nn.ReLU
        rows = result.trials.set_index("x")
        seen = [result.best.score, rows.status.to_dict(), rows.curve[9], rows.pid.nunique()]
        print(json.dumps(seen))
    """
    output = lab.run("python", lab.write("search.py", script))

    score, statuses, curve, processes = last_line(output.stdout)
    assert (score, curve, processes) == (99, list(range(91, 100)), 3)
    assert (statuses["7"], statuses["1"]) == ("FAILED", "EARLY_STOPPED")
    assert (lab.folder / "finally-1").exists()
    assert "Web UI: http://127.0.0.1:" in output.stdout
    assert "SIGSEGV" in output.stderr
    assert not lab.processes()


@pytest.mark.slow
def test_ctrl_c_returns_what_has_finished_and_the_name_goes_on(lab):
    script = """
        import json, os, pathlib, sys, time, trialyard

        def objective(params):
            if os.environ["NNI_TRIAL_SEQ_ID"] == "2" and not pathlib.Path("waited").exists():
                pathlib.Path("waited").touch()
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
            pathlib.Path(f"read-{params['x']}").touch()
            while not pathlib.Path("measured").exists():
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
    assert [space.values({"x": label})["x"] for label in space.specs["x"]["_value"]] == options
