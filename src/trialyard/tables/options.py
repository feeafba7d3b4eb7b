"""What a user can settle about a table. Cheap to import, for the command line's sake."""

from dataclasses import dataclass, field
from pathlib import Path

from trialyard.core.errors import InputError, one_of, plain_name
from trialyard.data.sheets.dialect import Dialect

NAMED = ("breast-cancer", "diabetes", "iris", "wine")  # the tables that scikit-learn ships
SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx")
TASKS = ("classification", "regression")
SPLITS = ("auto", "random")
KINDS = ("number", "category", "date", "text")


@dataclass
class Options:
    """What to learn from a table, and how to score it."""

    target: str | None = None
    task: str | None = None
    metric: str | None = None
    drop: tuple[str, ...] = ()
    types: tuple[str, ...] = ()
    test_share: float | None = None
    seed: int = 0
    dialect: Dialect = field(default_factory=Dialect)
    group: str | None = None
    time: str | None = None
    weight: str | None = None
    test: str | None = None  # a file
    merge_labels: bool | None = None  # those that differ by case; None merges only misspellings
    split: str | None = None  # "random" looks for no groups and no time
    cost: tuple[str, ...] = ()  # each as ACTUAL=PRICE or ACTUAL:PREDICTED=PRICE
    scorer: str | None = None  # a file with a pickled `Scorer`, in place of the metric

    def __post_init__(self) -> None:
        self.task = one_of("--task", self.task, TASKS)
        self.split = "random" if one_of("--split", self.split, SPLITS) == "random" else None
        if self.split and self.time is not None:
            raise InputError("--split random and --time both say how to split; give one of them")
        self.drop, self.types = tuple(self.drop or ()), tuple(self.types or ())
        self.seed = (self.seed or 0) % 2**32
        if self.test_share is not None and not 0 <= self.test_share <= 0.5:
            raise InputError(f"--test-share must be between 0 and 0.5, got {self.test_share}")
        if self.test is not None and self.test_share is not None:
            raise InputError("--test and --test-share both choose the test rows; give one of them")
        self.kinds()

    def kinds(self) -> dict[str, str]:
        """Return the columns that `types` names, each with its kind."""
        kinds = {}
        for given in self.types:
            column, equals, kind = given.rpartition("=")
            if not equals:
                raise InputError(f"--type takes COLUMN=KIND, such as zip=category; got {given!r}")
            kinds[column] = str(one_of("--type", kind, KINDS))
        return kinds


def table_name(data: str) -> str | None:
    """Return the named table that `data` means, unless a file or a folder of data has that name."""
    name = next((name for name in NAMED if plain_name(name) == plain_name(data)), None)
    if not name or (path := Path(data)).is_file():
        return None
    # As in `tune wine -o wine`, a folder that is empty or holds a model is no data.
    has_data = any(path.glob("[!.]*")) and not (path / "manifest.json").exists()
    return None if has_data else name


def is_table(data: str) -> bool:
    path = Path(data).expanduser()
    if table_name(data):
        return True
    return not path.is_dir() if path.exists() else path.suffix.lower() in SUFFIXES
