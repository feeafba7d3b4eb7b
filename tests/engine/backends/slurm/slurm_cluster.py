"""A real Slurm with two nodes and stand-in GPUs, on a network with no way in or out.

Its daemons run on one machine and the users on another, the login node. They share the folders
below `disk`, and the login node's loopback is out of the jobs' reach.
"""

import os
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path

from tests.engine.backends.machines import PATH, Cluster, _enter, why_no_namespaces
from tests.harness import wait_for

_CONF = """
ClusterName=test
SlurmctldHost=localhost({ip})
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={state}/munge.socket
StateSaveLocation={state}/controller
SlurmctldPidFile={state}/controller.pid
SlurmctldLogFile={state}/controller.log
SlurmdSpoolDir={state}/%n
SlurmdPidFile={state}/%n.pid
SlurmdLogFile={state}/%n.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=2000
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=2
JobAcctGatherParams=OverMemoryKill
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
KillWait=5
NodeName=n1 NodeHostname=localhost NodeAddr={ip} Port=17001 CPUs=2 RealMemory=8000 Gres=gpu:2
NodeName=n2 NodeHostname=localhost NodeAddr={ip} Port=17002 CPUs=2 RealMemory=8000 Gres=gpu:2
PartitionName=main Nodes=n[1-2] Default=YES MaxTime=2:00:00
PartitionName=spare Nodes=n1 PreemptMode=CANCEL
PartitionName=urgent Nodes=n[1-2] PriorityTier=2 PreemptMode=OFF
"""
# A user's `sbatch` and its kin, which note each call.
_SPY = '#!/bin/sh\necho "$(date +%s.%N) {name} $*" >> "$HOME/calls"\nexec {program} "$@"\n'


def why_no_slurm():
    """None where this cluster can be made."""
    for tool in ("slurmctld", "slurmd", "sbatch", "munged"):
        if not shutil.which(tool, path=PATH):
            return f"{tool} is not installed"
    return why_no_namespaces() if os.geteuid() == 0 else "slurmd needs root"


class SlurmCluster(Cluster):
    def __init__(self):
        super().__init__()
        self.disk = Path(tempfile.mkdtemp(prefix="slurm-", dir="/var/tmp"))  # /tmp is not shared
        self.disk.chmod(0o755)  # as munged demands
        self.daemons = []

    def start(self):
        self.nodes, self.login = self._boot(has_data=True), self._boot(has_data=True)
        self.conf = self.disk / "slurm.conf"
        self.conf.write_text(_CONF.format(ip=self.nodes.ip, state=self.disk))
        for number in range(4):
            os.mknod(self.disk / f"gpu{number}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
        gpus = (
            f"NodeName=n{n + 1} Name=gpu File={self.disk}/gpu[{2 * n}-{2 * n + 1}]" for n in (0, 1)
        )
        (self.disk / "gres.conf").write_text("\n".join(gpus) + "\n")
        (self.disk / "spies").mkdir()
        for name in ("sbatch", "squeue", "scancel", "scontrol", "sacct"):
            spy = self.disk / "spies" / name
            spy.write_text(_SPY.format(name=name, program=shutil.which(name, path=PATH)))
            spy.chmod(0o755)

        subprocess.run(["mungekey", "-c", "-k", self.disk / "munge.key"], env={"PATH": PATH})
        files = (
            f"--{kind}-file={self.disk}/munge.{kind}" for kind in ("key", "pid", "seed", "log")
        )
        self._start_daemon("munged", "-F", f"--socket={self.disk}/munge.socket", *files)
        wait_for((self.disk / "munge.socket").exists)
        self._start_daemon("slurmctld", "-D")
        for node in ("n1", "n2"):
            self._start_daemon("slurmd", "-D", "-N", node)
        wait_for(lambda: self.ask("sinfo", "-h", "-p", "main", "-o", "%D %t") == ["2 idle"])

    def lab(self):
        """A user on the login node, whose home is on the shared disk."""
        lab = self.login.lab(self.disk)
        lab.env |= {"SLURM_CONF": str(self.conf), "PATH": f"{self.disk}/spies:{os.defpath}"}
        return lab

    def ask(self, *command):
        """Run one of Slurm's commands as an administrator, and return its lines."""
        inside = [*_enter(self.login.init.pid, "--net"), *map(str, command)]
        environment = {"PATH": PATH, "SLURM_CONF": str(self.conf)}
        done = subprocess.run(
            inside, env=environment, cwd=self.disk, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    def jobs(self):
        """The state of each job that has not ended, by its id."""
        return dict(line.split() for line in self.ask("squeue", "-h", "-o", "%i %T"))

    def _start_daemon(self, *command):
        inside = [*_enter(self.nodes.init.pid, "--net", "--mount", "--pid"), "unshare", "--uts"]
        named = ["sh", "-c", 'hostname localhost && exec "$@"', "sh", *command]
        with (self.disk / "daemons.log").open("a") as log:
            environment = {"PATH": PATH, "SLURM_CONF": str(self.conf)}
            daemon = subprocess.Popen([*inside, *named], env=environment, stdout=log, stderr=log)
        self.daemons.append(daemon)

    def close(self):
        super().close()
        for daemon in self.daemons:
            daemon.wait()
        shutil.rmtree(self.disk, ignore_errors=True)
