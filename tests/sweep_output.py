"""Plays a program's output to a sweep's reader, as a trial does."""

import textwrap
from types import SimpleNamespace

from trialyard.sweep.output.curve import CurveBuilder
from trialyard.sweep.output.text import LineSplitter


def read(output, *wanted, **options):
    """`output` is a text, or pieces of bytes. The curve is the one that a manager would keep."""
    is_text = isinstance(output, str)
    pieces = [textwrap.dedent(output).encode(), b""] if is_text else output
    curve, lines, sent, stored = CurveBuilder(wanted, **options), LineSplitter(), [], []
    for line in (line for piece in pieces for line in lines.feed(piece)):
        curve.add_line(line)
        sent += curve.new_reports()
    for report in (sent := [*sent, *curve.new_reports(has_ended=True)]):
        assert report.sequence == (0 if report.restarts else len(stored))
        stored[report.sequence :] = [report]
    result, decision = curve.final_result()
    return SimpleNamespace(
        result=result,
        decision=decision,
        scores=[report.value["default"] for report in stored],
        shares=[report.progress for report in stored],
        judged=[report.value["default"] for report in sent if not report.is_late],
    )
