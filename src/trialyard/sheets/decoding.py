"""A text file's content as UTF-8."""

import itertools
import re

import chardet

from trialyard.errors import InputError

# Unicode, and what Windows saves in by region. Fewer candidates make a better guess.
_CANDIDATES = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1255", "cp1256"),
    *("cp932", "gb18030", "cp949", "big5"),
)
_NOISE = 0.06  # chardet's confidence in Arabic for a word like JOSÉ stays below this
_NON_ASCII_CELL = re.compile(rb"[\0-\x7f]*[\r\n\t,;]|([^\r\n\t,;]+)")


def to_utf8(name: str, content: bytes, encoding: str | None, notes: list[str]) -> bytes:
    """Without a byte-order mark."""
    if encoding is None and (encoding := _detect(content)) not in ("ascii", "utf-8", "utf-8-sig"):
        notes.append(f"{name} is not UTF-8, and was read as {encoding}; --encoding changes that.")
    try:
        text = content.decode(encoding) if encoding else ""
        content = text.lstrip("\ufeff").encode()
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
    """chardet scores only 16 KB, so it gets the cells that tell. UTF-16 cannot be cut in cells."""
    cells = (match[1] for match in _NON_ASCII_CELL.finditer(content) if match[1])
    sample = b"\n".join(dict.fromkeys(itertools.islice(cells, 1000)))
    guesses = chardet.detect_all(
        content if b"\0" in content[:1000] else sample,
        ignore_threshold=True,
        compat_names=False,
        include_encodings=_CANDIDATES,
    )
    scores = {guess["encoding"]: guess["confidence"] for guess in guesses}
    # A few words tell little, so the common code pages get a head start, and cp1252 the most.
    scores["cp1252"] = _NOISE + 2 * scores.get("cp1252", 0)
    scores["cp1250"] = _NOISE + scores.get("cp1250", 0)
    return max(scores, key=scores.__getitem__)
