import os
import signal

import platformdirs
import pytest
from hypothesis import settings

from harness import Lab, chromium

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Labs have a home of their own, but share the data cache that `make setup` filled.
os.environ.setdefault("TRIALYARD_DATA", platformdirs.user_cache_dir("trialyard"))
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests themselves run in parallel
# A shell's background job ignores SIGINT, and would pass that on to the programs under test.
signal.signal(signal.SIGINT, signal.default_int_handler)
# So does nohup with SIGHUP. A handler keeps the tests running, and no program inherits it.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="a skipped test fails")


def _fail_if_skipped(report, config):
    if report.skipped and not hasattr(report, "wasxfail") and config.getoption("--fail-on-skip"):
        report.outcome, report.longrepr = "failed", f"--fail-on-skip: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped((yield), collector.config)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    yield lab
    lab.close()


@pytest.fixture
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1440, "height": 1000})
    page.set_default_timeout(90_000)
    yield page
    page.close()
