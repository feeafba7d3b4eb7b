from tests.evaluators.conftest import diabetes, digits, home, reports  # noqa: F401
