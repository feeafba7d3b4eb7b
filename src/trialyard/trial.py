"""The context of a trial script: its folders, its errors and its last line of output."""

import contextlib
import json
import math
import os
import shutil
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

from trialyard.core.errors import TrialyardError
from trialyard.core.files import CHECKPOINTS, CHECKPOINTS_MARKER
from trialyard.results.retention import clean_up_after

__all__ = ["Trial"]

OUT_OF_MEMORY = ("out of memory", "can't allocate memory")  # as CUDA and MPS, and the CPU, say it
DEADLINE_VARIABLE = "TRIALYARD_TUNE_DEADLINE"  # tells the trials of `tune` when the search ends


def seconds_to_deadline() -> float:
    """Return the time until a search of `tune` ends, or infinity outside one."""
    return float(os.environ.get(DEADLINE_VARIABLE, math.inf)) - time.time()


class Trial:
    """The context of a trial script, which works the same in a search and in a plain run.

    As a context manager, it turns an expected error into one line on stderr and an exit code:
    an error of trialyard's, Ctrl-C, a lack of memory, batch norm on a single example, or a
    missing C++ compiler. Any other exception passes through. It takes no arguments.

    Attributes
    ----------
    checkpoints : pathlib.Path or None
        The folder for checkpoints that a resumed trial finds again. None in a plain run.
    tensorboard : pathlib.Path
        The folder for TensorBoard's logs.

    Raises
    ------
    SystemExit
        On leaving the `with` block with an expected error. Its code is 2 for bad input, 130 for
        Ctrl-C, and otherwise 1.

    Examples
    --------
    >>> import nni
    >>> from trialyard.trial import Trial
    >>> with Trial() as trial:
    ...     result = {"default": 0.91, "loss": 0.3}
    ...     nni.report_final_result(result)
    ...     trial.finish(result)
    {"default": 0.91, "loss": 0.3}
    """

    def __init__(self) -> None:
        folder = os.environ.get("NNI_OUTPUT_DIR")
        self._folder = Path(folder) if folder else None
        self._run_name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"

    @property
    def checkpoints(self) -> Path | None:
        """The folder in which a resumed trial finds its last epoch, or None in a plain run.

        It is made on first use. Only the best trials of a search keep theirs.
        """
        if not self._folder:
            return None
        folder = self._folder / CHECKPOINTS
        with contextlib.suppress(OSError):  # whoever writes a checkpoint there reports it
            folder.mkdir(parents=True, exist_ok=True)
            (folder / CHECKPOINTS_MARKER).touch()
        return folder

    @property
    def tensorboard(self) -> Path:
        """The folder that NNI's TensorBoard button shows, or in a plain run one under `runs`."""
        return self._folder / "tensorboard" if self._folder else Path("runs", self._run_name)

    def finish(self, result: Mapping[str, Any]) -> None:
        """Print the result as one line of strict JSON, and delete checkpoints that cannot win.

        It does not report to NNI, so call `nni.report_final_result` too.

        Parameters
        ----------
        result : mapping
            The final metrics, with the score under the key "default". A float that is not finite
            is printed as null, and such a score adds `"diverged": true`.

        Raises
        ------
        KeyError
            If the result has no "default".

        Examples
        --------
        >>> Trial().finish({"default": float("nan")})
        {"default": null, "diverged": true}
        """
        score = float(result["default"])
        line = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in result.items()
        }
        if not math.isfinite(score):
            line["diverged"] = True
        print(json.dumps(line, allow_nan=False, default=float), flush=True)
        if self._folder and (self._folder / CHECKPOINTS / CHECKPOINTS_MARKER).exists():
            if math.isfinite(score):
                clean_up_after(self._folder, result)
            else:
                shutil.rmtree(self._folder / CHECKPOINTS, ignore_errors=True)

    def __enter__(self) -> "Trial":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, TrialyardError):
            sys.last_value = error  # as for an uncaught one, so that an I/O error is retried
            _fail(f"error: {error}", error.exit_code)
        if isinstance(error, KeyboardInterrupt):
            _fail("interrupted", 130)
        if isinstance(error, MemoryError) or (
            isinstance(error, RuntimeError) and any(words in str(error) for words in OUT_OF_MEMORY)
        ):
            _fail(
                "error: out of memory; try a smaller batch_size, size or network, "
                "precision bf16, or a lower trialConcurrency",
                1,
            )
        if isinstance(error, ValueError) and "more than 1 value per channel" in str(error):
            _fail(
                "error: batch norm cannot train on a batch of one example with 1x1 feature maps; "
                "try another batch_size, or a larger size",
                2,
            )
        # torch.compile may wrap it in another error, which then names it.
        if isinstance(error, RuntimeError) and "InvalidCxxCompiler" in repr(error):
            _fail("error: compile needs a C++ compiler; install g++ or clang++, or set CXX", 1)


def _fail(message: str, exit_code: int) -> NoReturn:
    print(message, file=sys.stderr)
    raise SystemExit(exit_code) from None
