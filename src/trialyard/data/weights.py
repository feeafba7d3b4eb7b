"""Finds the published weights of timm's networks: on this machine, or on Hugging Face's hub.

A network `NAME` is the hub's repository `timm/NAME`.
"""

import multiprocessing
import os
import subprocess
import sys
from multiprocessing.pool import ThreadPool
from pathlib import Path

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

from trialyard.core.errors import TrialyardError
from trialyard.core.process import cache_folder
from trialyard.core.text import duration
from trialyard.data import download

PATIENCE_SECONDS = 4  # for the hub's first answer


class WeightsUnavailable(TrialyardError):
    """The weights cannot be downloaded now. The message says why."""


def local_weights(network: str) -> Path | None:
    """Return the file of a network's weights if this machine has it. It never asks the hub.

    A Ray node gets the file from the machine that started the search.
    """
    repository = f"timm/{network}"
    if isinstance(cached := try_to_load_from_cache(repository, download.WEIGHTS_FILE), str):
        return Path(cached)
    path = cache_folder() / "downloads" / repository / download.WEIGHTS_FILE
    return path if path.exists() or download.ask_relay(repository, path) else None


def download_size(network: str) -> int:
    """Ask the hub for the bytes of a network's weights. Raise WeightsUnavailable within seconds."""
    if constants.HF_HUB_OFFLINE:
        raise WeightsUnavailable("HF_HUB_OFFLINE is set")
    url = hf_hub_url(f"timm/{network}", download.WEIGHTS_FILE)
    with ThreadPool(1) as pool:  # a request's own timeout does not cover looking up the host
        answer = pool.apply_async(get_hf_file_metadata, [url], {"timeout": 2 * PATIENCE_SECONDS})
        try:
            return answer.get(PATIENCE_SECONDS).size or 0
        except multiprocessing.TimeoutError:
            problem = f"did not answer in {PATIENCE_SECONDS} s"
        except Exception as error:  # the hub's client has errors of many kinds
            status = getattr(getattr(error, "response", None), "status_code", None)
            problem = f"answered with HTTP {status}" if status else "cannot be reached"
    raise WeightsUnavailable(f"{constants.ENDPOINT} {problem}")


def download_weights(network: str, seconds: float) -> None:
    """Download a network's weights to the hub's cache. Raise WeightsUnavailable after `seconds`."""
    # In a process of its own, since the hub's client cannot be told to stop.
    command = [sys.executable, "-P", "-m", download.__name__, f"timm/{network}"]
    quiet = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds, env=quiet)
    except subprocess.TimeoutExpired:
        raise WeightsUnavailable(
            f"the download took over {duration(seconds)}; a larger --budget allows it more time"
        ) from None
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise WeightsUnavailable(f"the download failed with {last_line}")
