"""Runs trials on other machines over SSH, which is NNI's `remote` platform."""

from trialyard.engine.backends.ssh.backend import SshBackend

__all__ = ["SshBackend"]
