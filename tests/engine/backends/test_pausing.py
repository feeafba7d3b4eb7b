"""A local trial is frozen only where that is safe, and always runs its `finally`."""

import asyncio
import json
import logging
import signal
from http import HTTPStatus
from types import SimpleNamespace

import psutil
import pytest

from harness import BIN, wait_for
from trialyard.engine.backends import pausing
from trialyard.engine.backends.base import Launch, Reporter
from trialyard.engine.backends.gpus import GpuScheduler
from trialyard.engine.backends.local import LocalBackend
from trialyard.engine.backends.servers import Servers
from trialyard.engine.manager.channel import Channel

SCRIPT = """
import os, socket, subprocess, time, nni

child = subprocess.Popen(["sleep", "600"])
{extra}
try:
    nni.report_intermediate_result({{"default": 1, "child": child.pid}})
    time.sleep(600)
finally:
    open("finally", "w")
"""


def play(lab, act, extra="", launcher="trialyard-exec", jobs=1):
    """Start a trial, await `act` at its first report, stop it, and return how it ended."""
    lab.write("trial.py", SCRIPT.format(extra=extra))
    service = {"trialCommand": f"{BIN / launcher} trial.py", "trialCodeDirectory": str(lab.folder)}
    config, folder = {"trainingService": service, "trialConcurrency": jobs}, lab.home / "search"

    async def main():
        reports = asyncio.Queue()

        async def answer(_, command):
            if command and command["type"] == "metric":
                reports.put_nowait(command)
            return HTTPStatus.OK, ""

        await (channel := Channel(answer)).open()
        backend = LocalBackend(config, folder, Servers(config, folder, lab.env))
        await backend.open(channel.port)
        run = await backend.start(Launch("only", 0, channel.admit("only"), None))
        ended = asyncio.ensure_future(run.wait())
        report = await asyncio.wait_for(reports.get(), 120)
        child = json.loads(json.loads(report["metric"])["value"])["child"]
        try:
            await act(backend, run, Reporter(report["pid"]), [report["pid"], child])
        finally:
            await run.stop(ended)
            await backend.close()
        return await ended

    return asyncio.run(main())


def are_frozen(pids):
    return [psutil.Process(pid).status() == psutil.STATUS_STOPPED for pid in pids]


@pytest.mark.parametrize("launcher", ["python", "trialyard-exec", "trialyard-exec $UNSET"])
def test_a_run_is_paused_resumed_and_stopped_with_its_finally(lab, launcher):
    async def act(_, run, reporter, pids):
        for is_paused in (True, False, True):
            assert run.pause(reporter) if is_paused else run.resume()
            await asyncio.to_thread(wait_for, lambda p=is_paused: are_frozen(pids) == [p, p])
            with open(f"/proc/{pids[0]}/oom_score_adj") as score:
                assert (score.read() == "1000\n") == is_paused

    assert play(lab, act, launcher=launcher).code == -signal.SIGINT
    assert (lab.folder / "finally").exists()


@pytest.mark.parametrize(
    ("extra", "why"),
    [
        ('subprocess.Popen(["sleep", "600"], start_new_session=True)', "groups of their own"),
        ('server = socket.create_server(("127.0.0.1", 0))', "uses the network"),
        ('time.sleep(0.05); open("best.pt", "w").close()', "might overwrite"),
    ],
)
def test_a_run_that_a_pause_could_harm_goes_on(lab, caplog, extra, why):
    async def act(_, run, reporter, pids):
        assert not run.pause(reporter)
        assert are_frozen(pids) == [False, False]

    with caplog.at_level(logging.INFO, "NNIManager"):
        play(lab, act, extra)
    assert why in caplog.text


def test_no_process_is_frozen_on_a_reports_word_alone(lab):
    async def act(_, run, reporter, pids):
        stranger = lab.spawn("python", "-c", "import time; time.sleep(600)", start_new_session=True)
        assert not any(run.pause(Reporter(pid)) for pid in (stranger.pid, None, "1", 2**22 + 1))
        assert are_frozen([stranger.pid, *pids]) == [False] * 3

    play(lab, act)


def test_a_pause_needs_memory_for_the_next_trials_and_gives_way_when_it_runs_short(
    lab, monkeypatch
):
    megabyte, free = 1 << 20, {}
    monkeypatch.setattr(pausing, "memory", lambda: (free["now"] * megabyte, 4000 * megabyte))

    async def act(backend, run, reporter, _):
        free["now"] = 1100  # a tenth of all, and two trials of twice this size, are more
        assert not run.pause(reporter)
        free["now"] = 2000
        assert run.pause(reporter)
        assert not backend.is_short_of_memory()
        free["now"] = 550
        assert backend.is_short_of_memory()

    play(lab, act, "weights = b'x' * (200 << 20)", jobs=2)


@pytest.mark.parametrize(
    ("group", "files"),
    [
        ("0::/a/b", {"a/memory.max": 900, "a/memory.current": 500, "a/b/memory.max": "max"}),
        (
            "4:memory:/a",
            {"memory/a/memory.limit_in_bytes": 900, "memory/a/memory.usage_in_bytes": 500},
        ),
    ],
)
def test_free_memory_is_that_within_a_cgroups_limit(lab, group, files):
    lab.write("proc/self/cgroup", group)
    statistics = "active_file 7\ninactive_file 100\ntotal_inactive_file 100"
    for name, text in (
        files | {"a/memory.stat": statistics, "memory/a/memory.stat": statistics}
    ).items():
        lab.write(f"sys/fs/cgroup/{name}", str(text))
    assert pausing.memory(lab.folder) == (500, 900)


@pytest.mark.parametrize(
    ("arguments", "command", "expected"),
    [
        ({"maximize": "val_acc"}, "python runtime/train.py --seconds 3", False),
        ({"minimize": ["loss", "rmse", "errors"]}, "python train.py", False),
        ({"minimize": "train_seconds"}, "python train.py", True),
        ({"maximize": "acc", "require": ["latency_ms <= 5"]}, "python train.py", True),
        ({"maximize": "acc"}, "python train.py --trainer.max_time 00:01:00:00", True),
    ],
)
def test_a_search_that_reads_the_clock_pauses_nothing(arguments, command, expected):
    tuner = {"className": "trialyard.search.Tuner", "classArgs": arguments}
    config = {"tuner": tuner, "trainingService": {"trialCommand": command}}
    assert pausing.reads_the_clock(config) is expected


@pytest.mark.parametrize(
    ("free", "mode", "expected"), [(50, 0, True), (49, 0, False), (90, 3, False)]
)
def test_a_trial_is_paused_only_on_a_card_that_is_shared_and_half_empty(
    monkeypatch, free, mode, expected
):
    from trialyard.core import gpus

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, function in {
        "nvmlInit": tuple,
        "nvmlShutdown": tuple,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": int,
        "nvmlDeviceGetUUID": "GPU-{}".format,
        "nvmlDeviceGetName": str,
        "nvmlDeviceGetMigMode": lambda _: (0, 0),
        "nvmlDeviceGetComputeMode": lambda _: mode,
        "nvmlDeviceGetMemoryInfo": lambda index: SimpleNamespace(free=free * index, total=100),
    }.items():
        monkeypatch.setattr(gpus.pynvml, name, function)
    assert (gpus.have_room(["1"]), gpus.have_room(None)) == (expected, False)


def test_a_paused_trial_lends_its_gpu_and_gets_it_back_in_turn():
    async def main():
        async def look():
            return {"0": bool(given)}

        given = []
        scheduler = GpuScheduler({"trialGpuNumber": 1}, look)
        given.append(await scheduler.take("first"))
        assert await scheduler.take("second") is None
        scheduler.pause("first")
        assert await scheduler.take("second") == given[0]
        assert not scheduler.resume("first")
        scheduler.release("second")
        assert await scheduler.take("third") is None
        assert scheduler.resume("first")

    asyncio.run(main())
