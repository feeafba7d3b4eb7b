"""Searches on a real cluster. They are one module, so that they share it."""

import contextlib
import json
import os
import re
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import yaml
from PIL import Image

from tests.engine.backends.machines import (
    ADDRESS,
    CLIENT_ADDRESS,
    HEAD,
    Cluster,
    log_of,
    nodes_of,
    why_no_namespaces,
)
from tests.engine.backends.ray.fashion import search_through_a_death
from tests.harness import choice, wait_for
from tests.tune.swatches import saved, write_swatches
from trialyard.results.experiment import open_experiment
from trialyard.results.records import search_error

pytestmark = pytest.mark.slow

EXPERIMENTS_OWN = (
    "trialyard.engine.backends.warm",
    "ray::NodeAgent",
    "ray::Reserver",
)


@pytest.fixture(scope="module")
def cluster():
    if reason := why_no_namespaces():
        pytest.skip(
            f"Ray listens on every interface, and no network namespace can be made: {reason}"
        )
    with contextlib.closing(Cluster()) as cluster:
        cluster.start("--num-cpus=2", "--num-gpus=1")  # Ray takes the GPU on trust
        yield cluster


@pytest.fixture
def head(cluster):
    with contextlib.closing(cluster.head.lab()) as lab:
        yield lab


@pytest.fixture
def laptop(cluster):
    with contextlib.closing(cluster.laptop.lab()) as lab:
        yield lab


def leftovers(cluster):
    machines = [cluster.head, cluster.laptop, *cluster.workers]
    commands = [command for machine in machines for command in machine.commands()]
    folders = [path for one in machines for path in one.disk.glob("tmp/trialyard-[tr]*-*")]
    return folders + [one for one in commands if any(word in one for word in EXPERIMENTS_OWN)]


def listening_addresses(pid):
    """Of a whole machine, in the kernel's hexadecimal."""
    tables = (Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6"))
    rows = [row.split() for one in tables if one.exists() for row in one.read_text().splitlines()]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A"}


PLAIN = """
    import sys

    was_warm = "nni" in sys.modules

    import json, os, time
    from pathlib import Path

    import nni
    from helpers.maths import square
    from trialyard.trial import Trial

    x = nni.get_next_parameter()["x"]
    started = time.time()
    print("logged", x)
    os.write(1, b"on stdout\\n")
    print("on stderr", file=sys.stderr)
    if x == 5:
        raise ValueError("five is wrong")
    if x == 6:
        os.kill(os.getpid(), 9)
    data = Path(sys.argv[1].removeprefix("--data="))
    nni.report_intermediate_result(x)
    time.sleep(0.3)
    nni.report_intermediate_result({"default": x + 0.5, "loss": float("inf")})
    Path("scratch", str(x)).touch()
    facts = {
        "environment": dict(os.environ),
        "was_warm": was_warm,
        "server": Path(f"/proc/{os.getppid()}/stat").read_text().split()[3],
        "code": os.getcwd(),
        "shipped": sorted(map(str, filter(Path.is_file, Path().rglob("[a-z]*.[pc]*[yv]")))),
        "data": [(data / "deep/big.bin").stat().st_size, (data / "a b.txt").read_text()],
        "sees_home": os.path.exists(sys.argv[2].removeprefix("at:")),
        "times": [started, time.time()],
    }
    Path(os.environ["NNI_OUTPUT_DIR"], "facts.json").write_text(json.dumps(facts))
    trial = Trial()
    (trial.checkpoints / "weights").write_bytes(bytes([x]) * (9 << 20 if x == 11 else 1000))
    nni.report_final_result(square(x))
    trial.finish({"default": square(x)})
"""


@pytest.fixture(scope="module")
def plain(cluster):
    """A user's own script, from a machine that is no node, with more trials at once than fit."""
    with contextlib.closing(cluster.laptop.lab()) as lab:
        lab.env |= {"SECRET": "of the laptop"}
        lab.write("code/trial.py", PLAIN)
        lab.write("code/helpers/maths.py", "def square(x):\n    return x * x\n")
        lab.write("code/.gitignore", "*.csv\n")
        lab.write("code/.nniignore", "private/\n")
        for name in ("rows.csv", "private/rows.csv", "env/pyvenv.cfg", "env/library.py"):
            lab.write(f"code/{name}", "")
        (lab.folder / "code/scratch").mkdir()
        lab.write("my data/a b.txt", "text")
        lab.write("my data/deep/big.bin", "x" * (9 << 20))
        flags = f"--ray {CLIENT_ADDRESS} --cpus 0.5 --gpus=0.5"
        arguments = f"'--data=../my data' at:{lab.folder}"
        experiment = lab.create(
            space={"x": choice(*range(12))},
            trialCommand=f"GIVEN=1 WORKER=mine trialyard-exec {flags} trial.py {arguments}",
            trialCodeDirectory="code",
            trialConcurrency=6,
        )
        trials = {trial.parameters["x"]: trial for trial in experiment.wait()}
        good = [trial for x, trial in trials.items() if x not in (5, 6)]
        assert {trial.status for trial in good} == {"SUCCEEDED"}, trials
        seen = SimpleNamespace(
            trials=trials,
            good=good,
            errors={one.id: one.error for one in open_experiment(experiment.folder).trials},
            facts=[json.loads((trial.folder / "facts.json").read_text()) for trial in good],
            relays=len(lab.processes("trialyard.engine.backends.ray.relay")),
            listening=listening_addresses(cluster.laptop.init.pid),
            workers={worker.ip for worker in cluster.workers},
        )
        experiment.stop()
        wait_for(lambda: not lab.processes())
        return seen


def by_worker(plain):
    return [
        [one for one in plain.facts if one["environment"]["WORKER"] == ip] for ip in plain.workers
    ]


def test_a_plain_scripts_metrics_logs_and_files_come_back(plain):
    for trial in plain.good:
        x = trial.parameters["x"]
        assert trial.curve == [x, {"default": x + 0.5, "loss": float("inf")}]
        assert trial.finals == [x * x]
        assert f"logged {x}\n" in log_of(trial)
        assert log_of(trial, "trial.stdout") == "on stdout\n"
        assert log_of(trial, "trial.stderr") == "on stderr\n"
    assert (plain.trials[11].folder / "checkpoints/weights").read_bytes() == b"\x0b" * (9 << 20)


def test_only_checkpoints_that_may_win_are_kept(plain):
    kept = {x for x, trial in plain.trials.items() if (trial.folder / "checkpoints").exists()}
    # A trial displaces another only once the manager has stored its end, and four run at once.
    assert {9, 10, 11} <= kept <= {3, 4, 7, 8, 9, 10, 11}


def test_a_killed_script_is_retried_and_each_failure_has_its_reason(plain):
    for x, cause, runs in ((5, "ValueError: five is wrong", 1), (6, "by SIGKILL", 3)):
        assert plain.trials[x].status == "FAILED"
        assert cause in plain.errors[plain.trials[x].id]
        assert len(nodes_of(plain.trials[x])) == runs


def test_code_and_data_reach_each_node_once_with_no_shared_disk(plain):
    for facts in plain.facts:
        assert not facts["sees_home"]
        assert facts["shipped"] == ["helpers/maths.py", "rows.csv", "trial.py"]
        assert facts["data"] == [9 << 20, "text"]
    assert [len({one["code"] for one in facts}) for facts in by_worker(plain)] == [1, 1]
    logs = "".join(map(log_of, plain.trials.values())).splitlines()
    receivers = [line.split()[-1] for line in logs if "sending 2 files" in line]
    assert sorted(receivers) == sorted(plain.workers)


def test_a_trial_keeps_its_workers_variables(plain):
    for trial, facts in zip(plain.good, plain.facts, strict=True):
        variables = facts["environment"]
        assert [variables["WORKER"]] == nodes_of(trial)
        assert (variables["GIVEN"], variables.get("SECRET")) == ("1", None)
        assert variables["NNI_TRIAL_JOB_ID"] == trial.id


def test_ray_keeps_trials_within_their_needs(plain):
    assert {facts["environment"]["CUDA_VISIBLE_DEVICES"] for facts in plain.facts} == {"0"}
    for facts in by_worker(plain):
        spans = [one["times"] for one in facts]
        assert max(sum(start <= at < end for start, end in spans) for at, _ in spans) <= 2


def test_workers_stay_warm_behind_one_connection_and_the_manager_on_loopback(plain):
    assert all(facts["was_warm"] for facts in plain.facts)
    assert [len({one["server"] for one in facts}) for facts in by_worker(plain)] == [1, 1]
    assert plain.relays == 1
    assert plain.listening == {"0100007F"}


ENDLESS = """
    import os, signal, subprocess, sys, time
    from pathlib import Path

    import nni

    kind = nni.get_next_parameter()["kind"]
    note = Path(os.environ["NNI_OUTPUT_DIR"], "note")
    if note.exists():
        nni.report_final_result(float(note.read_text()))
        sys.exit()
    if kind == "deaf":
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    subprocess.Popen(["sleep", f"{600 + len(kind)}"])
    try:
        nni.report_intermediate_result(0 if kind == "bad" else 1)
        note.write_text("42")
        print("asleep", file=sys.stderr)
        time.sleep(600)
    except KeyboardInterrupt:
        sys.exit("interrupted")
"""
ASSESSOR = """
    from nni.assessor import Assessor

    class Strict(Assessor):
        def assess_trial(self, trial_job_id, history):
            return bool(history[-1])
"""


def test_a_stop_ends_remote_processes_and_a_resume_finds_their_files(cluster, head):
    def sleepers():
        commands = [command for worker in cluster.workers for command in worker.commands()]
        return sorted(command for command in commands if command.startswith("sleep 60"))

    head.write("strict.py", ASSESSOR)
    experiment = head.create(
        ENDLESS,
        {"kind": choice("bad", "deaf", "sound")},
        trialCommand=f"trialyard-exec --ray {ADDRESS} trial.py",
        trialConcurrency=3,
        assessor={"className": "strict.Strict"},
    )
    wait_for(lambda: [trial.status for trial in experiment.trials()][:1] == ["EARLY_STOPPED"])
    bad, *others = wait_for(lambda: len(experiment.trials()) == 3 and experiment.trials())
    assert "interrupted" in log_of(bad, "trial.stderr")
    for trial in others:  # while they run, and with no report to carry it
        wait_for(lambda trial=trial: "asleep" in log_of(trial, "trial.stderr"))
        wait_for(lambda trial=trial: log_of(trial, "note") == "42")
    wait_for(lambda: sleepers() == ["sleep 604", "sleep 605"])

    experiment.stop()
    wait_for(lambda: not sleepers() and not leftovers(cluster))
    experiment.resume()
    wait_for(lambda: [trial.finals for trial in experiment.trials()] == [[], [42], [42]])


RETRIED = """
    import os, random, time
    from pathlib import Path

    import nni

    style = nni.get_next_parameter()["style"]
    saved = Path(os.environ["NNI_OUTPUT_DIR"], "saved")
    is_doomed = os.environ["WORKER"] in os.environ["DOOMED"].split()
    resumes = style in ("replays", "goes on") and saved.exists()
    history = list(map(float, saved.read_text().split())) if resumes else []
    print(style, "starts at", len(history))
    if style == "replays":
        for score in history:
            nni.report_intermediate_result(score)
    while len(history) < (3 if is_doomed else 5):
        history.append(len(history) + random.random())
        saved.write_text(" ".join(map(repr, history)))
        nni.report_intermediate_result(history[-1])
    if style == "has finished" or not is_doomed:
        nni.report_final_result(history[-1])
    time.sleep(600 * is_doomed)
"""


def test_trials_whose_nodes_die_go_on_elsewhere_and_store_no_metric_twice(cluster, laptop):
    doomed = [worker.ip for worker in cluster.workers]
    experiment = laptop.create(
        RETRIED,
        {"style": choice("replays", "goes on", "starts over", "has finished")},
        trialCommand=f"DOOMED='{' '.join(doomed)}' trialyard-exec --ray {CLIENT_ADDRESS} trial.py",
        trialConcurrency=4,
    )

    def all_wait_for_death():
        trials = experiment.trials()
        assert "FAILED" not in [trial.status for trial in trials], trials
        return [len(trial.curve + trial.finals) for trial in trials] == [3, 3, 3, 4]

    wait_for(all_wait_for_death)
    before = experiment.trials()
    for ip in doomed:
        cluster.kill_worker(ip)
    try:
        wait_for(lambda: "waiting for a node" in log_of(before[0], "trial.stderr"))
    finally:
        cluster.add_workers(2)

    *retried, finished = experiment.wait()
    for trial, earlier, start in zip(retried, before, (3, 3, 0), strict=False):
        assert (trial.status, trial.id) == ("SUCCEEDED", earlier.id)
        assert [node in doomed for node in nodes_of(trial)] == [True, False]
        assert (
            log_of(trial)
            .splitlines()[-1]
            .endswith(f"{trial.parameters['style']} starts at {start}")
        )
        assert [int(score) for score in trial.curve] == [0, 1, 2, 3, 4]
        assert trial.finals == trial.curve[-1:]
        assert [score in earlier.curve for score in trial.curve] == [n < start for n in range(5)]
    assert (finished.status, finished.finals) == ("SUCCEEDED", before[3].finals)
    assert len(nodes_of(finished)) == 1


def test_a_trial_behind_a_cut_link_goes_on_elsewhere_and_a_queued_one_shows_as_waiting(
    cluster, laptop
):
    script = """
        import os, time, nni

        nni.report_intermediate_result(x := nni.get_next_parameter()["x"])
        while not os.path.exists("/tmp/go"):
            time.sleep(0.1)
        nni.report_final_result(x)
    """
    command = f"trialyard-exec --ray {CLIENT_ADDRESS} --cpus 2 trial.py"
    space = {"x": choice(1, 2, 3)}
    experiment = laptop.create(script, space, trialCommand=command, trialConcurrency=3)

    def states():
        return sorted((one.status, len(one.curve), one.message) for one in experiment.trials())

    queued = ("WAITING", 0, "Waiting for 2 CPUs and 0 GPUs on the Ray cluster.")
    wait_for(lambda: states() == [("RUNNING", 1, "")] * 2 + [queued])
    cut, other = cluster.workers
    [moved] = [one for one in experiment.trials() if nodes_of(one) == [cut.ip]]
    try:
        cut.plug(False)
        (other.disk / "tmp/go").touch()
        trials = experiment.wait()
    finally:
        (other.disk / "tmp/go").unlink()
        cluster.kill_worker(cut.ip)
        cluster.wait_until_deaths_are_known()
        cluster.add_workers(1)
    assert [(one.curve, one.finals) for one in trials] == [([x], [x]) for x in (1, 2, 3)]
    assert nodes_of(moved) == [cut.ip, other.ip]


def test_the_fashion_search_loses_nothing_with_a_worker_and_exports(cluster, head):
    space = {"features": choice(16), "lr": choice(0.01, 0.1), "epochs": choice(10)}
    settings = {"searchSpace": space, "searchSpaceFile": None, "assessor": None}
    try:
        outcome = search_through_a_death(cluster, head, ADDRESS, ["--gpus", 1], **settings)
    finally:
        cluster.wait_until_deaths_are_known()
        cluster.add_workers(2 - len(cluster.workers))
    assert [(trial.status, len(trial.curve)) for trial in outcome.trials] == [("SUCCEEDED", 10)] * 2
    assert outcome.faults == dict.fromkeys(outcome.faults, 0)
    assert outcome.resumed == 1
    assert outcome.exported_score == max(trial.final["default"] for trial in outcome.trials) > 0.8
    logs = "".join(map(log_of, outcome.trials))
    assert logs.count("train-images-idx3-ubyte.gz to node") == 2  # they cannot download


def tune_until_a_result(lab, *arguments):
    """Ctrl-C ends it, so that no test depends on a clock. Returns what it printed."""
    flags = ["--ray", CLIENT_ADDRESS, "--budget", "1h", "-o", "model"]
    process, said = lab.spawn("trialyard", "tune", *arguments, *flags), ""
    while " succeeded" not in said and (line := process.stdout.readline()):
        said += line
    assert " succeeded" in said, said + process.communicate()[1]
    [command] = psutil.Process(process.pid).children()
    command.send_signal(signal.SIGINT)
    said += "".join(process.communicate(timeout=240))
    assert "Wrote the model" in said, said
    return said


def test_sweep_and_optimize_run_their_trials_on_a_node(laptop):
    is_away = f"not os.path.exists({str(laptop.folder)!r})"
    script = f"""
        import argparse, os
        parser = argparse.ArgumentParser()
        parser.add_argument("--x", type=int, default=1)
        print("acc:", parser.parse_args().x + 10 * ({is_away}))
    """
    laptop.write("code/train.py", script)
    arguments = f"--maximize acc --ray {CLIENT_ADDRESS} -- python train.py --x choice(1,2,3)"
    laptop.run("trialyard", "sweep", *arguments.split(), cwd=laptop.folder / "code")
    script = f"""
        import os, numpy, trialyard
        print(sorted(trialyard.load_results().score))
        data = numpy.arange(4) * 2
        result = trialyard.optimize(
            lambda params: data[params["x"]] + 10 * ({is_away}),
            {{"x": [1, 2, 3]}}, maximize="acc", ray={CLIENT_ADDRESS!r},
        )
        print(sorted(result.trials.score))
    """
    said = laptop.run("python", laptop.write("code/search.py", script), cwd=laptop.folder / "code")
    lines = said.stdout.splitlines()
    assert (json.loads(lines[0]), json.loads(lines[-1])) == ([11, 12, 13], [12, 14, 16])


def test_tune_sends_its_table_and_gets_a_model_back(laptop):
    numbers = np.random.default_rng(0).normal(size=(300, 2)).round(3)
    laptop.write("t.csv", "a,b,sign\n" + "".join(f"{a},{b},{a > 0}\n" for a, b in numbers))
    said = tune_until_a_result(laptop, "t.csv", "--target", "sign", "--cpus", 2)
    assert re.search(r"\d   trial \d", said), said  # a family's model is a node's, not a quick fit
    config = yaml.safe_load((laptop.folder / "model/config.yml").read_text())
    assert config["trialCommand"].startswith(f"trialyard-exec --ray {CLIENT_ADDRESS} --cpus 2 -m")
    assert config["trialConcurrency"] == 2
    laptop.write("new.csv", "a,b\n2,0\n-2,0\n")
    rows = laptop.run("trialyard", "predict", "model", "new.csv").stdout.splitlines()
    assert [row.split(",")[0] for row in rows] == ["prediction", "True", "False"]


def test_tune_sends_images_and_pretrained_weights_and_gets_a_model_back(laptop):
    import timm
    from safetensors.torch import save_file

    # Random weights, where the hub's client keeps a download.
    network, commit = "test_resnet.r160_in1k", "0" * 40
    hub = laptop.write(f"hub/models--timm--{network}/refs/main", commit).parents[1]
    (snapshot := hub / "snapshots" / commit).mkdir(parents=True)
    save_file(timm.create_model(network).state_dict(), snapshot / "model.safetensors")
    laptop.env |= {"HF_HUB_CACHE": str(hub.parent), "HF_HUB_OFFLINE": "1"}
    laptop.env["TRIALYARD_DATA"] = str(laptop.folder / "cache")
    rng = np.random.default_rng(0)
    for name, level in (("dark", 0), ("light", 160)):
        (folder := laptop.folder / "photos" / name).mkdir(parents=True)
        for number in range(20):
            pixels = rng.integers(level, level + 90, (8, 8), np.uint8)
            Image.fromarray(pixels).save(folder / f"{number}.png")
    tune_until_a_result(laptop, "photos", "--pretrained", network, "--size", 32)
    manifest = json.loads((laptop.folder / "model/manifest.json").read_text())
    assert manifest["classes"] == ["dark", "light"]
    assert manifest["scores"]["test"]["accuracy"] == 1


def test_tune_sends_the_images_of_a_table_and_gets_their_mistakes_back(laptop):
    laptop.env["TRIALYARD_DATA"] = str(laptop.folder / "cache")
    saved(write_swatches(laptop.folder, 40), laptop.folder / "labels.csv")
    tune_until_a_result(laptop, "labels.csv", "--image", "path", "--target", "level")
    manifest = json.loads((laptop.folder / "model/manifest.json").read_text())
    assert manifest["scores"]["test"]["rmse"] < 30
    assert (laptop.folder / "model/report.html").read_text().count('alt="pictures/') == 7


def refusal(lab, *flags):
    lab.write("trial.py", "print('ran')")
    result = lab.run("trialyard-exec", *flags, "trial.py", check=False)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    [message] = result.stderr.splitlines()
    return message


def test_outside_an_experiment_it_runs_the_script_once(head):
    head.write(
        "show.py", "import os, sys; print(repr(os.environ['CUDA_VISIBLE_DEVICES'])); exit(7)"
    )
    result = head.run("trialyard-exec", "--ray", ADDRESS, "-m", "show", check=False)
    assert (result.returncode, result.stdout) == (7, "''\n")


def test_an_interrupt_reaches_the_trial_however_slow_the_command_is(head):
    slowness = """
        import signal, sys, time

        # For longer than a remote trial takes to start.
        if any(word.endswith("/trialyard-exec") for word in sys.orig_argv[:2]):
            install = signal.set_wakeup_fd
            signal.set_wakeup_fd = lambda descriptor: time.sleep(20) or install(descriptor)
    """
    script = """
        import time

        try:
            print("started", flush=True)
            while True:
                time.sleep(0.05)
        except KeyboardInterrupt:
            raise SystemExit(5)
    """
    head.env["PYTHONPATH"] = str(head.write("site/sitecustomize.py", slowness).parent)
    head.write("trial.py", script)
    with head.spawn("trialyard-exec", "--ray", ADDRESS, "trial.py") as process:
        assert process.stdout.readline() == "started\n"
        [command] = psutil.Process(process.pid).children()
        command.send_signal(signal.SIGINT)
        assert process.wait(60) == 5


def test_a_client_tries_again_when_its_process_on_the_head_dies_as_it_starts(laptop):
    """Ray's words depend on the moment of the death, which a test cannot choose."""
    unlucky = """
        import ray

        connect = ray.init
        failures = [
            "in Datapath\\nRuntimeError: Starting Ray client server failed.",
            "in start_specific_server\\npsutil.ZombieProcess: PID still exists",
        ]

        def init(*arguments, **options):
            if failures:
                raise ConnectionAbortedError(failures.pop())
            return connect(*arguments, **options)

        ray.init = init
    """
    laptop.env["PYTHONPATH"] = str(laptop.write("site/sitecustomize.py", unlucky).parent)
    laptop.write("trial.py", "print('ran')")
    assert laptop.run("trialyard-exec", "--ray", CLIENT_ADDRESS, "trial.py").stdout == "ran\n"


def test_a_need_that_no_node_meets_gets_one_message(head):
    message = refusal(head, "--ray", ADDRESS, "--gpus", 2)
    assert "needs 1 CPU and 2 GPUs" in message
    assert "they have 2 CPUs and 1 GPU" in message


def test_run_refuses_before_it_starts_a_search(head):
    result = head.run("trialyard", "run", head.config(), "--ray", ADDRESS, "--cpus", 3, check=False)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "needs 3 CPUs" in result.stderr
    assert not list(head.home.glob("nni-experiments/*/db"))


def test_an_address_that_cannot_work_gets_one_message(laptop):
    assert f"no Ray cluster answers at ray://{HEAD}:9" in refusal(laptop, f"--ray=ray://{HEAD}:9")
    assert f"use {CLIENT_ADDRESS}" in refusal(laptop, "--ray", ADDRESS)


@pytest.mark.parametrize("address", [ADDRESS, CLIENT_ADDRESS])
def test_a_missing_or_wrong_token_gets_one_message(head, address):
    head.token.write_text(os.urandom(32).hex())
    assert "refused this machine's token" in refusal(head, "--ray", address)
    head.token.unlink()
    assert "has no token" in refusal(head, "--ray", address)


@pytest.mark.parametrize("address", [ADDRESS, CLIENT_ADDRESS])
def test_another_version_of_ray_gets_one_message(head, address):
    head.write("site/sitecustomize.py", "import ray; ray.__version__ = '2.0.0'")
    head.env["PYTHONPATH"] = str(head.folder / "site")
    assert "and this machine Ray 2.0.0 on Python 3." in refusal(head, "--ray", address)


def test_another_version_of_trialyard_gets_one_message(head):
    head.write("site/trialyard-0.0.1.dist-info/METADATA", "Name: trialyard\nVersion: 0.0.1\n")
    head.env["PYTHONPATH"] = str(head.folder / "site")
    assert "and this machine 0.0.1; they must match" in refusal(head, "--ray", ADDRESS)


@pytest.mark.parametrize("loss", ["a cut link", "a dead head"])
def test_a_lost_cluster_ends_the_search_and_costs_no_trial(cluster, loss):
    """This comes last, since the cluster does not outlive its head."""
    script = """
        import os, time, nni

        nni.report_intermediate_result(x := nni.get_next_parameter()["x"])
        time.sleep(0 if os.path.exists("back") else 600)
        nni.report_final_result(x)
    """
    is_cut = loss == "a cut link"
    machine, address = (cluster.laptop, CLIENT_ADDRESS) if is_cut else (cluster.workers[0], ADDRESS)
    with contextlib.closing(machine.lab()) as lab:
        command = f"trialyard-exec --ray {address} trial.py"
        experiment = lab.create(script, {"x": choice(1, 2)}, trialCommand=command)
        wait_for(lambda: any(trial.curve for trial in experiment.trials()))
        machine.plug(False) if is_cut else cluster.head.kill()
        try:
            assert len(experiment.wait("ERROR")) == 1
        finally:
            machine.plug(True)
        assert f"lost the Ray cluster at {address}" in search_error(experiment.folder)
        if is_cut:
            experiment.stop()
            lab.write("back", "")
            experiment.resume()
            assert [trial.finals for trial in experiment.wait()] == [[1], [2]]
