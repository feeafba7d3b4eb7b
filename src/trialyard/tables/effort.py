"""How much work a table gets for its budget."""

import math

CELLS_A_SECOND = 100_000  # of the budget: encoding them takes about a tenth of it
ROWS_A_SECOND = 1000  # of the budget, in all of a trial's folds together
MOST_ROWS = 2_000_000  # in those, for memory's sake
FEWEST_VALIDATED = 1500  # rows, to choose an ensemble on


def fold_count(rows: int, width: int, budget: float) -> tuple[int, int]:
    """Into how many parts the rows are cut, and how many of these take a turn as validation rows.

    One part stands for a held-out tenth. `width` is about how many features a row has.
    """
    models = min(budget * ROWS_A_SECOND / (1 + width / 100), MOST_ROWS) / rows
    if models >= 20:
        return 8, 8
    tenths = max(round(models), math.ceil(10 * FEWEST_VALIDATED / rows))
    return (5, 5) if tenths >= 5 else (10, tenths) if tenths > 1 else (1, 1)
