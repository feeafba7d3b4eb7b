"""Which of a program's lines give its score, and which tell its progress."""

import re
import shlex

import pytest

from sweep_output import read
from trialyard.sweep import NoMetric, UnclearScore
from trialyard.sweep.output.curve import Scorer
from trialyard.sweep.output.series import ScoreDecision

SCORES = [0.5, 0.75, 0.625]


def epochs(*forms, first=1):
    lines = (form.format(e=e, x=x) for e, x in enumerate(SCORES, first) for form in forms)
    return "".join(f"{line}\n" for line in lines)


STYLES = {
    "splits": ("acc", epochs("val loss: 0.4 acc: {x}", "train loss: 0.1 acc: 0.99")),
    "headings": ("acc", epochs("-- Validation {e} --", "acc: {x}", "Training...", "acc: 0.99")),
    "one line": ("acc", epochs("train acc 0.99, val acc {x}")),
    "test set": ("loss", epochs("Train Epoch: {e} [32/64] Loss: 9.5", "=> Test set loss: {x}")),
    "test at the end": ("acc", epochs("Valid: acc {x}") + "Test: acc 0.1"),
    "batches": (
        "top1",
        epochs(
            "Test: [ 0/4] top1: 0.0 (0.0)",
            "Test: [ 2/4] top1: 1.0 (0.3)",
            "Test: [ 4/4] top1: 0.1 ({x})",
        ),
    ),
    "a summary": ("top1", epochs("Test: [0/9] top1 0.1", "Test: [5/9] top1 0.2", " * top1 {x}")),
    "no last batch": ("loss", epochs("step 10/99 loss 7.5", "step 90/99 loss {x}")),
    "keras": (
        "val_loss",
        epochs(
            "Epoch {e}/3",
            " 1/8 ━ 2s 300ms/step - loss: 3.0\r8/8 ━ 1s {e}ms/step - loss: 1.0 - val_loss: {x}",
            "Epoch {e}: val_loss improved from 9.0 to {x}, saving model to best.keras",
        ),
    ),
    "echoes": (
        "val_acc",
        epochs("epoch {e} val_acc={x}") + "Saved, val_acc 0.75\nFinal val_acc: 0.62",
    ),
    "settings first": ("acc", "Namespace(acc=0, lr=0.1)\n" + epochs("epoch {e} acc={x}")),
    "a date": ("acc", "Sat Jan 2 acc=0.5\nSun Jan 3 acc=0.75\nMon Feb 1 acc=0.625"),
    "a split after it": ("acc", epochs("acc: {x} (val)", "acc: 99% (train)")),
    "a mean rank": ("mrr", epochs("mean rank: {e}0, mrr: {x}, rank={e}.5")),
    "the bare name": ("loss", epochs("loss {x}, val loss 9.5")),
    "equal ranks": ("acc", epochs("[default1]:acc={x}", "[default0]:acc={x}")),
}


@pytest.mark.parametrize("style", STYLES)
def test_the_curve_has_one_kind_of_line_and_only_that_can_stop_a_trial(style):
    name, output = STYLES[style]
    first = read(output, name)
    assert (first.scores, first.result["default"], first.judged) == (SCORES, 0.625, [])
    later = read(output, name, decision=first.decision)
    assert later.scores == SCORES
    assert later.judged in (SCORES, SCORES[:-1])


def test_a_line_from_before_the_loop_loses_to_its_progress_bar():
    bars = "".join(f"\r {n}0%|#| {n}/9 [9it/s, acc=0.{n}]" for n in (1, 2, 2, 8))
    assert read(f"loaded, acc=0.05\n{bars}\n", "acc").scores == [0.1, 0.2, 0.8]


@pytest.mark.parametrize(
    "forms",
    [
        ("iter {e}: loss {e}.5", "Val: size 3 loss {x}"),
        ("Test: [4/4] loss: 0.3 ({x})", "Test (EMA): [4/4] loss: 0.2 ({e}.5)"),
        ("Epoch: [{e}][4/4] loss 7.5 ( {x}) loss@5 9.5 (9.5)", " * loss {e}.5 loss@5 9.5"),
        ("step {e} loss: {x}, loss: {e}.5",),
        ("teacher, loss={x}", "student, loss={e}.5"),
        ("loss={e}.5", "after distilling: loss={x}"),
    ],
)
def test_several_kinds_are_refused_with_what_selects_each(forms):
    output = epochs(*forms)
    with pytest.raises(UnclearScore, match="2 kinds of line give loss") as caught:
        read(output, "loss")
    curves = []
    for selector in re.findall("Select it with (.*)", str(caught.value)):
        *_, flag, text = shlex.split(selector)
        found = read(output, "loss", pattern=text) if flag == "--pattern" else read(output, text)
        curves.append(found.scores)
    assert sorted(curves) == [SCORES, [1.5, 2.5, 3.5]]


def test_the_loss_of_a_batch_does_not_go_before_the_validation_loss():
    output = epochs("iter {e}0: loss 9.5", "iter {e}5: loss 8.5", "step {e}: val loss {x}")
    with pytest.raises(UnclearScore, match="Select it with the name 'val loss'"):
        read(output, "loss")


def test_the_mean_of_folds_is_the_score_though_it_equals_one_of_them():
    assert read(epochs("Fold {e} auc: {x}") + "CV auc: 0.75", "auc").scores == [0.75]
    with pytest.raises(UnclearScore, match="2 kinds of line"):
        read(epochs("seed {e} auc: {x}") + "Mean auc: 0.75", "auc")


def test_an_offered_pattern_keeps_the_digits_of_a_name():
    output = epochs("teacher: Acc@5 99.0 Acc@1 {x}", "student: Acc@1 {e}.5 Acc@5 98.0")
    with pytest.raises(UnclearScore) as caught:
        read(output, "Acc@1")
    patterns = re.findall("--pattern '(.*)'", str(caught.value))
    assert [read(output, "Acc@1", pattern=one).scores for one in patterns] == [
        SCORES,
        [1.5, 2.5, 3.5],
    ]


def test_a_bar_that_only_the_first_trial_shows_does_not_hide_the_progress():
    output = epochs("\r9%|#| {e}0/30 [9it/s]", "acc={x}")
    first = read(f"Map: 100%|#| 500/500 [9it/s]\n{output}", "acc").decision
    assert read(output, "acc", decision=first).shares == THIRDS


def test_every_name_that_is_offered_works():
    output = """
        Train Epoch: 1 Loss: 3.5
        ====> Test set loss: 4.5
        step 5: train acc 0.25, val acc 0.75
        {"eval": {"f1": 0.5}}
    """
    with pytest.raises(NoMetric) as caught:
        read(output, "missing")
    names = str(caught.value).partition("it printed ")[2].split(", ")
    assert {name: read(output, name).result["default"] for name in names} == {
        "Train Epoch": 1,
        "Train Loss": 3.5,
        "Test set loss": 4.5,
        "train acc": 0.25,
        "val acc": 0.75,
        "eval.f1": 0.5,
    }


@pytest.mark.parametrize(
    ("output", "options", "problem"),
    [
        ("size=3MB\nsize=2s", {}, "units that cannot be converted"),
        ("size=1,234", {}, "may be a decimal mark"),
        ("wandb: size 0.0", {}, "rounded the digits away"),
        ("wandb: size 2e-05", {}, "rounded the digits away"),
        ("[rank 0] size=1\n[rank 1] size=2", {}, "each rank prints its own size"),
        ("epoch 1 size=1\nepoch 1 size=2", {"is_distributed": True}, "each rank prints"),
        ("size=1 done=40", {"progress": "done"}, "must be a share from 0 to 1"),
    ],
)
def test_what_cannot_be_read_truly_is_refused(output, options, problem):
    with pytest.raises(UnclearScore, match=problem):
        read(output, "size", **options)


def test_a_later_trial_must_keep_the_first_ones_unit_and_split():
    first = read("val: size=850ms", "size").decision
    assert read("val: size=1.2s", "size", decision=first).result["size"] == 1.2
    with pytest.raises(UnclearScore, match="units that cannot be converted"):
        read("val: size=3", "size", decision=first)
    with pytest.raises(UnclearScore, match="different kinds of line"):
        read("train: size=3s", "size", decision=first)


THIRDS = pytest.approx([1 / 3, 2 / 3, 1])


@pytest.mark.parametrize(
    ("output", "options", "shares"),
    [
        (epochs("epoch {e}/3 acc={x}"), {}, THIRDS),
        (epochs("Epoch [{e}/3], batch 1/2", "Epoch [{e}/3], batch 2/2", "acc={x}"), {}, THIRDS),
        (epochs("Epoch {e}/2", "acc={x}", first=0), {}, THIRDS),
        (epochs("Epoch {e} of 3", "acc={x}", first=0), {}, THIRDS),
        (
            epochs("\r9%|#| {e}0/30 [9it/s]\r0%| | 0/2 [?it/s]\r9%|#| 2/2 [9it/s]", "acc={x}"),
            {},
            THIRDS,
        ),
        (epochs("acc={x} done=0.{e}"), {"progress": "done"}, [0.1, 0.2, 0.3]),
        ("100%|#| 9/9 [9it/s]\n" + epochs("acc={x} correct: {e}/3"), {}, [None] * 3),
        (epochs("fold {e}", "epoch 1/2", "epoch 2/2", "acc={x}"), {}, [None] * 3),
    ],
)
def test_progress_comes_from_a_counter_that_keeps_pace_with_the_curve(output, options, shares):
    first = read(output, "acc", **options).decision
    assert read(output, "acc", decision=first, **options).shares == shares


@pytest.mark.parametrize(
    ("rule", "direction", "score", "epoch"),
    [
        ("last", "maximize", 0.625, 3),
        ("best", "maximize", 0.75, 2),
        ("best", "minimize", 0.5, 1),
        ("mean:2", "maximize", 0.6875, 3),
    ],
)
def test_which_value_is_the_result(rule, direction, score, epoch):
    scorer = Scorer("acc", rule, direction)
    result = read(epochs("epoch={e} acc={x}") + "size=7", "acc", scorer=scorer).result
    assert result == {"default": score, "acc": score, "epoch": epoch, "size": 7}


def test_version_1_of_a_decision_opens(tmp_path):
    (tmp_path / "score.json").write_text(
        '{"version": 1, "metric": "acc", "source": "LINE", "kind": ["epoch acc", "", false], '
        '"is_loop": false, "dimension": "", "clock": ["epoch 1", 0, 0], "tells_progress": true, '
        '"line": "epoch 3/3 acc=0.625", "points": 3, "code": 0}'
    )
    assert ScoreDecision.read(tmp_path) == read(epochs("epoch {e}/3 acc={x}"), "acc").decision
