"""Works out a text file's encoding."""

import codecs
import re

from trialyard.errors import InputError

_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# What Windows saves in, by region. Fewer candidates make a better guess.
_LEGACY = ["cp1250", "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "gb18030", "cp949", "big5"]


def to_utf8(name: str, content: bytes, encoding: str | None, notes: list[str]) -> bytes:
    """The file's content as UTF-8, without a byte-order mark."""
    if encoding is None and not (encoding := _evident(content)):
        encoding = _guess(name, content)
        notes.append(f"{name} is not UTF-8, and was read as {encoding}; --encoding changes that.")
    if encoding != "utf-8" or not content.isascii():
        try:
            content = content.decode(encoding).lstrip("\ufeff").encode()
        except UnicodeError as error:
            raise _undecodable(name, content, encoding, error) from None
    if len(re.findall(rb"[\x00-\x08\x0e-\x19]", head := content[:4096])) > 2 + len(head) // 50:
        raise InputError(f"{name} is not a table; CSV, TSV, Parquet and xlsx files can be read")
    return content


def _evident(content: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return encoding
    head = content[:1000]
    for encoding, high, low in (("utf-16-le", 1, 0), ("utf-16-be", 0, 1)):
        if head[high::2].count(0) > len(head) / 4 > 10 * head[low::2].count(0):
            return encoding
    try:
        return "utf-8" if content.isascii() or content.decode() else None
    except UnicodeDecodeError:
        return None


def _guess(name: str, content: bytes) -> str:
    start = re.search(rb"[\x80-\xff]", content)
    line_start = content.rfind(b"\n", 0, start.start() if start else 0) + 1
    lines = content[line_start : line_start + 2**20].splitlines()
    sample = b"\n".join([line for line in lines if not line.isascii()][:500])
    as_utf8 = sample.decode(errors="replace")
    if len(re.findall("[^\x00-\x7f]", as_utf8)) > 4 * as_utf8.count("\ufffd"):
        return "utf-8"  # with a few broken bytes, whose line the user is then told
    # Western text has its accents one or two at a time, and detectors often misjudge it.
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{3,}", sample)))
    if 3 * in_runs < len(re.findall(rb"[\x80-\xff]", sample)):
        central = re.search(rb"[\x8d\x8f\x9d]|[a-z][\xa5\xb3\xb9\xbe\xbf\x9c\x9f][a-z]", sample)
        if central and "\ufffd" not in sample.decode("cp1250", "replace"):
            return "cp1250"
        return "latin-1" if re.search(rb"[\x81\x8d\x8f\x90\x9d]", content) else "cp1252"

    from charset_normalizer import from_bytes

    foreign = b" ".join(re.findall(rb"[^\s,;\"]*[\x80-\xff][^\s,;\"]*", sample[:20_000]))
    if match := from_bytes(foreign, cp_isolation=_LEGACY).best():
        return match.encoding
    raise InputError(
        f"{name} is not a table, or is in an unusual encoding: name it with --encoding"
    )


def _undecodable(name: str, content: bytes, encoding: str, error: UnicodeError) -> InputError:
    line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
    return InputError(
        f"{name}, line {line}: this is not {encoding} text; name the encoding with --encoding"
    )
