import pytest

from trialyard.report.page import write_report
from trialyard.results.experiment import open_experiment


@pytest.fixture
def show(page, tmp_path):
    """Opens a stored experiment's report, which may raise no error and ask for no other file."""
    trouble = []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda line: line.type == "error" and trouble.append(line.text))
    page.on("request", lambda sent: sent.is_navigation_request() or trouble.append(sent.url))

    def show(stored):
        write_report(open_experiment(stored.save(), curves=False), tmp_path / "new/report.html")
        page.goto((tmp_path / "new/report.html").as_uri())
        page.wait_for_function("!document.querySelector('.chart:not(:has(.trace))')")

    yield show
    assert trouble == []
