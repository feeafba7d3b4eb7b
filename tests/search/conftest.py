import pytest
from threadpoolctl import threadpool_limits


@pytest.fixture(autouse=True, scope="package")
def one_thread():
    """As the manager runs a tuner. Small matrices crawl on several threads of a busy machine."""
    import scipy.linalg  # noqa: F401  (its library must be loaded to be limited)

    with threadpool_limits(1):
        yield
