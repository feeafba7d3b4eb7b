"""Trials on a Ray cluster.

proxy (one per trial) -> relay (one per experiment) -> mailbox (on the head) <- node (a Ray task)

Nodes cannot dial the manager's machine, so they leave their requests in the mailbox.
"""
