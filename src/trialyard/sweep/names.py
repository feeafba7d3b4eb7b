"""The names of printed numbers, and the `train`, `val` or `test` that belongs to them."""

import functools
import re

TRAIN, VALIDATION, TEST = "train", "validation", "test"
SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}

_START = r"(?<![\w/.@-])"
_SPLIT_WORD = "|".join(SPLITS)
_SPLIT = re.compile(rf"{_START}({_SPLIT_WORD})(?![\w/@-]|\.\w)", re.I)
LONGEST_HEADING = 100
_FILLER = r"(?:[\W\d]|epoch|phase|results?|metrics|set|on)*"
_HEADING = re.compile(rf"{_FILLER}({_SPLIT_WORD}){_FILLER}", re.I)
_TRAILING_SPLIT = re.compile(rf"\S+ ?%? *[(\[]({_SPLIT_WORD})[)\]]", re.I)
# The words before a name that make it another, as in `best val acc`.
QUALIFIER = (
    rf"{_START}(?P<qualifier>"
    rf"(?:(?:best|max|min|highest|lowest|previous|(?:{_SPLIT_WORD})(?: set)?) ){{0,2}})"
)


@functools.lru_cache(maxsize=1024)
def key_of(name: str) -> str:
    """Return what is the same for `val_acc`, `val/acc` and `Val Acc`."""
    return re.sub(r"[\s_/.-]+", "_", name.strip().casefold())


def split_of(name: str) -> str:
    """Return the split with which a name begins, if any."""
    return SPLITS.get(key_of(name).partition("_")[0], "")


def without_split(key: str) -> str:
    return (split_of(key) and key.partition("_")[2]) or key


def heading_of(line: str) -> str:
    """Return the split of a line that says nothing else, such as `--- Validation (epoch 3) ---`."""
    found = _HEADING.fullmatch(line) if len(line) <= LONGEST_HEADING else None
    return split_of(found[1]) if found else ""


def split_word_for(name: str, before: str, rest: str) -> str:
    """Return the word that gives a split to a name without one, as the line has it.

    That is one in brackets after its number, as in `acc 0.9 (val)`, or else the last one `before`
    the name. `rest` is the line from the number on.
    """
    if split_of(name):
        return ""
    trailing = _TRAILING_SPLIT.match(rest)
    return trailing[1] if trailing else ["", *_SPLIT.findall(before)][-1]


def spellings(qualifier: str, name: str, split_word: str) -> list[str]:
    """Return the names by which a user can ask for a number, the fullest first."""
    first, *rest = qualifier.lower().split() or [""]
    if qualifier and not (first in SPLITS and rest in ([], ["set"])):
        return [qualifier + name]  # `best loss` and `val best loss` are no `loss`
    return [qualifier + name, f"{split_word or first} {name}", name]
