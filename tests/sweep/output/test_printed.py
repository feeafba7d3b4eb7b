"""Reading scores from what programs print."""

import contextlib
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweep_output import read
from trialyard.sweep import NoMetric, UnclearScore
from trialyard.sweep.output.curve import CurveBuilder
from trialyard.sweep.output.text import Line, LineSplitter


def metrics_in(line, wanted=("val_acc",), pattern=None):
    try:
        result = read(line, *wanted, pattern=pattern).result
    except NoMetric:
        return {}
    return {name: value for name, value in result.items() if name != "default"}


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
        ("Epoch 3/9 val_acc: 0.91 (0.02)", 0.91),
        ("Epoch 3 | Train: loss 0.1 acc 0.99 | Val: loss 0.2 acc 0.91", 0.91),
        ("[val] loss 0.2, acc 0.91", 0.91),
        ("val_acc: 900K", 900_000),
        ("val_acc: 1.5 M of them", 1_500_000),
        ("val_acc: 850ms", 0.85),
        ("val_acc: 1m30s", 90),
        ("val_acc: 2 KiB", 2048),
        ("val_acc: 0.9 h=3", 0.9),
        ("val_acc: 0,912", 0.912),
        ("val_acc: 91,25 %", 0.9125),
        ("loss: 0,5 val_acc: 1,234", 1.234),
        ("loss: 0.5 val_acc: 1,234", 1234),
        ("val_acc 10 epoch 3", 10),
        ("Stopping on val_acc: 10 epochs without a gain", None),
        ("val_acc: 3 in a row", None),
        ("before training: val_acc=0.1", None),
        ("trialyard-exec: starting cold, since val_acc=0.5", None),
        ("train loss 0.1 acc 0.9", None),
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
    assert metrics_in(line).get("val_acc") == score


def test_other_numbers_are_metrics_and_a_pattern_finds_the_rest():
    line = "Epoch: 3/9 loss=0.25, lr: 1e-3 val_acc=0.1 * Prec@1 76.5"
    assert metrics_in(line) == {"loss": 0.25, "lr": 0.001, "val_acc": 0.1}
    assert metrics_in(line, pattern=r"Prec@1 (\S+)")["val_acc"] == 76.5


def test_a_long_log_without_the_score_gives_each_numbers_latest_value():
    noise = "".join(f"top1={n}\ntop5={2 * n}\n{'#' * n} size={n}\n" for n in range(1, 301))
    output = (
        f"seed=7\nlr=1 loss=2\n{noise}val_acc=0.5\nlr=3 loss=4\nloss=nan\nlr=5 loss=6\ntop1=nan"
    )
    found = metrics_in(output)
    assert [found[name] for name in ("seed", "size", "lr", "loss", "top5")] == [7, 300, 5, 6, 600]
    assert math.isnan(found["top1"])


def test_several_wanted_metrics_by_their_names_or_a_patterns_groups():
    line = "Val Acc 0.9 | latency ms 4 | took 12 ms"
    wanted = ["val_acc", "latency_ms"]
    assert metrics_in(line, wanted) == {"val_acc": 0.9, "latency_ms": 4}
    found = metrics_in(line, wanted, r"took (?P<latency_ms>\d+)")
    assert found == {"val_acc": 0.9, "latency_ms": 12}


def test_a_name_that_ends_in_a_unit_keeps_that_unit():
    assert metrics_in("latency_ms: 1.2s", ["latency_ms"]) == {"latency_ms": 1200}


@given(st.floats(allow_nan=False), st.sampled_from(["x={!r}", "x: {!r}, y: 1", "{{'x': {!r}}}"]))
def test_any_number_is_read_exactly(number, form):
    assert metrics_in(form.format(number), ["x"])["x"] == number


OUTPUT = (
    "\r 10%|█| 1/9 [9it/s, x=0.5]\r 20%|█| 2/9 [9it/s, x=0.5]\r 30%|█| 3/9 [9it/s, x=0.61]\n"
    "\x1b[32mx\x1b[0m=\x1b[1m0.612\x1b[0m\r\nx=0.7\n\rx=0.1\rx=0.7\nx=0.7 y=2"
).encode()


@given(st.sets(st.integers(1, len(OUTPUT) - 1)))
def test_a_curve_has_each_point_once_however_the_bytes_arrive(cuts):
    places = [0, *sorted(cuts), len(OUTPUT), len(OUTPUT)]
    output = read(map(OUTPUT.__getitem__, map(slice, places, places[1:])), "x")
    assert output.scores == [0.612, 0.7, 0.7, 0.7]
    assert output.result == {"x": 0.7, "y": 2, "default": 0.7}


def test_a_rate_marks_a_progress_bar_but_a_name_like_it_does_not():
    lines = LineSplitter().feed(
        b"3/9 [00:01, 9.1it/s, x=1]\n9/9 2.5s/it x: 1\nloss/iter=2 Mbit/s=3\n"
    )
    assert [line.is_progress_bar for line in lines] == [True, True, False]


def test_a_bare_number_to_nni_is_the_score_only_if_nothing_bears_its_name():
    curve = CurveBuilder(["loss"])
    curve.add_from_nni(0.9, is_final=False)
    assert curve.final_result()[0]["default"] == 0.9
    curve.add_line(Line("loss=0.3", is_progress_bar=False))
    curve.add_from_nni({"default": 0.95}, is_final=True)
    assert curve.final_result()[0]["default"] == 0.3
    curve.add_from_nni({"default": 0.95, "loss": 0.3123}, is_final=True)
    assert curve.final_result()[0]["default"] == 0.3123


@given(st.text("val_acc:=/[]() 0123456789.,%ehmsK-\n", max_size=60))
def test_any_output_gives_a_score_or_a_message(text):
    with contextlib.suppress(NoMetric, UnclearScore):
        assert isinstance(read(f"val_acc={text}", "val_acc").result["default"], float)
