"""Starts trials warm: a server imports a script's libraries once, and forks each trial.

`client` asks for a trial through `protocol`. `server` loads what `imports` has found in the
script, and `forks` supervises and runs each trial.

The server also runs in a user's own Python, from 3.9 up, which has nothing of ours installed. Its
four modules therefore import only each other, by relative names, and the standard library.
"""
