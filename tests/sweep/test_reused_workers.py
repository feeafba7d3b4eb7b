"""`optimize(reuse_workers=True)`: trials share a process, and each keeps what is its own."""

import contextlib
import json
import random
from types import SimpleNamespace

import pytest

import trialyard
from harness import Lab
from trialyard.core.errors import InputError

SEARCH = """
    import atexit, ctypes, json, logging, os, pathlib, random, signal, subprocess, sys, threading
    import time, trialyard

    def objective(params):
        number, here = int(os.environ["NNI_TRIAL_SEQ_ID"]), pathlib.Path(__file__).parent
        if not (log := logging.getLogger("own")).handlers:
            log.addHandler(logging.StreamHandler(sys.stdout))
            log.propagate = False
            atexit.register((here / f"exited-{os.getpid()}").touch)
        log.warning(f"logged {number}")
        print(f"printed {number}", end="")
        print(f"complained {number}", file=sys.stderr)
        ctypes.CDLL(None).printf(b"native %d", number)
        assert pathlib.Path("data.txt").read_text() == "first" and not os.path.exists("made.txt")
        pathlib.Path("data.txt").write_text(str(number))
        pathlib.Path("made.txt").write_text(str(number))
        (here / f"pid-{number}").write_text(str(os.getpid()))
        seen = {"drawn": random.random(), "given": params["x"]}
        yield {"score": number, **seen}
        match number:
            case 2: os.kill(os.getpid(), signal.SIGSEGV)
            case 4: raise ValueError("a mistake")
            case 6: time.sleep(600)
            case 8: subprocess.run("sleep 600 &", shell=True)
            case 10: threading.Timer(1, print, ["late"]).start()
        yield {"score": number + 0.5, **seen}

    result = trialyard.optimize(
        objective, {"x": "uniform(0, 1)"}, maximize="score", trials=14, seed=5, timeout=5,
        early_stopping=False, reuse_workers=True,
    )
    print(result.id)
    print(result.trials.to_json(orient="records", double_precision=15))
"""


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    """A search in which every second trial up to the tenth goes wrong in its own way."""
    with contextlib.closing(Lab(tmp_path_factory.mktemp("search"))) as lab:
        lab.write("data.txt", "first")
        *_, id_, rows = lab.run("python", lab.write("search.py", SEARCH)).stdout.splitlines()
        trials = sorted(json.loads(rows), key=lambda trial: trial["curve"][0])
        folders = lab.home / "nni-experiments" / id_ / "environments/local-env/trials"

        unusual = {n: one["status"] for n, one in enumerate(trials) if one["status"] != "SUCCEEDED"}
        pids = [(lab.folder / f"pid-{number}").read_text() for number in range(14)]
        yield SimpleNamespace(lab=lab, trials=trials, folders=folders, unusual=unusual, pids=pids)


def test_a_worker_stays_until_its_trial_goes_wrong(search):
    trials, unusual, pids = search.trials, search.unusual, search.pids
    assert (len(trials), unusual) == (14, {2: "FAILED", 4: "FAILED", 6: "EARLY_STOPPED"})
    assert [pids.index(pid) for pid in pids] == [0, 0, 0, 3, 3, 5, 5, 7, 7, 9, 9, 11, 11, 11]


def test_each_trial_has_its_own_parameters_seed_logs_and_files(search):
    trials, folders, unusual = search.trials, search.folders, search.unusual
    for number, trial in enumerate(trials):
        if number in unusual:
            continue
        assert trial["given"] == pytest.approx(trial["x"])
        assert trial["drawn"] == pytest.approx(random.Random(5 + number).random())
        folder = folders / trial["id"]
        assert trial["curve"] == [number, number + 0.5]
        lines = (folder / "trial.log").read_text().splitlines()
        printed = [line.partition("PRINT ")[2].removesuffix("late") for line in lines]
        assert list(filter(None, printed)) == [f"logged {number}", f"printed {number}"]
        assert (folder / "trial.stderr").read_text() == f"complained {number}\n"
        assert (folder / "trial.stdout").read_text() == f"native {number}"
        if number > 10:  # the others are beaten
            files = {path.name: path.read_text() for path in (folder / "output").iterdir()}
            assert files == {"data.txt": str(number), "made.txt": str(number)}


def test_the_last_worker_exits_and_the_users_files_are_unchanged(search):
    lab, pids = search.lab, search.pids
    assert (lab.folder / f"exited-{pids[-1]}").exists()
    assert (lab.folder / "data.txt").read_text() == "first"
    assert not lab.processes()


@pytest.mark.parametrize(
    "options", [{"reuse_workers": "yes"}, {"reuse_workers": True, "ray": "a:1"}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match="reuse_workers"):
        trialyard.optimize(lambda _: 1, {"x": [1, 2]}, maximize="score", **options)
