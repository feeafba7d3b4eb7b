"""Runs everything that uses a GPU, and times CUDA graphs and bf16. It downloads nothing.

    python -m benchmarks.gpu_check [STEP ...] [--device cuda]

It needs trialyard with pytest and Optuna in this Python's environment, and Fashion-MNIST in the
cache or from Debian. Each step prints its verdict and time, and a failure does not end the check.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import time

from benchmarks.common import print_table, temporary_lab
from tests.harness import ROOT
from trialyard.core.files import STDERR, TRIALS

FASHION = ("--dataset", "fashion-mnist")
# script: flags, and the validation accuracy that it must pass. Chance is 0.1.
RECIPES = {
    "trials/fashion.py": (("--lr", 0.03, "--momentum", 0.9, "--epochs", 1), 0.8),
    "trials/mnist_cnn.py": (FASHION, 0.75),
    "trials/small_cnn.py": ((*FASHION, "--epochs", 1), 0.78),
    "trials/networks.py": (("--epochs", 1, "--precision", "bf16"), 0.78),
    "trials/se_resnext.py": (
        (*FASHION, "--size", 64, "--batch-size", 128, "--max-steps", 150, "--log-every", 0),
        0.3,
    ),
}
EVALUATORS = {
    "evaluators/classification.py": (("--epochs", 1), 0.75),
    "evaluators/functional.py": (("--epochs", 1), 0.75),
}
# network, options, image side, batch size
NETWORKS = [
    ("mlp", {"features": 128}, 28, 64),
    ("mlp", {"features": 1024}, 28, 64),
    ("mlp", {"features": 4096}, 28, 1024),
    ("cnn", {}, 28, 256),
    ("small_cnn", {}, 32, 64),
    ("residual_convnet", {"width": 32}, 28, 128),
    ("residual_convnet", {"width": 160}, 28, 128),
    ("residual_convnet", {"width": 160, "side": 128}, 128, 128),
    ("se_resnext50", {}, 224, 8),
    ("se_resnext50", {}, 224, 64),
]
SWEPT_SCRIPT = """
    import os, sys, torch

    device, rate = sys.argv[1], float(sys.argv[2])
    weight = torch.zeros(1, device=device, requires_grad=True)
    for step in range(20):
        weight.grad = None
        (loss := (weight - 1).square().sum()).backward()
        weight.data -= rate * weight.grad
    print("given", os.environ.get("CUDA_VISIBLE_DEVICES"), "on", weight.device, file=sys.stderr)
    print(f"loss={loss.item()}")
"""


def expect(condition, problem):
    if not condition:
        raise AssertionError(problem)


def machine(options):
    """The versions, and the cards as torch and as NVML see them."""
    script = """
import torch
from trialyard.core.gpus import visible_gpus
from trialyard.training.device import describe_device, has_native_bf16, pick_device
device = pick_device(DEVICE)
print("torch", torch.__version__, describe_device(device, ""), "bf16:", has_native_bf16(device))
print("NVML:", visible_gpus())
assert device.type == "cpu" or len(visible_gpus()) == torch.cuda.device_count()
"""
    with temporary_lab() as lab:
        print(lab.run("python", "-c", script.replace("DEVICE", repr(options.device))).stdout)


def tests(options):
    """The tests that are marked `gpu`."""
    paths = [path for path in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text()]
    flags = ["-q", "-m", "gpu", "--fail-on-skip", "--tb=short", "-W", "ignore"]
    command = [sys.executable, "-m", "pytest", *flags, "-p", "no:cacheprovider", *paths]
    expect(not subprocess.run(command, cwd=ROOT, timeout=200).returncode, "a test failed")


def run_scripts(scripts, device):
    """All at once, since most of their time goes to imports."""
    with temporary_lab() as lab:
        lab.env["OMP_NUM_THREADS"] = "1"
        running = {
            script: lab.spawn("python", ROOT / script, *flags, "--device", device)
            for script, (flags, _) in scripts.items()
        }
        failed = []
        for script, process in running.items():
            out, err = process.communicate(timeout=150)
            score = not process.returncode and json.loads(out.splitlines()[-1])["default"]
            where = next((line for line in err.splitlines() if line.startswith("training")), "")
            print(f"{script}: {score}; {where}")
            if not (score and score > scripts[script][1] and f" on {device}" in where):
                failed.append(script)
                print(err[-1500:])
        expect(not failed, f"failed: {', '.join(failed)}")


def recipes(options):
    """Each script in trials/."""
    run_scripts(RECIPES, options.device)


def evaluators(options):
    """The Lightning and functional evaluators."""
    run_scripts(EVALUATORS, options.device)


def sweep(options):
    """A sweep with four jobs, whose trials must start warm and each get a card."""
    with temporary_lab() as lab:
        lab.write("train.py", SWEPT_SCRIPT)
        flags = ["--trials", 12, "--jobs", 4, "--minimize", "loss"]
        command = ["python", "train.py", options.device, "uniform(0.01,0.1)"]
        done = lab.run("trialyard", "sweep", *flags, "--", *command, timeout=120)
        print(done.stdout[-600:], done.stderr[-600:])
        logs = [path.read_text() for path in lab.home.glob(f"*/[!_]*/{TRIALS}/*/{STDERR}")]
        print(*sorted(set(logs)), sep="")
        expect(sum(f"on {options.device}" in log for log in logs) == 12, "a trial failed")
        expect(all(log.startswith("given") for log in logs), "a trial says more than its device")
        has_cards = not any("given None" in log for log in logs)
        expect(has_cards or options.device == "cpu", "a trial was given no card")


def tune(options):
    """`tune` on images, and its model's accuracy when it predicts on the CPU."""
    import numpy as np

    import trialyard
    from trialyard.data import load

    with temporary_lab() as lab:
        flags = ["--budget", options.budget, "--device", options.device, "-o", "model"]
        print(lab.run("trialyard", "tune", "fashion-mnist", *flags, timeout=200).stdout)
        model, data = trialyard.load_model(lab.folder / "model"), load("fashion-mnist")
        predicted = model.predict(data.test.inputs[:1000].numpy())
    accuracy = np.mean(predicted == np.array(data.classes)[data.test.targets[:1000].numpy()])
    precision = model.manifest["settings"]["precision"]
    print(f"It trained in {precision}, and gets {accuracy} of 1,000 test images right on the CPU.")
    expect(accuracy > 0.85, "the model is poor")


def time_steps(network, build_options, side, batch_size, device, precision, graphs):
    """The milliseconds of a step in `fit`, the last training loss, and the run."""
    import torch

    from trialyard.data import load
    from trialyard.models import build
    from trialyard.training import Settings
    from trialyard.training.run import Run

    data, steps = load("fashion-mnist", size=side), 8 if side > 100 else 50
    train, validation = (
        dataclasses.replace(split, inputs=split.inputs[:count], targets=split.targets[:count])
        for split, count in ((data.train, batch_size * steps), (data.validation, 2))
    )
    data = dataclasses.replace(data, train=train, validation=validation)
    torch.manual_seed(0)
    model = build(network, in_shape=data.shape, outputs=10, **build_options)
    options = {"batch_size": batch_size, "device": device, "precision": precision}
    os.environ["TRIALYARD_CUDA_GRAPHS"] = str(int(graphs))
    try:
        run, times = Run(model, data, Settings(lr=0.01, momentum=0.9, **options)), []
        for _ in range(3):  # the first builds the kernels; each ends by reading its loss
            started = time.perf_counter()
            loss = run.run_epoch([])["train_loss"]
            times.append(time.perf_counter() - started)
    finally:
        del os.environ["TRIALYARD_CUDA_GRAPHS"]
    return 1000 * min(times) / steps, loss, run


def speed(options):
    """A step of each shipped network: eager and as a CUDA graph, in fp32 and in bf16."""
    from trialyard.training.device import choose_precision
    from trialyard.training.steps import GraphStepper, can_replay

    rows, wrong = [], []
    for network, build_options, side, batch_size in NETWORKS[: options.networks]:
        name = " ".join(map(str, [network, *build_options.values()]))
        row = {"Network, side, batch": f"{name}, {side}, {batch_size}"}
        for precision in ("fp32", "bf16"):
            case = network, build_options, side, batch_size, options.device, precision
            eager, loss, run = time_steps(*case, graphs=False)
            row[f"{precision}, ms (loss)"] = f"{eager:.2f} ({loss:.3f})"
            row[f"{precision} graph"] = ""
            if options.device != "cpu" and can_replay(run.model):
                replayed, same_loss, run = time_steps(*case, graphs=True)
                if isinstance(run.stepper, GraphStepper):
                    row[f"{precision} graph"] = f"{replayed:.2f} ({same_loss:.3f})"
                    if not abs(same_loss - loss) < 0.03:
                        wrong.append(f"{name} in {precision}")
        batch, _ = next(run.train.batches(batch_size))
        rows.append(row | {"auto": choose_precision("auto", run.model, batch, classifies=True)})
        print(*rows[-1].values(), sep=" | ")
    print_table(rows)
    expect(not wrong, f"a graph's loss differs from the eager steps': {', '.join(wrong)}")


def search(options):
    """The Fashion search beside Optuna on the tutorial's loop, each with two jobs on the device."""
    from benchmarks import time_to_accuracy as race

    os.environ["TUTORIAL_DEVICE"] = options.device
    names = ("trialyard", "Optuna, tutorial")
    found = {name: race.run_search(name, "fashion", 0, options.limit) for name in names}
    print_table(
        [
            race.row(name, [{"limit": options.limit, "results": results}], race.TARGETS["fashion"])
            | {"Finished": len(results), "Best": max((x for _, x in results), default=None)}
            for name, results in found.items()
        ]
    )
    expect(found["trialyard"], "no trial finished")


STEPS = {
    step.__name__: step
    for step in (machine, tests, recipes, evaluators, sweep, tune, search, speed)
}


def run_step(name, options):
    """In a process of its own, so that no CUDA context or error reaches the next step."""
    print(f"\n== {name}: {STEPS[name].__doc__}")
    started = time.monotonic()
    flags = [f"--{key}={value}" for key, value in vars(options).items() if key != "steps"]
    command = [sys.executable, "-u", "-m", __spec__.name, name, *flags]
    code = subprocess.run(command, cwd=ROOT, env=os.environ | {"GPU_CHECK_STEP": "1"}).returncode
    verdict = {"Step": name, "Verdict": "FAILED" if code else "passed"}
    verdict["Seconds"] = round(time.monotonic() - started)
    print(f"== {name} {verdict['Verdict']} in {verdict['Seconds']} s")
    return verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("steps", nargs="*", metavar="STEP", help=", ".join(STEPS))
    parser.add_argument("--device", default="cuda", help="cpu tries the check itself")
    parser.add_argument("--budget", default="60s", help="of tune")
    parser.add_argument("--limit", type=int, default=60, help="seconds for each Fashion search")
    parser.add_argument("--networks", type=int, default=len(NETWORKS), help="how many to time")
    options = parser.parse_args()
    if unknown := set(options.steps) - set(STEPS):
        parser.error(f"unknown step {unknown.pop()!r}; use one of {', '.join(STEPS)}")
    if os.environ.pop("GPU_CHECK_STEP", None):
        return STEPS[options.steps[0]](options)
    sys.stdout.reconfigure(line_buffering=True)
    verdicts = [run_step(name, options) for name in options.steps or STEPS]
    print_table(verdicts)
    sys.exit(any(one["Verdict"] == "FAILED" for one in verdicts))


if __name__ == "__main__":
    main()
