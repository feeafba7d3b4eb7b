"""How much work a table gets for its budget."""

CELLS_A_SECOND = 100_000  # of the budget: encoding them takes about a tenth of it


def fold_count(rows: int, width: int, budget: float) -> int:
    """From 1, which holds out a tenth, to 10. `width` is about how many features a row has."""
    return 1 if rows > 20_000 or (rows > 5_000 and rows * width > 2_000_000) else 5
