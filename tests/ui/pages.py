"""Starting a dashboard, and doing on its pages what a user does."""

import contextlib
import os
import socket

from playwright.sync_api import expect

from harness import free_port, wait_for
from trialyard.engine.runner.dashboard import DEFAULT_PORTS


def printed_address(process):
    """Holds the first ports meanwhile, or another test's search would take over this one's."""
    with contextlib.ExitStack() as held:
        for port in DEFAULT_PORTS[: 20 + os.getpid() % 50]:
            with contextlib.suppress(OSError):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
        for line in process.stdout:
            if line.startswith("Dashboard: "):
                return line.split()[1]
    raise AssertionError(process.communicate()[1])


def start_ui(lab, *arguments, port=None):
    """Returns the process, and the address that it printed."""
    process = lab.spawn("trialyard", "ui", *arguments, "--port", port or free_port())
    return process, printed_address(process)


def column(page, name):
    return page.locator(f'td[data-column="{name}"]')


def drawn(page, selector):
    """Scrolls to a chart, and returns its traces."""
    page.locator(selector).first.scroll_into_view_if_needed()
    chart = page.locator(f"{selector} .chart:has(.trace)").first
    return wait_for(lambda: chart.evaluate("chart => chart.data"))


def submit(page, button, **fields):
    """Fills the open dialog, whose fields are named with _ for a space."""
    dialog = page.get_by_role("dialog")
    for name, value in fields.items():
        field = dialog.get_by_label(name.replace("_", " "), exact=True)
        is_choice = field.evaluate("field => field.tagName === 'SELECT'")
        field.select_option(label=value) if is_choice else field.fill(value)
    dialog.get_by_role("button", name=button).click()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def expect_said(page, text):
    expect(page.locator(".toast").last).to_contain_text(text)


def expect_refused(page, text):
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(text)


def downloaded(page, button):
    with page.expect_download() as started:
        press(page, button)
    return started.value.path()
