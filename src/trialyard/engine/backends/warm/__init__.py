"""Starts trials warm: a server imports a script's libraries once, and forks each trial.

`client` asks for a trial through `protocol`. `server` loads what `imports` has found in the
script, and `forks` supervises and runs each trial.
"""
