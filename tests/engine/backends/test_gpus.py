"""Trials get the GPUs that they asked for, among those allowed. Only `gpu` tests need real ones."""

import asyncio
import json
import re

import hypothesis
import pytest
from hypothesis import strategies as st

import nvidia
from harness import ROOT, choice, wait_for
from trialyard.core import gpus
from trialyard.core.files import STDERR
from trialyard.engine.backends.gpus import GpuScheduler
from trialyard.results.experiment import open_experiment

# Takes its GPUs as a real program would, and keeps them until the test lets it go.
HOLDER = """
    import os, pathlib, time, nni

    x = nni.get_next_parameter()["x"]
    given = {name: os.environ.get(f"CUDA_{name}") for name in ("VISIBLE_DEVICES", "DEVICE_ORDER")}
    for number in given["VISIBLE_DEVICES"].split(","):
        pathlib.Path(f"driver/active-{number}").touch()
    nni.report_intermediate_result({"default": 0, **given})
    while not os.path.exists(f"end-{x}"):
        time.sleep(0.05)
    nni.report_final_result(0)
"""


def local(**options):
    return {"platform": "local", **options}


def given(experiment, count):
    """Wait until `count` trials have started, and return the GPUs of all that have."""
    wait_for(lambda: sum(bool(trial.curve) for trial in experiment.trials()) >= count)
    seen = [trial.curve[0] for trial in experiment.trials() if trial.curve]
    assert {one["DEVICE_ORDER"] for one in seen} == {"PCI_BUS_ID"}
    return [one["VISIBLE_DEVICES"] for one in seen]


def wait_for_looks(driver, count):
    """Until the scheduler has looked at a GPU so many more times."""
    before = len((driver / "looks").read_text().split())
    wait_for(lambda: len((driver / "looks").read_text().split()) >= before + count)


def test_trials_share_pairs_of_the_visible_gpus_and_wait_for_other_programs(lab):
    driver = nvidia.install(lab, *["card"] * 4)
    lab.env["CUDA_VISIBLE_DEVICES"] = "2,3"
    (driver / "active-3").touch()
    service = local(useActiveGpu=False, maxTrialNumberPerGpu=2)
    settings = {"trialGpuNumber": 2, "trialConcurrency": 3, "trainingService": service}
    experiment = lab.create(HOLDER, {"x": choice(1, 2, 3)}, maxTrialNumber=3, **settings)

    wait_for(lambda: (driver / "looks").exists() and experiment.trials())
    starts = (driver / "starts").read_text()
    wait_for_looks(driver, 4)
    assert {trial.status for trial in experiment.trials()} == {"WAITING"}
    assert (driver / "starts").read_text() == starts  # waiting starts no process

    (driver / "active-3").unlink()
    given(experiment, 2)
    wait_for_looks(driver, 4)
    assert given(experiment, 2) == ["2,3", "2,3"]
    lab.write("end-1", "")
    assert given(experiment, 3) == ["2,3"] * 3  # the second trial is not another program

    experiment.manager.kill()
    wait_for(lambda: not lab.processes())


def test_trials_take_turns_on_the_listed_gpus_and_prefer_an_idle_one(lab):
    driver = nvidia.install(lab, *["card"] * 4)
    (driver / "active-1").touch()
    service = local(useActiveGpu=True, gpuIndices="1,3")
    settings = {"trialGpuNumber": 1, "trialConcurrency": 3, "trainingService": service}
    experiment = lab.create(HOLDER, {"x": choice(1, 2, 3)}, maxTrialNumber=3, **settings)
    assert given(experiment, 2) == ["3", "1"]
    lab.write("end-2", "")
    assert given(experiment, 3) == ["3", "1", "1"]

    experiment.stop()
    lab.env["CUDA_VISIBLE_DEVICES"] = "0"  # none is left, so to wait would be for ever
    experiment.resume()
    wait_for(lambda: experiment.status() == "ERROR")
    assert "leave 0 of this machine's GPUs" in experiment.get("check-status")["errors"][0]


def test_gpu_indices_hold_without_a_trial_gpu_number(lab):
    nvidia.install(lab, *["card"] * 4)
    assert given(lab.create(HOLDER, trainingService=local(gpuIndices=[0, 2])), 1) == ["0,2"]


def test_cuda_visible_devices_is_read_as_cuda_reads_it(lab):
    nvidia.install(lab, "slow", "slow", "fast")
    second = nvidia.nvmlDeviceGetUUID(1, lab.env)
    cases = [
        ("PCI_BUS_ID", "2, 0", ["2", "0"]),
        ("PCI_BUS_ID", "", []),
        ("PCI_BUS_ID", "-1", []),
        ("PCI_BUS_ID", "NoDevFiles", []),
        ("PCI_BUS_ID", "1,-1,2", ["1"]),
        ("PCI_BUS_ID", "1,7,2", ["1"]),
        ("PCI_BUS_ID", "1,1", []),
        ("PCI_BUS_ID", second, [second]),
        ("PCI_BUS_ID", "GPU-10,GPU-ff,GPU-20", [second]),
        ("PCI_BUS_ID", "GPU-", []),
        ("PCI_BUS_ID", "MIG-a,MIG-b", ["MIG-a", "MIG-b"]),
        ("FASTEST_FIRST", "0,1", ["2", "0"]),
    ]
    script = """
import json, os, sys
from trialyard.core.gpus import visible_gpus

for order, visible, _ in json.loads(sys.argv[1]):
    os.environ.update(CUDA_DEVICE_ORDER=order, CUDA_VISIBLE_DEVICES=visible)
    print(json.dumps([gpu.selector for gpu in visible_gpus()]))
"""
    lines = lab.run("python", "-c", script, json.dumps(cases)).stdout.splitlines()
    assert list(map(json.loads, lines)) == [expected for *_, expected in cases]


def test_check_counts_the_gpus_that_the_scheduler_would_use(lab):
    nvidia.install(lab, *["card"] * 4)
    lab.env["CUDA_VISIBLE_DEVICES"] = "2,3"
    service = local(useActiveGpu=True, gpuIndices=[1, 2], maxTrialNumberPerGpu=0)
    config = lab.config(HOLDER, trialGpuNumber=2, trainingService=service)
    output = lab.run("trialyard", "check", config, check=False)
    said = " ".join((output.stdout + output.stderr).split())
    assert output.returncode == 2
    assert "has 1 NVIDIA GPU within CUDA_VISIBLE_DEVICES='2,3' and gpuIndices" in said
    assert "maxTrialNumberPerGpu: must be at least 1" in said


def spread(lab, jobs, first=0, **settings):
    """A search as `trialyard run` starts one with several jobs and no `--gpus`."""
    space = {"x": choice(*range(first, first + jobs))}
    settings = {"trainingService": local(maxTrialNumberPerGpu=jobs), **settings}
    return lab.create(HOLDER, space, trialConcurrency=jobs, maxTrialNumber=jobs, **settings)


def test_more_jobs_than_gpus_share_them_evenly(lab):
    nvidia.install(lab, *["card"] * 4)
    lab.env["CUDA_VISIBLE_DEVICES"] = "1,3"
    assert sorted(given(spread(lab, 5), 5)) == ["1", "1", "1", "3", "3"]


def test_two_searches_take_different_cards_while_there_are_any(lab):
    nvidia.install(lab, *["card"] * 3)
    assert sorted(given(spread(lab, 2), 2)) == ["0", "1"]
    assert given(spread(lab, 2), 2) == ["2", "2"]
    assert len(set(given(spread(lab, 2), 2))) == 2  # its trials may need no GPU, so it never waits


def test_a_search_that_asks_for_gpus_waits_for_another_to_end(lab):
    driver = nvidia.install(lab, "card")
    settings = {"trialGpuNumber": 1, "trainingService": local(useActiveGpu=True)}
    first = spread(lab, 1, **settings)
    assert given(first, 1) == ["0"]
    second = spread(lab, 1, first=1, **settings)
    wait_for(second.trials)
    wait_for_looks(driver, 2)
    assert [trial.status for trial in second.trials()] == ["WAITING"]
    lab.write("end-0", "")
    assert given(second, 1) == ["0"]
    assert first.status() == "DONE"


SEEN = "import os, sys\nprint('seen=', os.environ.get('CUDA_VISIBLE_DEVICES'), file=sys.stderr)\n"


def seen_by_trials(lab, *command):
    """What each trial of the only search had in CUDA_VISIBLE_DEVICES, and the search's service."""
    lab.run(*command)
    [folder] = (path.parent.parent for path in lab.home.glob("*/[!_]*/db/nni.sqlite"))
    experiment = open_experiment(folder)
    logs = ((trial.folder / STDERR).read_text() for trial in experiment.trials)
    seen = sorted(re.search("seen= (.*)", log)[1] for log in logs)
    return seen, experiment.config["trainingService"]


@pytest.mark.parametrize(
    ("flags", "expected", "per_gpu"),
    [
        (["--jobs", 1], ["None", "None"], 1),
        (["--jobs", 2], ["1", "3"], 2),
        (["--jobs", 2, "--gpus", 2], ["1,3", "1,3"], 1),
        (["--jobs", 2, "--gpus", 0.3], ["1", "3"], 3),
        (["--jobs", 2, "--gpus", 0], ["", ""], 1),
    ],
)
def test_a_sweep_gives_its_trials_gpus(lab, flags, expected, per_gpu):
    nvidia.install(lab, *["card"] * 4)
    lab.env |= {} if "None" in expected else {"CUDA_VISIBLE_DEVICES": "1,3"}
    lab.write("train.py", f"{SEEN}print('loss=1')")
    command = "--minimize", "loss", "--trials", 2, "--", "python", "train.py", "uniform(0,1)"
    seen, service = seen_by_trials(lab, "trialyard", "sweep", *flags, *command)
    assert (seen, service["maxTrialNumberPerGpu"]) == (expected, per_gpu)


@pytest.mark.parametrize(("flags", "expected"), [([], ["0", "1"]), (["--gpus", 2], ["0,1"] * 2)])
def test_run_gives_its_trials_gpus(lab, flags, expected):
    nvidia.install(lab, "card", "card")
    script = f"{SEEN}import nni\nnni.report_final_result(nni.get_next_parameter()['x'])"
    config = lab.config(script, {"x": choice(1, 2)}, trialConcurrency=2)
    assert seen_by_trials(lab, "trialyard", "run", config, *flags)[0] == expected


def test_optimize_goes_on_with_other_gpus(lab):
    nvidia.install(lab, "card", "card")
    script = """
        import os, sys, trialyard

        def objective(params):
            print("seen=", os.environ.get("CUDA_VISIBLE_DEVICES"), file=sys.stderr)
            return params["x"]

        for options in ({"trials": 1, "gpus": 2}, {"trials": 3, "jobs": 2}):
            trialyard.optimize(objective, {"x": "uniform(0,1)"}, minimize="x", name="a", **options)
    """
    assert seen_by_trials(lab, "python", lab.write("search.py", script))[0] == ["0", "0,1", "1"]


def test_a_reused_worker_keeps_its_card(lab):
    nvidia.install(lab, "card", "card")
    script = """
        import os, sys, time, trialyard

        def objective(params):
            print(f"seen= {os.getpid()} {os.environ['CUDA_VISIBLE_DEVICES']}", file=sys.stderr)
            time.sleep(-time.time() % 0.2)  # so that both workers are often idle at once
            return params["x"]

        options = {"trials": 16, "jobs": 2, "reuse_workers": True}
        trialyard.optimize(objective, {"x": "uniform(0,1)"}, minimize="x", **options)
    """
    pairs = set(seen_by_trials(lab, "python", lab.write("search.py", script))[0])
    assert len({pair.split()[0] for pair in pairs}) == len(pairs) < 16


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sweep --gpus 3 --minimize loss -- python trial.py int(1,2)", "has 2 NVIDIA GPUs"),
        ("run config.yml --gpus 3", "--gpus is 3, but this machine has 2 NVIDIA GPUs"),
        ("tune digits --gpus 3 -o model", "has 2 NVIDIA GPUs"),
        ("tune diabetes --gpus 1 -o model", "--gpus is for images"),
        ("run config.yml --gpus 1.5", "must be a whole number or a share of one"),
        ("run config.yml --gpus nan", "must be a whole number or a share of one"),
    ],
)
def test_gpus_that_cannot_be_had_are_refused_before_anything_starts(lab, command, message):
    nvidia.install(lab, "card", "card")
    lab.config()
    done = lab.run("trialyard", *command.split(), check=False)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert not [*lab.home.glob("*/*/db"), *lab.folder.glob("model")]


# A card has 10 units of memory, and a trial needs x of them. The first runs wait for each other.
GREEDY = """
    import os, pathlib, time, nni

    x = nni.get_next_parameter()["x"]
    (own := pathlib.Path(f"uses-{x}")).touch()
    with open("runs", "a") as runs:
        print(x, file=runs)
    while len(pathlib.Path("runs").read_text().split()) < 3:
        time.sleep(0.05)
    try:
        if x > 5:
            used = sum(int(path.name[5:]) for path in pathlib.Path().glob("uses-*"))
            if used > 10:
                raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        while x < 5 and not os.path.exists("end"):
            time.sleep(0.05)
    finally:
        own.unlink()
    nni.report_final_result(x)
"""


def test_a_trial_that_runs_out_of_memory_beside_others_is_retried_alone(lab):
    driver = nvidia.install(lab, "card")
    lab.env["TRIALYARD_RETRIES"] = "0"  # which are for runs that were lost
    settings = {"trialConcurrency": 3, "trainingService": local(maxTrialNumberPerGpu=3)}
    experiment = lab.create(GREEDY, {"x": choice(4, 8, 11)}, maxTrialNumber=3, **settings)
    alone = "select count(*) from TrialJobEvent where message like '%runs again alone%'"
    wait_for(lambda: experiment.query(alone) == [(2,)])
    wait_for_looks(driver, 4)
    assert len((lab.folder / "runs").read_text().split()) == 3
    lab.write("end", "")
    small, large, too_large = experiment.wait()
    assert (small.final, large.final, too_large.status) == (4, 8, "FAILED")
    assert "CUDA out of memory" in too_large.message
    assert sorted((lab.folder / "runs").read_text().split()) == ["11", "11", "4", "8", "8"]


def scheduler(cards, **settings):
    async def look():
        return dict.fromkeys(map(str, range(cards)), False)

    return GpuScheduler(settings, look)


def take(scheduler, trial):
    variables = asyncio.run(scheduler.take(trial))
    return variables and variables["CUDA_VISIBLE_DEVICES"]


def test_paused_trials_must_leave_the_card_of_one_that_runs_alone():
    pool = scheduler(1, trialGpuNumber=1)
    assert take(pool, "paused") == "0"
    pool.pause("paused")
    assert take(pool, "large") == "0"
    assert pool.lacked_room("large", "CUDA error: out of memory")
    assert not pool.lacked_room("large", "ZeroDivisionError")
    pool.release("large")
    pool.run_alone("large")
    assert (take(pool, "large"), take(pool, "new")) == (None, None)
    assert pool.is_blocked_by_paused()
    pool.release("paused")
    assert (take(pool, "new"), take(pool, "large")) == (None, "0")
    assert not pool.lacked_room("large", "CUDA error: out of memory")


@hypothesis.given(
    cards=st.integers(2, 4),
    count=st.sampled_from([None, 1, 2]),
    events=st.lists(st.tuples(st.sampled_from(["take", "alone", "end"]), st.sampled_from("abcde"))),
)
def test_no_order_of_events_crowds_a_lone_trial_or_strands_a_waiting_one(cards, count, events):
    pool = scheduler(cards, trialGpuNumber=count, maxTrialNumberPerGpu=2)
    running, alone, waiting = {}, set(), set()

    def start(trial):
        if given := take(pool, trial):
            running[trial] = set(given.split(","))
            assert len(running[trial]) == (count or 1)
        (waiting.discard if given else waiting.add)(trial)

    for event, trial in events:
        if event == "end":
            pool.release(trial)
            running.pop(trial, None)
            alone, waiting = alone - {trial}, waiting - {trial}
        elif trial not in running:
            if event == "alone":
                pool.run_alone(trial)
                alone.add(trial)
            start(trial)
        for card in map(str, range(cards)):
            on_it = {trial for trial, held in running.items() if card in held}
            assert len(on_it) <= (1 if on_it & alone else 2 if count else 5)
    while waiting:
        for trial in running:
            pool.release(trial)
        running.clear()
        for trial in sorted(waiting):
            start(trial)
        assert running


@pytest.mark.parametrize(
    ("cards", "visible", "expected"),
    [
        (["forbidden", "card", "card"], None, [1, 2]),
        (["forbidden", "card", "card"], "1", [2]),  # CUDA counts only those that it may open
        (["sliced", "card"], None, ["MIG-0-0", "MIG-0-2", 1]),
        (["sliced", "sliced"], "1", ["MIG-1-0", "MIG-1-2"]),
        (["sliced", "sliced"], "MIG-1-2", ["MIG-1-2"]),
    ],
)
def test_forbidden_cards_are_left_out_and_mig_slices_count_singly(lab, cards, visible, expected):
    nvidia.install(lab, *cards)
    lab.env |= {"CUDA_VISIBLE_DEVICES": visible} if visible else {}
    script = "from trialyard.core.gpus import Monitor; print(*Monitor(None).activity())"
    found = lab.run("python", "-c", script).stdout.split()
    assert found == [nvidia.nvmlDeviceGetUUID(one, lab.env) for one in expected]


@pytest.mark.gpu
def test_nvml_cuda_and_torch_agree_on_the_real_gpus(monkeypatch):
    import torch

    count = torch.cuda.device_count()
    uuids = [f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in range(count)]
    assert len(gpus.visible_gpus()) == count
    assert set(uuids) <= set(gpus._cuda_order())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", uuids[0][:12])
    [gpu] = gpus.visible_gpus()
    assert gpu.selector == uuids[0]
    torch.ones(1, device="cuda")
    with gpus._nvml():
        assert gpus._is_active(gpu)


@pytest.mark.gpu
@pytest.mark.parametrize("named_by", ["number", "uuid"])
def test_trials_train_on_the_real_gpu_that_they_were_given(lab, named_by):
    import torch

    uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    first = lab.env.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    lab.env["CUDA_VISIBLE_DEVICES"] = uuid if named_by == "uuid" else first
    ending = "print(next(model.parameters()).device, torch.cuda.get_device_properties(0).uuid)"
    experiment = lab.create(
        (ROOT / "trials/fashion.py").read_text() + ending,
        {"lr": choice(0.05, 0.1)},
        trialCommand="trialyard-exec trial.py --dataset digits --momentum 0.9",
        trialGpuNumber=1,
        trialConcurrency=2,
        maxTrialNumber=2,
        trainingService=local(useActiveGpu=True, maxTrialNumberPerGpu=2),  # pytest is active on it
    )
    trials = experiment.wait()
    assert [trial.status for trial in trials] == ["SUCCEEDED"] * 2, trials
    for trial in trials:
        assert trial.final["default"] > 0.8
        assert f"cuda:0 {uuid.removeprefix('GPU-')}" in (trial.folder / "trial.stdout").read_text()
        assert (trial.folder / "trial.stderr").read_text().count("training on cuda:0 (") == 1
