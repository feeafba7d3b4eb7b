"""Trials on other machines, over SSH: NNI's `remote` platform."""

from trialyard.engine.backends.ssh.backend import SshBackend

__all__ = ["SshBackend"]
