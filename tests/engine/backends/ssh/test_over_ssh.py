"""Searches with `platform: remote`, against real sshds."""

import contextlib
import json

import psutil
import pytest

from tests.engine.backends.ssh.hosts import SILENCE, Network, ask, listening, new_key, why_no_hosts
from tests.harness import choice, free_port, wait_for
from trialyard.results.records import search_error

pytestmark = pytest.mark.slow

# Leaves a child, counts its runs in its own folder, and waits until its machine's home has `go`.
WAITER = """
    import os, pathlib, subprocess, time, nni

    x = nni.get_next_parameter()["x"]
    subprocess.Popen(["sleep", "600"])
    with pathlib.Path(os.environ["NNI_OUTPUT_DIR"], "runs").open("a") as runs:
        print(os.environ["HOST"], file=runs)
    print("running on", os.environ["HOST"], flush=True)
    while not (pathlib.Path.home() / "go").exists():
        time.sleep(0.05)
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    nni.report_final_result({"default": x, "host": os.environ["HOST"], "gpus": gpus})
"""


@pytest.fixture
def network():
    if reason := why_no_hosts():
        pytest.skip(f"no machine with an sshd can be made: {reason}")
    with contextlib.closing(Network()) as network:
        yield network


@pytest.fixture
def lab(network):
    with contextlib.closing(network.laptop.lab()) as lab:
        lab.write("home/.ssh/config", SILENCE)
        yield lab


def create(lab, machines, script=WAITER, values=(1,), **settings):
    service = {"platform": "remote", "machineList": machines}
    settings = {"trialCommand": "python trial.py", "trialConcurrency": len(values), **settings}
    return lab.create(script, {"x": choice(*values)}, trainingService=service, **settings)


def hosts_of(trial):
    """Where it has run, by the log that comes back while it runs."""
    log = trial.folder / "trial.stdout"
    return [line.split()[-1] for line in log.read_text().splitlines()] if log.exists() else []


def running(experiment, runs):
    wait_for(lambda: sum(len(hosts_of(trial)) for trial in experiment.trials()) >= runs)
    return experiment.trials()


def manager_log(experiment):
    return (experiment.folder / "log/nnimanager.log").read_text()


def test_a_search_on_two_machines_is_private_and_brings_its_files_back(network, lab):
    first, second = network.add_host("MaxSessions 2"), network.add_host()
    script = """
        import importlib.util, os, pathlib, subprocess, sys, time, nni

        assert not importlib.util.find_spec("trialyard")
        x, output = nni.get_next_parameter()["x"], pathlib.Path(os.environ["NNI_OUTPUT_DIR"])
        (output / "deep").mkdir()
        (output / "deep/weights é").write_bytes(bytes([x]) * 100_000)
        (output / "draft").write_text(os.environ["NNI_TRIAL_COMMAND_CHANNEL"])
        subprocess.run("./tool.sh", check=True)
        nni.report_intermediate_result(x)
        while not (pathlib.Path.home() / "go").exists():
            time.sleep(0.05)
        (output / "draft").unlink()
        if x == 4:
            sys.exit("no such luck")
        nni.report_final_result(x)
    """
    lab.write("tool.sh", "#!/bin/sh\necho running on $HOST\n").chmod(0o755)
    for name in (".env", "ignored/data", "kept/data"):
        lab.write(name, "content")
    lab.write(".nniignore", "ignored/\nhome/\n")
    (lab.folder / "outside").symlink_to("/etc/hostname")
    passphrase = "a passphrase of mine"
    machines = [first.entry(lab.folder / "deploy", sshPassphrase=passphrase), second.entry()]
    experiment = create(lab, machines, script, (1, 2, 3, 4), logLevel="debug")

    trials = running(experiment, 4)
    assert sorted(hosts_of(trial)[0] for trial in trials) == [first.ip] * 2 + [second.ip] * 2
    channel, profile = ask(experiment, f"trial-file/{trials[0].id}/draft", "experiment")
    assert {address for address, _ in listening(network.laptop)} == {"127.0.0.1"}
    for host in (first, second):
        tunnels = [one for one in listening(host) if one != (host.ip, "22")]
        assert {address for address, _ in tunnels} <= {"127.0.0.1", "[::1]"}
        assert len({port for _, port in tunnels}) == 1
        assert channel.rpartition("/")[2] not in " ".join(host.commands())
        top = host.home / "nni-experiments" / experiment.id
        [code] = top.glob("environments/*/code-*")
        assert {one.stat().st_mode & 0o777 for one in (top, code)} == {0o700}
        sent = {str(one.relative_to(code)) for one in code.rglob("*") if one.is_file()}
        assert sent == {"trial.py", "tool.sh", "kept/data", ".nniignore"}
        assert f"{host.ip} {host.host_key}" in (lab.home / ".ssh/known_hosts").read_text()
        (host.home / "go").touch()

    *good, bad = sorted(experiment.wait(), key=lambda trial: trial.parameters["x"])
    assert [(one.status, one.curve, one.final) for one in good] == [
        ("SUCCEEDED", [x], x) for x in (1, 2, 3)
    ]
    assert (bad.status, bad.message) == ("FAILED", "Exit code 1.\nno such luck")
    for trial in good:
        assert (trial.folder / "deep/weights é").read_bytes() == bytes([trial.final]) * 100_000
    assert not list(experiment.folder.rglob("draft"))
    assert not list(first.home.glob("nni-experiments/*/environments/*/trials/*"))
    assert good[-1].id in lab.run("trialyard", "results", experiment.id).stdout

    experiment.stop()
    wait_for(lambda: not first.visitors() and not second.visitors())
    logs = "".join(one.read_text() for one in (experiment.folder / "log").glob("*.log"))
    assert json.loads(profile)["params"]["trainingService"]["machineList"][0]["host"] == first.ip
    for secret in (passphrase, second.password):
        assert secret not in profile + logs + experiment.output
    assert "exposed" not in experiment.output

    first.kill()
    second.kill()
    experiment.port = free_port()
    lab.run("nnictl", "view", experiment.id, "--port", experiment.port)
    assert ask(experiment, f"trial-file/{bad.id}/stderr") == ["no such luck\n"]
    assert "Cannot use" not in manager_log(experiment)


def test_a_lost_machines_trial_is_retried_and_the_machine_is_dialled_again(network, lab):
    first, second = network.add_host(), network.add_host()
    experiment = create(lab, [first.entry(), second.entry()], values=(1, 2))
    moved, stayed = sorted(running(experiment, 2), key=hosts_of)

    first.plug(False)
    running(experiment, 3)
    assert hosts_of(moved) == [first.ip, second.ip]
    wait_for(lambda: not first.visitors())
    first.plug(True)
    wait_for(lambda: manager_log(experiment).count(f"{first.ip} is ready") == 2)

    second.kill()
    running(experiment, 5)
    (first.home / "go").touch()
    trials = experiment.wait()
    assert [(one.status, one.final["host"]) for one in trials] == [("SUCCEEDED", first.ip)] * 2
    assert hosts_of(moved) == [first.ip, second.ip, first.ip]
    assert hosts_of(stayed) == [second.ip, first.ip]
    messages = [message for [message] in experiment.query("select message from TrialJobEvent")]
    assert f"Attempt 1 was lost (lost {first.ip}). It runs again." in messages


def test_no_process_outlives_a_stop_or_a_kill_and_a_resume_finds_its_files(network, lab):
    first, second = network.add_host(), network.add_host()
    experiment = create(lab, [first.entry(), second.entry()])
    [trial] = running(experiment, 1)
    assert "sleep 600" in first.visitors()
    experiment.stop()
    wait_for(lambda: not first.visitors())
    assert "KeyboardInterrupt" in (trial.folder / "trial.stderr").read_text()

    first.kill()
    experiment.resume()
    running(experiment, 2)
    [manager] = lab.processes("-m trialyard.engine ")
    manager.kill()
    wait_for(lambda: not second.visitors())

    (second.home / "go").touch()
    experiment.resume()
    assert [one.status for one in experiment.wait()] == ["SUCCEEDED"]
    assert (trial.folder / "runs").read_text().split() == [first.ip, second.ip, second.ip]


def test_a_search_with_no_machine_left_says_so_and_keeps_its_trial(network, lab):
    host = network.add_host()
    experiment = create(lab, [host.entry()])
    running(experiment, 1)
    host.kill()
    assert [one.status for one in experiment.wait("ERROR")] == ["WAITING"]
    error = search_error(experiment.folder)
    assert error.startswith(f"No machine has answered for 24 s.\nCannot use {host.ip}: ")
    assert f"trialyard resume {experiment.id}" in error


def test_each_machine_that_cannot_be_used_gets_one_clear_line(network, lab):
    host, changed = network.add_host(), network.add_host()
    closed = network.add_host("AllowTcpForwarding no")
    known = lab.write("home/.ssh/known_hosts", f"{changed.ip} {new_key(lab.home / 'old').strip()}")
    new_key(stranger := lab.home / "stranger")
    locked = host.entry(lab.home / "locked", sshPassphrase="right")
    cases = [
        (host.entry(password="wrong"), "it refuses the user visitor with the password"),
        (host.entry(user="nobody"), "it refuses the user nobody with the password"),
        (
            locked | {"sshKeyFile": str(stranger)},
            f"refuses the user visitor with the key {stranger}",
        ),
        (locked | {"sshPassphrase": "wrong"}, f"cannot read the key {lab.home}/locked"),
        (host.entry(port=23), "cannot connect: Connection refused"),
        (host.entry(host="no such host"), "cannot connect: there is no such host"),
        (host.entry(pythonPath="/nowhere"), "it has no Python 3.8 or later with nni"),
        (changed.entry(), f"its host key is not the one in {known}"),
        (closed.entry(), "its sshd refuses the forwarding of a port"),
    ]
    experiment = create(lab, [host.entry(), *(entry for entry, _ in cases)])
    experiment.wait("ERROR")
    lines = search_error(experiment.folder).splitlines()
    for line, (entry, cause) in zip(lines, cases, strict=True):
        assert line.startswith(f"Cannot use {entry['host']}")
        assert cause in line
    assert changed.host_key not in known.read_text()
    assert f"{host.ip} {host.host_key}" in known.read_text().splitlines(keepends=True)
    assert "Traceback" not in manager_log(experiment)
    wait_for(lambda: not host.visitors())


def test_trials_get_the_gpus_that_each_machine_allows(network, lab):
    first, second = network.add_host(cards=["card"] * 3), network.add_host(cards=["card"])
    for host, busy in ((first, 1), (second, 0)):
        (host.disk / f"driver/active-{busy}").touch()
    machines = [
        first.entry(gpuIndices=[1, 2]),
        second.entry(useActiveGpu=True, maxTrialNumberPerGpu=2),
    ]
    experiment = create(lab, machines, values=(1, 2, 3, 4), trialGpuNumber=1)
    running(experiment, 3)
    wait_for(lambda: any("Waiting for a free GPU" in one.message for one in experiment.trials()))
    (first.home / "go").touch()
    running(experiment, 4)
    (second.home / "go").touch()
    given = sorted((one.final["host"], one.final["gpus"]) for one in experiment.wait())
    assert given == [(first.ip, "2")] * 2 + [(second.ip, "0")] * 2


def test_a_signal_reaches_the_whole_trial_and_even_a_frozen_one_dies_with_its_keeper(network, lab):
    host = network.add_host()
    script = """
        import asyncio, json, pathlib, signal, sys
        from trialyard.engine.backends.base import Launch
        from trialyard.engine.backends.ssh import SshBackend

        async def main():
            config = {"trainingService": json.loads(sys.argv[1]), "trialConcurrency": 1}
            backend = SshBackend(config, pathlib.Path("home/experiment").absolute())
            await backend.open(1)
            run = await backend.start(Launch("trial", 0, "secret", None))
            ended = asyncio.create_task(run.wait())
            while order := (await asyncio.to_thread(sys.stdin.readline)).strip():
                run.send_signal(signal.Signals[order])
            print((await ended).cause)

        asyncio.run(main())
    """
    service = {"machineList": [host.entry(port=22)], "trialCodeDirectory": str(lab.folder)}
    service["trialCommand"] = "sleep 601 | sleep 602"
    driver = lab.spawn("python", lab.write("drive.py", script), json.dumps(service), stdin=-1)

    def processes(ending):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                is_there = process.environ().get("HOST") and process.environ()["HOME"]
                if is_there == str(host.home) and " ".join(process.cmdline()).endswith(ending):
                    found.append(process)
        return found

    wait_for(lambda: {"sleep 601", "sleep 602"} <= set(host.visitors()))
    group = processes(("sleep 601", "sleep 602"))
    assert len(group) == 3  # with their shell
    for order, state in (("SIGSTOP", "stopped"), ("SIGCONT", "sleeping"), ("SIGSTOP", "stopped")):
        print(order, file=driver.stdin, flush=True)
        wait_for(lambda state=state: {one.status() for one in group} == {state})
    [keeper] = processes("trialyard-keeper")
    keeper.kill()
    wait_for(lambda: not host.visitors())
    assert driver.communicate(timeout=120)[0] == f"lost {host.ip}\n"
