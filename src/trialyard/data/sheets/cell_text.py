"""Normalize names and cells, so that two spellings of one thing are equal, and quote them."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from trialyard.data.sheets.dialect import Dialect

# A label is never one of these, but may well be "none" or "-".
NEVER_A_LABEL = frozenset(
    {"", "na", "n/a", "n.a.", "nan", "nat", "null", "<na>", "?", "\\n", "#n/a", "#na", "#nv"}
    | {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
)
MISSING = NEVER_A_LABEL | {"none", "nil", "missing", "-", "--", "\u2013", "\u2014", ".", "(blank)"}
# These are categories among categories, and blanks among numbers or dates.
NO_NUMBER = MISSING | {"unknown", "not available", "n.a", "n.d.", "k.a.", "..", "...", "undefined"}

ANSWERS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
LETTERS = {"y": "1", "n": "0", "t": "1", "f": "0"}  # are answers only in a column of answers

IDEOGRAPHS = "\u3040-\u9fff"  # each is a word, since these scripts have no spaces

_LOOKALIKES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"", "\u200b\ufeff")
_NUMBER = re.compile(r"\+?(-?)0*([0-9]+)(?:\.([0-9]*)|,([0-9]{1,2}))?")


def fold(text: str) -> str:
    """Normalize a text's case, spacing and Unicode form."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_LOOKALIKES)
    return " ".join(text.casefold().split())


def category(folded: str) -> str:
    """Normalize a folded category, so that 1, 1.0 and 01 are the same."""
    if not (number := _NUMBER.fullmatch(folded)):
        return folded
    sign, whole, after_point, after_comma = number.groups("")
    return f"{sign}{whole}.{after_point}{after_comma}".rstrip("0").rstrip(".")


def answer(folded: str) -> str:
    """Normalize a folded category, so that yes, true and 1 are the same too."""
    return ANSWERS.get(folded) or category(folded)


def yes_or_no(folded: str) -> str:
    """Normalize a category in a column of answers, where Y and T also mean yes."""
    found = LETTERS.get(folded) or answer(folded)
    return {"1": "yes", "0": "no"}.get(found, found)


def are_answers(categories: Iterable[str]) -> bool:
    """Tell whether distinct results of `answer` are yes and no, with at most two words like maybe.

    The N of four directions and the Y of the chromosomes are no answers.
    """
    found = set(categories) - {""}
    letters = found & LETTERS.keys()
    others = found - letters - {"0", "1"}
    meanings = {LETTERS.get(one, one) for one in found - others}
    is_pair = letters <= {"y", "n"} or letters <= {"t", "f"} or not others
    are_words = len(others) <= 2 and not any(one[0].isdigit() for one in others)
    return is_pair and are_words and len(meanings) >= (2 if others else 1)


def missing_texts(usual: Iterable[str], dialect: Dialect) -> set[str]:
    """Return the folded texts that stand for a missing value in this file."""
    return {*usual, *map(fold, dialect.missing)} - {*map(fold, dialect.not_missing)}


def normalize_name(name: str) -> str:
    """Reduce a column's name to its letters and digits: `Body Mass (g)` equals `body_mass_g`."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\W_]+", "", folded) or folded.strip()


def find_name(name: str, among: Sequence[str]) -> str | None:
    """Find `name` in `among`, by the strictest comparison that has a single answer."""
    if name in among:
        return name
    for simplify in (lambda text: " ".join(text.casefold().split()), normalize_name):
        wanted = simplify(name)
        if len(found := [other for other in among if simplify(other) == wanted]) == 1:
            return found[0]
    return None


def quoted(text: object) -> str:
    """Quote a user's text for a message, shortened and with its control characters escaped."""
    text = str(text)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listed(texts: Iterable[object], most: int = 12, show: Callable[[Any], str] = quoted) -> str:
    """Join the first `most` texts for a message, and count the rest."""
    texts = list(texts)
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(map(show, texts[:most])) + more
