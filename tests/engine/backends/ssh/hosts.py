"""Machines with a real sshd each, on a network with no way in or out.

Each has its own account, keys and sshd config, and a Python that has NNI but not trialyard.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import asyncssh

from tests import nvidia
from tests.engine.backends.machines import PATH, Cluster, Machine, _enter, why_no_namespaces
from tests.harness import wait_for

USER = "visitor"
SILENCE = "ServerAliveInterval 1\nServerAliveCountMax 6\n"  # a cut link is noticed in 7 s
_SSHD = """set -e
mount --bind passwd /etc/passwd
mount -t tmpfs none /run
mkdir /run/sshd
exec "$0" -D -e -f "$PWD/sshd_config" 2>>sshd.log"""


def why_no_hosts():
    """None where these machines can be made."""
    for tool in ("sshd", "openssl"):
        if not shutil.which(tool, path=PATH):
            return f"{tool} is not installed"
    return why_no_namespaces() if os.geteuid() == 0 else "sshd needs root"


def new_key(path, *format_and_passphrase):
    """Write a private key, and return the line of its public half."""
    key = asyncssh.generate_private_key("ssh-ed25519")
    key.write_private_key(path, *format_and_passphrase)
    path.chmod(0o600)
    return key.export_public_key().decode()


class Network(Cluster):
    """A laptop, on which the manager runs, and the hosts that are added."""

    def __init__(self):
        super().__init__()
        self.laptop = self._boot(has_data=False)

    def add_host(self, *settings, cards=()):
        self.machines.append(host := Host(self, len(self.machines) + 1, settings, cards))
        return host

    def close(self):
        super().close()
        for host in self.machines[1:]:
            host.sshd.wait()


class Host(Machine):
    def __init__(self, network, number, settings, cards):
        """`settings` are lines for its sshd's config, and `cards` the names of its GPUs."""
        super().__init__(network, number, has_data=False)
        self.password = secrets.token_hex(8)
        self.home, self.programs, driver = (self.disk / one for one in ("home", "bin", "driver"))
        for folder in (self.home, self.programs, driver):
            folder.mkdir()
        shutil.copy(nvidia.__file__, driver / "pynvml.py")
        (driver / "cards").write_text("\n".join(cards))
        libraries = f"{driver}:{Path(find_spec('nni').origin).parents[1]}"
        python = self.programs / "python"  # -S leaves out the files that bring trialyard in
        python.write_text(f'#!/bin/sh\nPYTHONPATH={libraries} exec {sys.executable} -S "$@"\n')
        python.chmod(0o755)

        hashing = ["openssl", "passwd", "-6", "-stdin"]
        hashed = subprocess.check_output(hashing, input=self.password, text=True).strip()
        accounts = f"{USER}:{hashed}:0:0::{self.home}:/bin/bash\nsshd:x:101:65534::/:/bin/false\n"
        (self.disk / "passwd").write_text(accounts)
        (self.home / ".bashrc").write_text(f"export HOST={self.ip}\nprintf 'Welcome'\n")
        self.host_key = new_key(self.disk / "host_key")
        self.authorized = self.disk / "authorized_keys"
        self.authorized.touch()
        lines = [*settings, f"HostKey {self.disk}/host_key", f"ListenAddress {self.ip}"]
        lines += [f"AuthorizedKeysFile {self.authorized}", "StrictModes no", "PermitRootLogin yes"]
        lines += ["PidFile none", "PrintLastLog no", "Subsystem sftp internal-sftp"]
        (self.disk / "sshd_config").write_text("\n".join(lines) + "\n")
        inside = [*_enter(self.init.pid, "--net", "--mount", "--pid"), "env", "-C", self.disk]
        sshd = shutil.which("sshd", path=PATH)
        self.sshd = subprocess.Popen([*inside, "sh", "-c", _SSHD, sshd], env={"PATH": PATH})
        log = self.disk / "sshd.log"
        wait_for(lambda: self.sshd.poll() or (log.exists() and "listening" in log.read_text()))
        assert self.sshd.poll() is None, log.read_text()

    def entry(self, key=None, **more):
        """Return its part of `machineList`, with a key that it accepts or else its password."""
        login = {"password": self.password}
        if key:
            with self.authorized.open("a") as authorized:
                passphrase = more.get("sshPassphrase")
                format_ = ("openssh", passphrase) if passphrase else ()
                authorized.write(new_key(key, *format_))
            login = {"sshKeyFile": str(key)}
        return {"host": self.ip, "user": USER, "pythonPath": str(self.programs), **login, **more}

    def visitors(self):
        """The command lines of all that has been started through its sshd."""
        return [one for one in self.commands() if one and "sshd" not in one and not _is_own(one)]


def _is_own(command):
    return command == "cat" or command.startswith("bash -c set -e")


def listening(machine):
    """Each address and port on which something on the machine listens."""
    command = [*_enter(machine.init.pid, "--net"), "ss", "-Hltn"]
    lines = subprocess.check_output(command, env={"PATH": PATH}, text=True).splitlines()
    return [tuple(line.split()[3].rsplit(":", 1)) for line in lines]


def ask(experiment, *routes):
    """Return the manager's answer to each of these GETs, as text."""
    script = (
        "import json, sys, urllib.request as web;"
        "print(json.dumps([web.urlopen(url).read().decode() for url in sys.argv[1:]]))"
    )
    urls = (f"{experiment.url}/api/v1/nni/{route}" for route in routes)
    return json.loads(experiment.lab.run("python", "-c", script, *urls).stdout)
