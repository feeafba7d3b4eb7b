"""A warm trial cannot tell itself from a cold one, except that its libraries are there."""

import contextlib
import json
import os
import signal
import subprocess

import psutil
import pytest

from harness import choice, wait_for
from spies import GATED, waiting_at_gate


@pytest.fixture
def manager(lab):
    """A process for the server to live and die with, as it does with NNI's manager."""
    with lab.spawn("python", "-c", "input()", stdin=subprocess.PIPE) as process:
        lab.env["TRIALYARD_MANAGER_PID"] = str(process.pid)
        yield process
        process.kill()
    wait_for(lambda: not lab.processes())


def servers(lab):
    """Without their forks, which have the same command and may end at any moment."""
    found = []
    for process in lab.processes("trialyard.engine.backends.warm.server"):
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(process.pid) == process.pid:
                found.append(process)
    return found


def warm(lab, *arguments, **options):
    return lab.run("trialyard-exec", *arguments, check=False, stdin=subprocess.DEVNULL, **options)


SCRIPTS = {
    "context": """
        import os, sys

        print(sys.argv, sys.path[0], os.getcwd(), __name__, __file__, __spec__)
        print(sorted(os.environ.items()), repr(sys.stdin.read()), os.umask(0))
        print("to stderr", file=sys.stderr)
    """,
    "exit code": "raise SystemExit(7)",
    "exit text": "raise SystemExit('no data')",
    "exception": "def f():\n    1 / 0\nf()",
    "syntax error": "def f(:",
    "signal": "import os; os.kill(os.getpid(), 15)",
    "shutdown": """
        import atexit, sys, threading, time

        class Noisy:
            def __del__(self):
                print("finalised")

        noisy = Noisy()
        atexit.register(print, "at exit")
        threading.Thread(target=lambda: (time.sleep(0.1), print("thread"))).start()
        never_closed = open(sys.stderr.fileno(), "w", closefd=False)
        never_closed.write("still buffered")
    """,
    "processes": """
        import multiprocessing

        def double(x):
            return 2 * x

        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.map(double, [1, 2]), flush=True)
    """,
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_output_and_exit_equal_pythons(lab, manager, name):
    lab.env.pop("PYTHONUNBUFFERED", None)
    lab.write("code/script.py", SCRIPTS[name])
    for number in "12":
        lab.env["NNI_TRIAL_SEQ_ID"] = lab.env["OWN_VARIABLE"] = number
        arguments = ["code/script.py", "--flag", f"two words é{number}"]
        cold = lab.run("python", *arguments, check=False, stdin=subprocess.DEVNULL)
        forked = warm(lab, *arguments)
        assert vars(forked) == vars(cold)
    assert len(servers(lab)) == 1


def test_a_module_runs_as_with_python_m(lab, manager):
    lab.write("package/__init__.py", "")
    lab.write("package/tool.py", "import sys; print(sys.argv, __spec__.name, sys.path[0])")
    arguments = ["-m", "package.tool", "a"]
    assert vars(warm(lab, *arguments)) == vars(lab.run("python", *arguments))
    assert servers(lab)


def test_torch_trials_have_fresh_random_state_and_their_own_threads_and_gpus(lab, manager):
    script = """
        import json, os, random, sys

        preloaded = "torch._dynamo" in sys.modules
        import numpy.random, torch

        torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
        torch.ones(600, 600) @ torch.ones(600, 600), numpy.ones((600, 600)) @ numpy.ones((600, 600))
        draws = [random.random(), numpy.random.rand(), torch.rand(1).item()]
        gpus = os.environ["CUDA_VISIBLE_DEVICES"]
        print(json.dumps([preloaded, torch.get_num_threads(), gpus, draws]))
    """
    lab.write("script.py", script)
    threads = min(2, len(os.sched_getaffinity(0)))
    lab.env["OMP_NUM_THREADS"] = str(threads)
    runs = [
        json.loads(warm(lab, "script.py", env={**lab.env, "CUDA_VISIBLE_DEVICES": gpu}).stdout)
        for gpu in "01"
    ]
    assert [run[:3] for run in runs] == [[True, threads, "0"], [True, threads, "1"]]
    assert all(first != second for first, second in zip(runs[0][3], runs[1][3], strict=True))
    [server] = servers(lab)
    assert server.num_threads() == 1


def test_lazy_imports_are_learnt_and_edits_take_effect(lab, manager):
    script = """
        import sys, helper

        def main():
            print("decimal" in sys.modules, "fractions" in sys.modules, helper.VALUE)
            import decimal

        main()
    """
    lab.write("script.py", script)
    lab.write("helper.py", "VALUE = 1")
    assert warm(lab, "script.py").stdout == "False False 1\n"
    assert warm(lab, "script.py").stdout == "True False 1\n"
    lab.write("helper.py", "VALUE = 22")
    assert warm(lab, "script.py").stdout == "True False 22\n"
    lab.write("decimal.py", "print('mine')")
    lab.write("helper.py", "import decimal; VALUE = 333")
    assert warm(lab, "script.py").stdout == "mine\nTrue False 333\n"


@pytest.mark.parametrize(
    "setup", ['os.environ["OPENBLAS_NUM_THREADS"] = "1"', "limit()", "logging.basicConfig()"]
)
def test_a_library_waits_for_what_the_script_sets_up_first(lab, manager, setup):
    script = f"""
        import logging, os, sys
        from util import limit
        {setup}
        print("numpy" in sys.modules)
        import numpy
    """
    lab.write("util.py", "import os\ndef limit():\n    os.environ['OMP_NUM_THREADS'] = '1'")
    lab.write("script.py", script)
    for _ in range(2):
        result = warm(lab, "script.py")
        assert result.stdout == "False\n"
        assert "importing numpy cold, since script.py:4" in result.stderr


def test_an_installed_package_that_asks_for_parameters_as_it_loads_gets_them(lab):
    package = lab.write("site-packages/packaged.py", "import nni; X = nni.get_next_parameter()")
    lab.env["PYTHONPATH"] = str(package.parent)
    script = "import nni, packaged; nni.report_final_result(packaged.X['x'])"
    assert [trial.final for trial in lab.create(script, {"x": choice(4, 5)}).wait()] == [4, 5]


def test_where_a_fork_is_unsafe_it_starts_cold_and_says_so(lab, manager):
    library = "import threading; t = threading.Thread(target=threading.Event().wait, daemon=True)"
    installed = lab.write("site-packages/busy.py", f"{library}; t.start()")
    lab.env["PYTHONPATH"] = str(installed.parent)
    lab.write("script.py", "import busy; print(busy.t.is_alive())")
    lab.write("lazy.py", "print(__import__('busy').t.is_alive())")

    result = warm(lab, "script.py")
    assert result.stdout == "True\n"
    assert "starting cold, since one of its imports starts a thread" in result.stderr
    assert [(run.stdout, run.stderr) for run in (warm(lab, "lazy.py") for _ in "123")] == [
        ("True\n", "")
    ] * 3
    del lab.env["TRIALYARD_MANAGER_PID"]
    assert "outside a local experiment" in warm(lab, "-u", "script.py").stderr


def test_the_server_starts_without_leaving_a_zombie(lab, manager):
    library = "import os, time; os.register_at_fork(after_in_child=lambda: time.sleep(0.2))"
    lab.env["PYTHONPATH"] = str(lab.write("site-packages/slow_forks.py", library).parent)
    script = """
        import psutil, slow_forks

        supervisor = psutil.Process().parent()
        print(supervisor.parent().children() == [supervisor])
    """
    result = warm(lab, lab.write("script.py", script))
    assert (result.stdout, result.stderr) == ("True\n", "")


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 5), (signal.SIGKILL, -9)])
def test_signals_reach_the_trial_however_slow_the_command_is(lab, manager, number, code):
    slowness = """
        import signal, time

        install = signal.signal
        signal.signal = lambda *handling: time.sleep(0.2) or install(*handling)
    """
    script = """
        import os, time

        try:
            print(os.getpid(), flush=True)
            while True:
                time.sleep(0.05)  # a signal just before a sleep does not cut it short
        except KeyboardInterrupt:
            raise SystemExit(5)
    """
    lab.env["PYTHONPATH"] = str(lab.write("site-packages/sitecustomize.py", slowness).parent)
    with lab.spawn("trialyard-exec", lab.write("script.py", script)) as client:
        trial = int(client.stdout.readline())
        assert trial != client.pid
        client.send_signal(number)
        assert client.wait(60) == code
    wait_for(lambda: not psutil.pid_exists(trial))


def test_an_interrupt_while_the_trial_is_forked_ends_it(lab, manager):
    library = """
        import os, signal

        forks = []
        os.register_at_fork(after_in_child=lambda: forks.append(1))
        os.register_at_fork(after_in_child=lambda: forks[1:] and signal.raise_signal(2))
    """
    lab.env["PYTHONPATH"] = str(lab.write("site-packages/interrupting.py", library).parent)
    result = warm(lab, lab.write("script.py", "import interrupting; print('trained')"))
    assert (result.returncode, result.stdout) == (-signal.SIGINT, "")


@pytest.mark.parametrize("moment", ["threading._register_atexit", "atexit.register", "Finaliser"])
def test_an_interrupt_at_exit_keeps_a_failure_and_its_output(lab, manager, moment):
    script = f"""
        import atexit, functools, signal, threading

        class Finaliser:
            def __init__(self, function):
                self.function = function

            def __del__(self):
                self.function()

        atexit.register(print, "at exit")
        kept = {moment}(functools.partial(signal.raise_signal, signal.SIGINT))
        raise SystemExit(3)
    """
    lab.env.pop("PYTHONUNBUFFERED", None)
    path = lab.write("script.py", script)
    cold, forked = lab.run("python", path, check=False), warm(lab, path)
    assert (forked.returncode, forked.stdout) == (cold.returncode, cold.stdout)
    assert forked.returncode in (3, -signal.SIGINT)
    assert forked.stdout == "at exit\n"
    assert servers(lab)


def test_an_interrupt_at_exit_ends_a_trial_that_closed_its_output(lab, manager):
    script = """
        import functools, signal, sys

        class Interrupting:
            __del__ = functools.partial(signal.raise_signal, signal.SIGINT)

        kept = Interrupting()
        sys.stdout.close()
    """
    path = lab.write("script.py", script)
    cold, forked = lab.run("python", path, check=False), warm(lab, path)
    assert vars(forked) == vars(cold)
    assert forked.returncode == -signal.SIGINT
    assert servers(lab)


def test_the_server_is_private_restarts_and_ends_with_the_experiment(lab):
    script = (
        GATED + "    print(nni.get_trial_id(), nni.get_sequence_id(), nni.get_experiment_id())\n"
    )
    experiment = lab.create(script, {"x": choice(0, 2, 3)})
    wait_for(lambda: waiting_at_gate(experiment))
    [server] = servers(lab)
    [path] = {held.laddr for held in server.net_connections("unix") if held.laddr}
    assert os.stat(os.path.dirname(path)).st_mode & 0o077 == 0
    server.kill()
    lab.write("go", "")

    trials = experiment.wait()
    assert [trial.final for trial in trials] == [0, 2, 3]
    for trial in trials:
        assert (
            f"{trial.id} {trial.number} {experiment.id}" in (trial.folder / "trial.log").read_text()
        )
        assert (trial.folder / "trial.stderr").read_text() == ""
    assert len(servers(lab)) == 1
    experiment.stop()
    wait_for(lambda: not lab.processes())
    assert not os.path.exists(path)
