"""The actor that lives on a node for as long as the experiment, in place of the manager.

The node's warm server ends with it, and so does the folder that holds the trials' files.
"""

import os
import subprocess
import tempfile

# Ray kills an actor without notice. The shell's input closes then, and it has left Ray's care.
_CLEAN_UP = 'exec 3<&0; (read -r _ <&3; rm -rf "$1" || { sleep 2; rm -rf "$1"; }) &'


class NodeActor:
    def __init__(self) -> None:
        self._folder = tempfile.mkdtemp(prefix="trialyard-trials-")
        lifeline, _held_until_death = os.pipe()
        subprocess.run(
            ["/bin/sh", "-c", _CLEAN_UP, "sh", self._folder],
            stdin=lifeline,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def describe(self) -> tuple[int, str]:
        return os.getpid(), self._folder
