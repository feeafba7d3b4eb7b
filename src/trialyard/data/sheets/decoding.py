"""A text file's content as UTF-8."""

import codecs
import itertools
import re

import chardet
from chardet import EncodingEra

from trialyard.core.errors import InputError

_NON_ASCII_CELL = re.compile(rb"[\0-\x7f]*[\r\n\t,;]|([^\r\n\t,;]+)")


def to_utf8(name: str, content: bytes, encoding: str | None, notes: list[str]) -> bytes:
    """Without a byte-order mark."""
    if encoding is not None or not _is_ascii(content):
        content = Decoder(name, encoding, notes).decode(content, is_last=True).encode()
    check_is_text(name, content)
    return content


class Decoder:
    """Decodes a file's blocks in turn. The first that is not ASCII settles the encoding."""

    def __init__(self, name: str, encoding: str | None, notes: list[str]) -> None:
        self._name, self._encoding, self._notes = name, encoding, notes
        self._decoder: codecs.IncrementalDecoder | None = None
        self._lines = 0

    def decode(self, block: bytes, is_last: bool) -> str:
        if self._encoding is None and not _is_ascii(block):
            self._encoding = self._found_in(block)
        if self._encoding and not self._decoder:
            self._decoder = codecs.getincrementaldecoder(self._encoding)()
        try:
            text = self._decoder.decode(block, is_last) if self._decoder else block.decode("ascii")
        except UnicodeError as error:
            line = self._lines + block.count(b"\n", 0, getattr(error, "start", 0)) + 1
            raise InputError(
                f"{self._name}, line {line}: this is not {self._encoding} text; "
                "name the encoding with --encoding"
            ) from None
        text = text if self._lines else text.lstrip("\ufeff")
        self._lines += text.count("\n")
        return text

    def _found_in(self, block: bytes) -> str:
        if not (encoding := _detect(block)):
            raise _no_table(self._name)
        if encoding not in ("ascii", "utf-8", "utf-8-sig"):
            self._notes.append(
                f"{self._name} is not UTF-8, and was read as {encoding}; --encoding changes that."
            )
        return encoding


def check_is_text(name: str, content: bytes) -> None:
    controls = re.findall(rb"[\x00-\x08\x0e-\x19]", head := content[:4096])
    if len(controls) > 2 + len(head) // 50:
        raise _no_table(name)


def _no_table(name: str) -> InputError:
    return InputError(f"{name} is not a table; CSV, TSV, Parquet and xlsx files can be read")


def _is_ascii(content: bytes) -> bool:
    return content.isascii() and b"\0" not in content[:1000]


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
