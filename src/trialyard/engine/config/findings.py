"""Collects problems, so that a user sees all of them at once."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from trialyard.core.errors import InputError
from trialyard.core.text import counted


@dataclass
class Findings:
    """The errors and warnings about one config or search space, which `source` names."""

    source: str
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    reword: Callable[[str], str] = str  # translates keys into the file's own format

    def about(self, source: str) -> "Findings":
        """Return a view of the same lists, for the problems of another file."""
        return replace(self, source=source, reword=str)

    def error(self, key: str, problem: str) -> None:
        self.errors.append(f"{self.source}: {self.reword(f'{key}: {problem}')}")

    def warn(self, key: str, problem: str) -> None:
        self.warnings.append(f"{self.source}: {self.reword(f'{key}: {problem}')}")

    def raise_errors(self) -> None:
        """Raise one InputError with every error and warning, if there is an error."""
        lines = self.errors + [f"warning: {warning}" for warning in self.warnings]
        if len(lines) > 1 and self.errors:
            count = counted(len(self.errors), "problem")
            raise InputError("\n  ".join([count, *lines]))
        if self.errors:
            raise InputError(self.errors[0])
