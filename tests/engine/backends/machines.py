"""A real Ray cluster on one computer, with a token, and with no way in or out.

Each machine has its own network, processes, home and /tmp, and sees no file of another's. They
share only the installed software. All of them end when the process that made them does.
"""

import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.harness import BIN, ROOT, Experiment, Lab, wait_for

PATH = f"{os.defpath}:/usr/sbin:/sbin"
AS_ROOT = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
HEAD = "10.77.0.1"
ADDRESS, CLIENT_ADDRESS = f"{HEAD}:6379", f"ray://{HEAD}:10001"
PACKAGED_DATA = "/usr/share/datasets"

_SWITCH = "ip link add lan type bridge && ip link set lan up && echo up && cat; :"
# Its arguments are the machine's disk, then the folders under /tmp that must stay in sight.
_BOOT = f"""set -e
for kept in "$@"; do mkdir -p "$1/tmp/${{kept#/tmp/}}"; mount --bind "$kept" "$1/tmp/${{kept#/tmp/}}"; done
mount --rbind "$1/tmp" /tmp
mount -t tmpfs none /dev/shm
if [ -z "$HAS_DATA" ] && [ -d {PACKAGED_DATA} ]; then mount -t tmpfs none {PACKAGED_DATA}; fi
ip link set lo up
echo up
cat; :"""  # noqa: E501


def why_no_namespaces():
    """None where these machines can be made."""
    for tool in ("unshare", "nsenter", "ip", "mount"):
        if not shutil.which(tool, path=PATH):
            return f"{tool} is not installed"
    kinds = ["--net", "--mount", "--pid", "--fork", "--mount-proc"]
    devices = "ip link add lan type bridge && ip link add v1 type veth peer name v2"
    command = ["unshare", *AS_ROOT, *kinds, "sh", "-c", devices]
    tried = subprocess.run(command, env={"PATH": PATH}, capture_output=True, text=True)
    return (tried.stderr.strip() or "unshare failed") if tried.returncode else None


def log_of(trial, name="trial.log"):
    path = trial.folder / name
    return path.read_text() if path.exists() else ""


def nodes_of(trial):
    """The address of each node that ran it, in order."""
    return re.findall(r"running on node (\S+)", log_of(trial))


def _enter(pid, *kinds):
    user = ["--user", "--preserve-credentials"] if AS_ROOT else []
    return [shutil.which("nsenter", path=PATH), f"--target={pid}", *user, *kinds]


def _hold(command, **variables):
    """Start a command that keeps namespaces open until its input closes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    holder = subprocess.Popen(command, env={"PATH": PATH, **variables}, cwd="/", **pipes)
    said = holder.stdout.readline()
    assert said == b"up\n", said
    return holder


class Machine:
    def __init__(self, cluster, number, has_data):
        """Only a machine that `has_data` sees the data cache and Debian's data sets."""
        self.cluster, self.ip, self.cable = cluster, f"10.77.0.{number}", f"v{number}"
        self.disk = cluster.folder / str(number)
        self.disk.mkdir()
        self.data = Path(os.environ["TRIALYARD_DATA"]) if has_data else self.disk / "cache"
        self.data.mkdir(parents=True, exist_ok=True)
        software = {ROOT, Path(sys.prefix), Path(sys.base_prefix), self.data}
        kept = sorted(one for one in software if one.is_relative_to("/tmp"))
        kept = [one for one in kept if not one.is_relative_to(self.disk)]
        switch = _enter(cluster.switch.pid, "--net")
        kinds = ["--net", "--mount", "--pid", "--kill-child", "--mount-proc"]
        boot = ["unshare", *kinds, "bash", "-c", _BOOT, "boot", self.disk, *kept]
        self.holder = _hold([*switch, *boot], HAS_DATA="1" * has_data)
        [self.init] = psutil.Process(self.holder.pid).children()

        cable = f"ip link add v{number} type veth peer name eth0 netns {self.init.pid}"
        plug = f"{cable} && ip link set v{number} master lan up"
        address = f"ip address add {self.ip}/24 dev eth0 && ip link set eth0 up"
        for place, script in ((switch, plug), (_enter(self.init.pid, "--net"), address)):
            subprocess.run([*place, "sh", "-c", script], env={"PATH": PATH}, check=True)

    def lab(self, disk=None):
        """Its folder is on the machine's own disk, unless another is given."""
        return MachineLab(self, disk or self.disk)

    def start_ray(self, *flags, **variables):
        self.ray = self.lab()
        self.ray.env |= variables | {"RAY_worker_niceness": "0"}  # or other tests starve them
        memory = ["--object-store-memory", 200 << 20]
        with (self.disk / "ray.log").open("w") as log:
            command = ["start", "--node-ip-address", self.ip, *memory, *flags]
            self.starting = self.ray.spawn("ray", *command, stdout=log, stderr=log)

    def wait_for_ray(self):
        assert self.starting.wait(180) == 0, (self.disk / "ray.log").read_text()

    def commands(self):
        """The command line of each of its live processes."""
        found = []
        inside = os.readlink(f"/proc/{self.init.pid}/ns/pid")
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if os.readlink(f"/proc/{process.pid}/ns/pid") == inside:
                    found.append(" ".join(process.cmdline()))
        return found

    def plug(self, is_in):
        """Pull its cable, so that nothing tells either end, or put it back."""
        change = ["ip", "link", "set", self.cable, "up" if is_in else "down"]
        switch = _enter(self.cluster.switch.pid, "--net")
        subprocess.run([*switch, *change], env={"PATH": PATH}, check=True)

    def kill(self):
        """As a power cut: the kernel kills all of a namespace's processes with its first."""
        with contextlib.suppress(psutil.Error):
            self.init.kill()
        self.holder.communicate()


class MachineLab(Lab):
    """A lab whose programs run on a machine. Its ports cannot be reached from outside."""

    def __init__(self, machine, disk):
        super().__init__(tempfile.mkdtemp(dir=disk))
        self.machine = machine
        for name in list(self.env):
            if name.startswith(("RAY_", "XDG_", "TMPDIR", "OMP_")) or name.lower().endswith(
                "proxy"
            ):
                del self.env[name]
        self.env |= {
            "TRIALYARD_DATA": str(machine.data),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "ORT_DISABLE_TELEMETRY": "1",
        }
        self.token = self.write("home/.ray/auth_token", machine.cluster.token)
        self.token.parent.chmod(0o700)
        self.token.chmod(0o600)

    def spawn(self, program, *args, **options):
        enter = _enter(self.machine.init.pid, "--net", "--mount", "--pid")
        folder = options.pop("cwd", self.folder)
        command = [*enter, "env", f"--chdir={folder}", BIN / program, *args]
        return super().spawn(*command, **options)

    def start(self, config):
        started = super().start(config)
        return MachineExperiment(self, started.port, started.output)


class MachineExperiment(Experiment):
    def status(self):
        return self.lab.listed()[self.id]["status"]

    def wait(self, status="DONE", timeout=240):
        wait_for(lambda: self.status() in ("DONE", "ERROR"), timeout)
        assert self.status() == status, self.trials()
        return self.trials()


class Cluster:
    """A head that runs no trial, its workers, and a laptop that is no node."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="cluster-", dir="/tmp"))
        self.token = secrets.token_hex(32)
        self.switch = _hold(["unshare", *AS_ROOT, "--net", "bash", "-c", _SWITCH])
        self.machines, self.workers = [], []

    def start(self, *worker_flags, workers=2):
        self.head, self.laptop = self._boot(has_data=True), self._boot(has_data=True)
        # A dead node is noticed in about 10 s, not a minute.
        health = {"health_check_period_ms": 1000, "health_check_initial_delay_ms": 0}
        health |= {"health_check_timeout_ms": 2000, "health_check_failure_threshold": 4}
        self.head.start_ray(
            *("--head", "--num-cpus=0", "--num-gpus=0", "--include-dashboard=false"),
            *("--disable-usage-stats", "--ray-client-server-port=10001"),
            f"--system-config={json.dumps(health)}",
            GRPC_ENABLE_FORK_SUPPORT="0",  # as docs/guides/clusters.md advises
        )
        self.head.wait_for_ray()
        self.worker_flags = worker_flags
        self.add_workers(workers)

    def add_workers(self, count):
        new = [self._boot(has_data=False) for _ in range(count)]
        for worker in new:
            worker.start_ray("--address", ADDRESS, *self.worker_flags, WORKER=worker.ip)
        for worker in new:
            worker.wait_for_ray()
        self.workers += new

    def kill_worker(self, ip):
        [worker] = [one for one in self.workers if one.ip == ip]
        self.workers.remove(worker)
        worker.kill()

    def wait_until_deaths_are_known(self):
        """Ray counts a dead node's CPUs until its health checks have failed."""
        script = f"""
            import ray
            from tests.harness import wait_for

            ray.init({ADDRESS!r})
            wait_for(lambda: sum(node["Alive"] for node in ray.nodes()) == {len(self.workers) + 1})
        """
        with contextlib.closing(self.head.lab()) as lab:
            lab.env["PYTHONPATH"] = str(ROOT)
            lab.run("python", lab.write("nodes.py", script))

    def _boot(self, has_data):
        self.machines.append(Machine(self, len(self.machines) + 1, has_data))
        return self.machines[-1]

    def close(self):
        for machine in self.machines:
            if machine.holder.returncode is None:
                machine.kill()
        self.switch.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)
