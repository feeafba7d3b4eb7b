"""Prints which options in the space of `optimize` are labels of objects, as a line of JSON.

It takes the job's file. Loading that imports the user's libraries, so it needs its own process.
"""

import json
import sys

from trialyard.sweep.functions import pickling


def main() -> None:
    pickling.mark_as_trial()
    objects = pickling.load(sys.argv[1]).space.objects
    is_tuple = {
        name: {label: type(one) is tuple for label, one in by_label.items()}
        for name, by_label in objects.items()
    }
    print(f"\n{json.dumps(is_tuple)}")  # after whatever an import has printed


if __name__ == "__main__":
    main()
