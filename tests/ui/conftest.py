import pytest
from playwright.sync_api import expect

from harness import chromium

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    """One browser for a file's tests. Each page has its own cookies and storage."""
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(page):
    """No script may fail, break the page's policy, or ask another host for anything."""
    trouble = []
    page.on("pageerror", lambda error: trouble.append(error.stack))
    page.on("console", lambda line: "Content Security" in line.text and trouble.append(line.text))
    page.on("request", lambda sent: "//127.0.0.1:" in sent.url or trouble.append(sent.url))
    page.set_viewport_size({"width": 1024, "height": 900})
    yield page
    assert trouble == []
