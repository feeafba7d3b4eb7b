"""What a user can settle about how a file is written. Cheap to import."""

import codecs
from dataclasses import dataclass

from trialyard.core.errors import InputError, one_of

_SEPARATORS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " "}
_DECIMALS = {".": "point", ",": "comma"}


@dataclass
class Spelling:
    """How a file is written. What is None is worked out from the file."""

    separator: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    sheet: str | None = None
    header_row: int | None = None
    missing: tuple[str, ...] = ()
    not_missing: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.separator is not None:
            self.separator = _SEPARATORS.get(self.separator.lower(), self.separator)
            if len(self.separator) != 1 or self.separator in '"\r\n':
                raise InputError(f"--separator takes one character or tab, got {self.separator!r}")
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
            except (LookupError, ValueError):
                raise InputError(f"--encoding {self.encoding!r} is not known") from None
            self.encoding = codecs.lookup(self.encoding).name
        if self.header_row is not None and self.header_row < 0:
            raise InputError(f"--header-row counts from 1, or is 0 for none; got {self.header_row}")
        decimal = _DECIMALS.get(self.decimal or "", self.decimal)
        self.decimal = one_of("--decimal", decimal, _DECIMALS.values())
        self.date_order = one_of("--date-order", self.date_order, ("day-first", "month-first"))
        self.missing, self.not_missing = tuple(self.missing or ()), tuple(self.not_missing or ())
