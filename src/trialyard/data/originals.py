"""Prints the paths of a named data set's published files, for a Ray node that lacks them."""

import sys

from trialyard.data import sources
from trialyard.data.download import Source
from trialyard.errors import TrialyardError

if __name__ == "__main__":
    known = {one.name: one for one in vars(sources).values() if isinstance(one, Source)}
    try:
        source = known[sys.argv[1]]
        print(*map(source.fetch, source.md5), sep="\n")
    except TrialyardError as error:
        sys.exit(f"error: {error}")
