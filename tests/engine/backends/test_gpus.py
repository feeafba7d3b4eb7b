"""Trials get the GPUs that they asked for, among those allowed. Only `gpu` tests need real ones."""

import json

import pytest

import nvidia
from harness import ROOT, choice, wait_for
from trialyard.core import gpus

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
    second = nvidia.nvmlDeviceGetUUID(1)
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
