"""An experiment as one HTML page that needs no network."""

from trialyard.report.page import write_report

__all__ = ["write_report"]
