"""Reading scores from what programs print."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trialyard.sweep.curve import Curve, Source
from trialyard.sweep.printed import Lines, Reader


@pytest.mark.parametrize(
    ("line", "score"),
    [
        ("epoch 3 val_acc=0.91 best_val_acc=0.99 val_acc_top5=0.98", 0.91),
        ("val_acc: 57%", 0.57),
        ("Epoch 2 | Train Acc: 0.99 | Val Acc: 0.91 | Best Val Acc: 0.95", 0.91),
        ("[2026-01-02 10:00:01,123][INFO] - val/acc 9.1e-1.", 0.91),
        ('{"train": {"acc": 0.5}, "val": {"acc": 0.91}}', 0.91),
        ("{'loss': 0.2, 'val_acc': np.float64(0.91), 'epoch': 1.0}", 0.91),
        ("{'val_acc': '0.91', 'epoch': '1'}", 0.91),
        ("val_acc=tensor(0.9100, device='cuda:0')", 0.91),
        ("│      val_acc      │   0.91   │", 0.91),
        ("val_acc: 91/100 (91%)", 0.91),
        ("val_acc = -1,234.5", -1234.5),
        ("val_acc=0.91,12", 0.91),
        ("val_acc=inf", math.inf),
        ("val_acc: 0.91/0.95", 0.91),
        ("Test: [  78/78]  Time: 0.1 (0.2)  val_acc:  50.000 ( 76.500)", 76.5),
        ("val_acc: 0.91 (0.02)", 0.91),
        ('12:00:01 INFO {"val": {"acc": 0.91}, "train": {"acc": 0.5}}', 0.91),
        ('val_acc=0.91 with {"lr": 0.1}', 0.91),
        ("saved val_acc=0.95.ckpt and val_acc=0.94-epoch=3.pt", None),
        ("highest val_acc: 0.99, previous val_acc=0.5", None),
        ("val_acc: info follows", None),
        ("val_acc at 12:30:01, val_acc 12:30", None),
        ("best val_acc 0.95, train/val_acc=0.2, monitor=val_acc", None),
    ],
)
def test_the_score_in_a_line(line, score):
    assert Reader(["val_acc"]).metrics_in(line).get("val_acc") == score


def test_other_numbers_are_metrics_and_a_pattern_finds_the_rest():
    line = "Epoch: 3/9 loss=0.25, lr: 1e-3 val_acc=0.1 * Prec@1 76.5"
    assert Reader(["val_acc"]).metrics_in(line) == {"loss": 0.25, "lr": 0.001, "val_acc": 0.1}
    assert Reader(["val_acc"], r"Prec@1 (\S+)").metrics_in(line)["val_acc"] == 76.5


def test_several_wanted_metrics_by_their_names_or_a_patterns_groups():
    line = "Val Acc 0.9 | latency ms 4 | took 12 ms"
    assert Reader(["val_acc", "latency_ms"]).metrics_in(line) == {"val_acc": 0.9, "latency_ms": 4}
    reader = Reader(["val_acc", "latency_ms"], r"took (?P<latency_ms>\d+)")
    assert reader.metrics_in(line) == {"val_acc": 0.9, "latency_ms": 12}


@given(st.floats(allow_nan=False), st.sampled_from(["x={!r}", "x: {!r}, y: 1", "{{'x': {!r}}}"]))
def test_any_number_is_read_exactly(number, form):
    assert Reader(["x"]).metrics_in(form.format(number))["x"] == number


OUTPUT = (
    "\r 10%|█| 1/9 [9it/s, x=0.5]\r 20%|█| 2/9 [9it/s, x=0.5]\r 30%|█| 3/9 [9it/s, x=0.61]\n"
    "\x1b[32mx\x1b[0m=\x1b[1m0.612\x1b[0m\r\nx=0.7\n\rx=0.1\rx=0.7\nx=0.7 y=2"
).encode()


@given(st.sets(st.integers(1, len(OUTPUT) - 1)))
def test_a_curve_has_each_point_once_however_the_bytes_arrive(cuts):
    reports, lines, reader = [], Lines(), Reader(["x"])
    curve = Curve(["x"], [], reports.append)
    places = [0, *sorted(cuts), len(OUTPUT), len(OUTPUT)]
    for piece in map(OUTPUT.__getitem__, map(slice, places, places[1:])):
        for line in lines.feed(piece):
            source = Source.PROGRESS_BAR if line.is_progress_bar else Source.LINE
            curve.add(reader.metrics_in(line.text), source)
    assert [report["default"] for report in reports] == [0.5, 0.61, 0.7, 0.7, 0.7]
    assert curve.result == {"x": 0.7, "y": 2, "default": 0.7}


def test_a_rate_marks_a_progress_bar_but_a_name_like_it_does_not():
    lines = Lines().feed(b"3/9 [00:01, 9.1it/s, x=1]\n9/9 2.5s/it x: 1\nloss/iter=2 Mbit/s=3\n")
    assert [line.is_progress_bar for line in lines] == [True, True, False]


def test_a_bare_number_to_nni_is_the_score_only_if_nothing_bears_its_name():
    curve = Curve(["loss"], [], lambda _: None)
    curve.add_from_nni(0.9, is_final=False)
    assert curve.result["default"] == 0.9
    curve.add({"loss": 0.3}, Source.LINE)
    curve.add_from_nni({"default": 0.95}, is_final=True)
    assert curve.result["default"] == 0.3
    curve.add_from_nni({"default": 0.95, "loss": 0.3123}, is_final=True)
    assert curve.result["default"] == 0.3123
