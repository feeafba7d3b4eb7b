"""Prints the paths of a data set's or a network's published files, for a Ray node to get."""

import sys
from pathlib import Path

from trialyard.data import sources
from trialyard.data.download import Source


def originals(name: str) -> list[Path]:
    if name.startswith("timm/"):
        from huggingface_hub import hf_hub_download

        return [Path(hf_hub_download(name, "model.safetensors"))]
    known = {one.name: one for one in vars(sources).values() if isinstance(one, Source)}
    return list(map(known[name].fetch, known[name].md5))


if __name__ == "__main__":
    print(*originals(sys.argv[1]), sep="\n")
