"""Runs trials on a Ray cluster.

    manager or proxy -> relay (one per experiment) -> mailbox (on the head) <- node (a Ray task)

Nodes cannot connect to the manager's machine, so they leave their requests in the mailbox.
"""
