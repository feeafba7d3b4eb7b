"""A text file's content as UTF-8."""

import itertools
import re

import chardet
from chardet import EncodingEra

from trialyard.errors import InputError

_NON_ASCII_CELL = re.compile(rb"[\0-\x7f]*[\r\n\t,;]|([^\r\n\t,;]+)")


def to_utf8(name: str, content: bytes, encoding: str | None, notes: list[str]) -> bytes:
    """Without a byte-order mark."""
    is_ascii = encoding is None and content.isascii() and b"\0" not in content[:1000]
    encoding = "ascii" if is_ascii else encoding
    if encoding is None and (encoding := _detect(content)) not in ("ascii", "utf-8", "utf-8-sig"):
        notes.append(f"{name} is not UTF-8, and was read as {encoding}; --encoding changes that.")
    try:
        if not is_ascii:
            content = (content.decode(encoding) if encoding else "").lstrip("\ufeff").encode()
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(
            f"{name}, line {line}: this is not {encoding} text; name the encoding with --encoding"
        ) from None
    controls = re.findall(rb"[\x00-\x08\x0e-\x19]", head := content[:4096])
    if not encoding or len(controls) > 2 + len(head) // 50:
        raise InputError(f"{name} is not a table; CSV, TSV, Parquet and xlsx files can be read")
    return content


def _detect(content: bytes) -> str | None:
    # chardet reads only a file's start, so it gets the cells that tell. UTF-16 cannot be cut so.
    cells = (match[1] for match in _NON_ASCII_CELL.finditer(content) if match[1])
    sample = list(itertools.islice(cells, 1000))
    text = b"\n".join(sample).decode(errors="replace")
    if len(re.findall(r"[^\0-\x7f]", text)) > 4 * text.count("\ufffd"):
        return "utf-8"  # perhaps with a broken byte, whose line the user is then told
    guesses = chardet.detect_all(
        content if b"\0" in content[:1000] else b"\n".join(dict.fromkeys(sample)),
        ignore_threshold=True,
        compat_names=False,
        encoding_era=EncodingEra.MODERN_WEB,
        exclude_encodings=("koi8-r", "koi8-u"),  # in which the Ø of "Ø Preis" is a word
    )
    scores = {guess["encoding"]: guess["confidence"] for guess in guesses}
    # A column of prices in £, or a few names, tell little: Excel's commonest code pages go first.
    for name, weight in (("cp1252", 2), ("cp1250", 1)):
        scores[name] = 0.03 + weight * scores.get(name, 0)
    return max(scores, key=scores.__getitem__)
