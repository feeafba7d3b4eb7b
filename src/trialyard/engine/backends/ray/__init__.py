"""Runs trials on a Ray cluster.

    manager or proxy -> relay (one per experiment) -> agent (one per node) -> warm server -> trial

The relay reserves a slot for each trial. Nodes cannot connect to the manager's machine, so it also
fetches their requests from their agents.
"""
