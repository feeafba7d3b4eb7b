"""The records of trackers and the rows of files, as a sweep's reader takes them."""

import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweep_output import read
from trialyard.sweep import NoMetric, UnclearScore
from trialyard.sweep.output.curve import CurveBuilder, Scorer
from trialyard.sweep.output.logged import MetricsFiles, Record, wanted_pattern
from trialyard.sweep.output.series import Source
from trialyard.sweep.output.text import Line


def logged(step=None, run="runs/a", source=Source.TENSORBOARD, **values):
    return Record.of(source, run, values, step)


def play(events, *wanted, **options):
    """Each event is a printed line or a record. Return the result, the decision and the reports."""
    curve, reports = CurveBuilder(wanted, **options), []
    for event in events:
        curve.add_line(Line(event, False)) if isinstance(event, str) else curve.add_record(event)
        reports += curve.new_reports()
    reports += curve.new_reports(has_ended=True)
    return (*curve.final_result(), reports)


def test_a_tracker_goes_before_a_printed_line_but_not_before_a_pattern():
    events = ["acc: 91.2%", logged(acc=0.91234), "acc: 91.2%"]
    assert play(events, "acc")[0]["acc"] == 0.91234
    assert play(events, "acc", pattern=r"acc: (\S+)")[0]["acc"] == pytest.approx(0.912)


@pytest.mark.parametrize("name", ["loss", "val_loss"])
@pytest.mark.parametrize(
    "events",
    [
        [logged(run="logs/val", loss=2), logged(run="logs/Jan02_train", loss=1)],
        [logged(phase="val", loss=2), logged(phase="train", loss=1)],
        ["val loss 2.0", logged(run="logs/train", loss=1)],
        [*[logged(loss=1)] * 9, "epoch 1/1 val loss 2.0"],
    ],
)
def test_a_training_writer_or_row_loses_to_validation(events, name):
    assert play(events, name)[0][name] == 2


@pytest.mark.parametrize(
    "events",
    [
        [logged(run="a", acc=0.5), logged(run="b", acc=0.7)],
        [logged(fold=0, acc=0.5), logged(fold=1, acc=0.7)],
    ],
)
def test_runs_with_their_own_values_are_refused(events):
    with pytest.raises(UnclearScore, match=r"2 runs, .* They end with 0.5, 0.7"):
        play(events, "acc")


def curve_of(steps, name="acc"):
    """Return records with these steps and the values 0, 1, 2 and so on."""
    return [logged(step, **{name: value}) for value, step in enumerate(steps)]


@pytest.mark.parametrize(
    ("events", "name"),
    [
        (curve_of([1, 1, 2, 2, 3, 3]), "acc"),  # training and validation
        (curve_of([1, 2, 1, 2]), "acc"),  # folds
        ([logged(epoch=n % 3, acc=n) for n in range(6)], "acc"),
        (curve_of(sorted([1, 2, 3] * 5), "val_acc"), "val_acc"),  # batches
    ],
)
def test_several_curves_under_one_name_are_refused(events, name):
    with pytest.raises(UnclearScore, match=r"several values for one step .* Step \d has \d"):
        play(events, name)


@pytest.mark.parametrize(
    "events",
    [
        curve_of([0, 0, 1, 2, 2]),  # before training, and with the best checkpoint
        curve_of([0] * 5),  # as MLflow has it without a step
        curve_of(sorted([1, 2, 3] * 5)),  # the batches of training
        [logged(epoch=n // 2, iter=n % 2, acc=n) for n in range(6)],
    ],
)
def test_a_step_may_come_again_within_one_curve(events):
    assert play(events, "acc")[0]["acc"] == len(events) - 1


@pytest.mark.parametrize(("printed", "score"), [((0.25, 0.55), 0.55), ((0.31, 0.61), 0.612)])
def test_a_printed_mean_goes_before_the_logged_values_of_its_batches(printed, score):
    events = [logged(val_acc=n / 10 + 0.012) for n in range(1, 7)]
    events.insert(3, f"val_acc {printed[0]:.2f}")
    assert play([*events, f"val_acc {printed[1]:.2f}"], "val_acc")[0]["val_acc"] == score


def test_a_run_that_only_repeats_another_is_left_out():
    events = [logged(acc=0.7), logged(acc=0.5), logged(run="runs/a/hparams", acc=0.7)]
    assert play(events, "acc")[0]["acc"] == 0.5


@pytest.mark.parametrize("has_steps", [True, False])
@pytest.mark.parametrize("order", [1, -1])
def test_the_best_step_has_its_own_other_metrics(has_steps, order):
    events = []
    for epoch, acc in enumerate([0.5, 0.9, 0.7]):
        step = epoch if has_steps else None
        events += [logged(step, acc=acc), logged(step, ms=epoch)][::order]
    result = play(events, "acc", "ms", scorer=Scorer("acc", "best"))[0]
    assert (result["acc"], result["ms"]) == (0.9, 1)


@pytest.mark.parametrize("order", [1, -1])
def test_a_counter_tells_the_progress_before_or_after_the_call(order):
    def events(epochs):
        pairs = ([f"epoch {n}/{epochs}", logged(n, acc=n)][::order] for n in range(1, epochs + 1))
        return [event for pair in pairs for event in pair]

    first = play(events(4), "acc")[1]
    reports = play(events(5), "acc", decision=first)[2]
    assert [report.progress for report in reports] == [0.2, 0.4, 0.6, 0.8, 1]


@pytest.mark.parametrize(("times", "late"), [((60, 60.1, 60.2), 3), ((60, 70, 80), 1)])
def test_a_history_that_is_logged_at_the_end_can_stop_no_trial(monkeypatch, times, late):
    events = [logged(step, acc=step) for step in range(3)]
    first = play(events, "acc")[1]
    with monkeypatch.context() as patch:
        patch.setattr("time.monotonic", iter([0, *times]).__next__)
        reports = play(events, "acc", decision=first)[2]
    assert [report.is_late for report in reports] == [True] * late + [False] * (3 - late)


def test_a_trial_that_only_prints_what_the_first_has_logged_is_refused():
    first = play([logged(acc=0.9)], "acc")[1]
    with pytest.raises(UnclearScore, match="to TensorBoard and in printed lines"):
        play(["acc 91.0"], "acc", decision=first)


def test_the_pattern_for_trackers_has_each_spelling_of_a_name():
    names = ["val/acc", "Val Acc", "acc", "F1(a)", "val_acc_5", "best_acc"]
    pattern = wanted_pattern(["val_acc", "f1(a)"])
    assert [name for name in names if re.fullmatch(pattern, name, re.I)] == names[:4]


@pytest.mark.parametrize(
    ("line", "scores"), [("acc: [60.]", [60]), ("acc=[[ 1.5e-01]]", [0.15]), ("acc [3] 0.5", [])]
)
def test_an_array_of_one_number_is_that_number(line, scores):
    assert read(f"{line}\nacc: [1. 2.]\nacc=7.0", "acc").scores == [*scores, 7]


def follow(path, versions, earlier=None):
    """Return the curve of `acc`, once the file has been each of these in turn."""
    files, curve, stored = MetricsFiles(str(path), bool, ["acc"]), CurveBuilder(["acc"]), []
    if earlier:
        path.write_bytes(earlier)
        for record in files.read_earlier():
            curve.add_record(record)
    for version in [*versions, None]:
        if version is not None:
            path.write_bytes(version)
        for name, is_void, records in files.read(has_ended=version is None):
            if is_void:
                curve.forget_file(name)
            for record in records:
                curve.add_record(record)
        for report in curve.new_reports(has_ended=version is None):
            stored[report.sequence :] = [report.value["acc"]]
    assert repr(curve.final_result()[0]["acc"]) == repr(stored[-1])
    return stored


FILES = [
    b"epoch,acc,note\r\n1,0.25,a\r\n2,,b\r\n3,0.125,c\r\n",
    b"\xef\xbb\xbf  acc\t epoch\n  25%\t1\ntensor(0.125)\t2",
    b'# Made by a logger\n\nacc,top1\n0.25,1\nacc,top1\n"tensor(0.125, device=0)",2\n',
    b"epoch,acc\n1,0.25\nepoch,loss,acc\n2,9,0.125\n",
    b"Run 3, today\n\nacc;note\n0.25;a\n;\n0.125;b\n",
    b'Run 3\n{"acc": 0.25}\n{"acc": 0.125}\n',
    b"epoch;acc\n1;0,25\n2;0,125\n",
    b"split,acc\ntrain,0.9\nval,0.25\ntrain,0.9\nval,0.125\n",
    b'{"acc": 0.25}\n\n{"loss": 1}\n{"acc": 0.125, "tags": [1]}',
    b'[\n {"acc": 0.25},\n {"acc": 0.125}\n]\n',
]


@given(st.sampled_from(FILES), st.lists(st.integers(0, 70)))
def test_a_file_gives_its_rows_once_however_it_is_written(tmp_path_factory, content, lengths):
    versions = [*(content[:length] for length in lengths), content]
    assert follow(tmp_path_factory.getbasetemp() / "m.txt", versions) == [0.25, 0.125]


@pytest.mark.parametrize(
    ("versions", "curve"),
    [
        ([b"acc\n1\n", b"acc,loss\n1,\n2,5\n"], [1, 2]),
        ([b'{"acc": 1}\n', b'{"acc": 20}\n'], [20]),
        ([b'{\n "train": {"acc": 9},\n "acc": 3\n}\n'], [3]),
    ],
)
def test_a_file_that_is_written_anew_replaces_its_rows(tmp_path, versions, curve):
    assert follow(tmp_path / "m.txt", versions) == curve


@pytest.mark.parametrize(
    ("content", "curve"),
    [
        (b"epoch,acc,lr\n0,1,9\n1,2,9\n2,,9\n3,,9\n", [1, 2, math.nan]),
        (b"epoch,acc\n0,\n1,\n", [math.nan]),
        (b'{"epoch": 0, "acc": 1}\n{"epoch": 1, "acc": null}\n', [1, math.nan]),
        (b"epoch,acc\n0,1\n1,\n2,2\n3,\n", [1, 2]),  # it validates every other epoch
        (b"epoch,acc,top1\n0,1,\n1,2,\n2,,5\n", [1, 2]),  # a test follows
        (b"epoch,acc,seconds\n0,1,9\ntotal,,9\n", [1]),
    ],
)
def test_a_score_that_turns_blank_has_diverged(tmp_path, content, curve):
    assert follow(tmp_path / "m.txt", [content]) == pytest.approx(curve, nan_ok=True)


@pytest.mark.parametrize(("added", "curve"), [(b"3,7\n", [5, 6, 7]), (b"1,2\n2,3\n", [2, 3])])
def test_a_retry_keeps_its_earlier_rows_unless_it_starts_over(tmp_path, added, curve):
    earlier = b"epoch,acc\n1,5\n2,6\n"
    assert follow(tmp_path / "m.csv", [earlier + added], earlier) == curve


@pytest.mark.parametrize(
    "content",
    [
        b"epoch,acc\n1,0.5\n2,9,0.75\n",
        b"acc,epoch\n0.25,1\n0.7",
        b'{"acc": 0.5}\n{"acc": nan}\n',
        b'{"acc": 0.5}\n{"acc": 0.7',
    ],
)
def test_a_broken_line_is_refused_so_that_no_other_value_passes_for_it(tmp_path, content):
    with pytest.raises(UnclearScore, match="this line of m"):
        follow(tmp_path / "m.txt", [content])


def test_a_file_that_is_never_written_gives_no_score(tmp_path):
    with pytest.raises(NoMetric, match="without writing the file"):
        follow(tmp_path / "m.csv", [])


def test_a_cell_that_is_no_plain_number_is_refused(tmp_path):
    with pytest.raises(UnclearScore, match="acc was logged as '1,234'"):
        follow(tmp_path / "m.csv", [b'acc,day\n0.5,2020-01-02\n"1,234",2020-01-03\n'])
