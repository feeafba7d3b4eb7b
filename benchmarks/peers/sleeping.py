"""The trial of the cluster benchmark."""

import os
import time


def sleep(number, gate, concurrency, seconds):
    """The first trials wait for each other, so that every tool starts all its workers."""
    open(os.path.join(gate, str(number)), "w").close()
    started = time.time()
    while len(os.listdir(gate)) < int(concurrency):
        time.sleep(0.5)
    time.sleep(float(seconds))
    return {"default": number, "started": started, "ended": time.time()}
