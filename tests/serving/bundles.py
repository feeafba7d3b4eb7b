"""The stored bundles that these tests use."""

from pathlib import Path

TESTS = Path(__file__).parents[1]
RELEASED, INPUTS = TESTS / "released/stored/bundles", TESTS / "released/stored/inputs"
ORDERS = TESTS / "tables/stored/version_2/bundle"  # of every family, for `tables.samples.orders`
