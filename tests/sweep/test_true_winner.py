"""A sweep names the true winner, keeps its files, and says when it cannot."""

import contextlib
import csv
import json
import os
import re
import sqlite3
import zipfile
from types import SimpleNamespace

import pytest

from harness import BIN, Lab, free_port, wait_for
from sweeping import latest, sweep, words
from trialyard.report.page import seeds_of
from trialyard.results.code import read_revisions
from trialyard.sweep.search import StoredSweep


def by(lab, name):
    return {trial.parameters[name]: trial for trial in latest(lab).trials}


def test_the_longest_trial_wins_and_a_poor_one_is_stopped_by_its_progress(lab):
    script = """
        import sys, time

        epochs = int(sys.argv[2])
        final = {10: 0.8, 40: 0.9, 20: 0.2}[epochs]
        for epoch in range(1, epochs + 1):
            print(f"train acc=0.99")
            print(f"epoch {epoch}/{epochs} val acc={final * (epoch / epochs) ** 0.3:.4f}")
            time.sleep(600 if (epochs, epoch) == (20, 12) else 0.06)
    """
    lab.write("train.py", script)
    output = sweep(lab, "--maximize acc", "python train.py --epochs 'choice(10,40,20,start=10)'")

    trials = by(lab, "epochs")
    assert (latest(lab).best().score, len(trials[40].curve), trials[40].progress) == (0.9, 40, 1)
    assert trials[20].status == "EARLY_STOPPED"
    assert trials[20].progress == len(trials[20].curve) / 20
    assert "gave 10 points of acc, from lines like this one:\n  | epoch 10/10 val" in output.stdout
    assert all(
        not (trial.folder / "trial.stderr").read_text() for trial in [trials[10], trials[40]]
    )


def test_a_history_that_is_printed_at_the_end_stops_no_trial(lab):
    script = """
        import sys, time

        final = float(sys.argv[1])
        curve = [final * (epoch / 9) ** (0.1 if final < 0.8 else 6) for epoch in range(1, 10)]
        print("\\\\n".join(f"epoch {n}/9 top1: {x}" for n, x in enumerate(curve, 1)))
        time.sleep(0.5)
    """.replace("\\\\n", "\\n")
    lab.write("train.py", script)
    sweep(lab, "--maximize top1", "python train.py 'choice(0.7,0.9,start=0.7)'")
    assert [trial.status for trial in latest(lab).trials] == ["SUCCEEDED"] * 2
    assert latest(lab).best().score == 0.9


def test_a_script_that_prints_many_scores_does_not_wait_for_their_reports(lab):
    script = """
        import os, sqlite3

        print("".join(f"acc={n} {'.' * 10_000}\\n" for n in range(300)))  # more than a pipe holds
        database = sqlite3.connect(os.path.expanduser("~/nni-experiments/_latest/db/nni.sqlite"))
        print("stored:", *database.execute("select count(*) from MetricData").fetchone())
    """
    lab.write("train.py", script)
    sweep(lab, "--maximize acc", "python train.py 'choice(1)'")
    assert latest(lab).best().curve == list(range(300))
    assert latest(lab).best().metrics["stored"] < 150


def test_the_end_says_if_the_best_value_would_name_another_winner(lab):
    lab.write("train.sh", 'for x in $1; do echo "val loss $x"; done')
    command = "sh train.sh 'choice(2 1 1.6, 2 1.8 1.5)'"
    output = sweep(lab, "--minimize val_loss --no-early-stopping", command).stdout
    assert latest(lab).best().score == 1.5
    assert re.search(r"With --score best, trial \d would win, which reached 1 ", output)
    assert not latest(lab).config.get("assessor")
    assert "would win" not in sweep(lab, "--minimize val_loss --score best", command).stdout
    assert latest(lab).best().score == 1


def test_an_unclear_score_stops_the_search_after_its_first_trial(lab):
    lab.write("train.sh", "echo teacher loss=$1; echo student loss=9$1; echo teacher loss=0.$1")
    output = sweep(lab, "--minimize loss", "sh train.sh 'int(1,9)'", check=False)
    assert (output.returncode, len(latest(lab).trials)) == (1, 1)
    assert re.search(r"\| student loss=9\d\n +Select it with --pattern", output.stderr)


SAVING = """
    import os, pathlib, sys, time, torch

    score, out, arrived = float(sys.argv[1]), pathlib.Path(sys.argv[2]), pathlib.Path(sys.argv[3])
    assert pathlib.Path("../data/rows.txt").read_text() == "rows"
    assert torch.load("model.pt") == "mine" and os.listdir(out) == ["old.txt"]
    torch.save(score, "model.pt")
    torch.save(score, out / "best.ckpt")
    pathlib.Path(__file__).resolve().with_name("beside.txt").write_text(str(score))
    os.remove("notes.txt")
    (arrived / str(score)).touch()
    while len(os.listdir(arrived)) < 2:  # so that two trials have saved before one loads
        time.sleep(0.01)
    print("acc", torch.load(out / "best.ckpt"))
"""


@pytest.fixture(scope="module")
def saving(tmp_path_factory):
    """A sweep whose trials save, load and delete files at the same paths, two at a time."""
    with contextlib.closing(Lab(tmp_path_factory.mktemp("saving"))) as lab:
        import torch

        project = lab.write("project/train.py", SAVING).parent
        for name in ("project/notes.txt", "project/out/old.txt", "data/rows.txt", "arrived/.keep"):
            lab.write(name, "rows")
        (lab.folder / "arrived/.keep").unlink()
        torch.save("mine", project / "model.pt")
        before = {path: path.read_bytes() for path in project.rglob("*") if path.is_file()}

        command = f"python train.py 'choice(1,2,3,4,5)' {project}/out {lab.folder}/arrived"
        sweep(lab, "--maximize acc --jobs 2", command, cwd=project)

        trials = by(lab, "arg2")
        yield SimpleNamespace(lab=lab, project=project, before=before, trials=trials)


def test_the_users_files_stay_as_they_were(saving):
    project, before = saving.project, saving.before
    assert {path: path.read_bytes() for path in project.rglob("*") if path.is_file()} == before


def test_each_trial_loads_its_own_checkpoint(saving):
    trials = saving.trials
    assert {x: trial.score for x, trial in trials.items()} == {x: x for x in range(1, 6)}


def test_only_the_best_trials_keep_files(saving):
    lab, trials = saving.lab, saving.trials
    assert {x for x, trial in trials.items() if (trial.folder / "output").exists()} == {3, 4, 5}
    assert not (latest(lab).folder / "working-copies").exists()


def test_export_gives_the_winners_files(saving):
    lab = saving.lab
    import torch

    exported = lab.run("trialyard", "export", "-o", "best").stdout
    assert "to best: beside.txt, model.pt, out/best.ckpt" in exported
    assert torch.load(lab.folder / "best/model.pt") == 5


@pytest.mark.parametrize(
    ("path", "remedy"),
    [
        ("{outside}/best.pt", "Give --keep the value '{trial_dir}/best.pt'"),
        ("large.csv", "Give --keep the value '{trial_dir}/large.csv'"),
    ],
)
def test_a_file_that_cannot_be_copied_is_not_overwritten(lab, path, remedy):
    project = lab.write("project/save.sh", 'echo lost > "$3"; echo acc=$1').parent
    path = path.format(outside=lab.folder)
    (project / path).write_text("mine")
    os.truncate(project / path, 20 << 20)
    command = f"sh save.sh 'int(1,9)' --keep {path}"
    output = sweep(lab, "--maximize acc", command, cwd=project, check=False)
    assert (output.returncode, remedy in output.stderr) == (1, True), output.stderr
    assert (project / path).read_bytes()[:4] == b"mine"


def test_a_shell_script_given_by_its_whole_path_runs_in_the_copy(lab):
    text = '#!/bin/sh\ncd "$(dirname "$0")"; echo $1 > model.pt; echo acc=$1'
    (script := lab.write("project/run.sh", text)).chmod(0o755)
    sweep(lab, "--maximize acc", f"{script} 'int(1,2)'", cwd=script.parent)
    assert os.listdir(script.parent) == ["run.sh"]
    assert (latest(lab).best().folder / "output/model.pt").read_text() == "2\n"

    # A killed sweep leaves its copies, whose links lead to files that are not the experiment's.
    (copies := latest(lab).folder / "working-copies").mkdir()
    (copies / "private.txt").symlink_to(lab.write("private.txt", "mine"))
    lab.run("nnictl", "experiment", "save", latest(lab).id)
    with zipfile.ZipFile(next(lab.folder.glob("*.zip"))) as archive:
        names = {os.path.basename(name) for name in archive.namelist()}
    assert names & {"model.pt", "private.txt"} == {"model.pt"}


def test_a_new_model_at_a_path_that_the_script_names_stops_the_search(lab):
    script = f"import sys\nopen('{lab.folder}/best.pt', 'w').close()\nprint('acc', sys.argv[1])"
    project = lab.write("project/train.py", script).parent
    output = sweep(lab, "--maximize acc", "python train.py 'int(1,9)'", cwd=project, check=False)
    assert (output.returncode, f"writes to {lab.folder}/best.pt" in output.stderr) == (1, True)


WAITING = """
    import os, sys, time
    from scale import SCALE

    while os.environ["NNI_TRIAL_SEQ_ID"] == "1" and not os.path.exists(sys.argv[2]):
        open(sys.argv[2] + ".waits", "w").close()
        time.sleep(0.02)
    print("acc", SCALE * int(sys.argv[1]))
"""


@pytest.mark.parametrize("change", ["edited", "deleted"])
def test_changed_code_stops_the_search_and_a_resume_marks_the_older_trials(lab, change):
    script, _ = lab.write("project/train.py", WAITING), lab.write("project/scale.py", "SCALE = 1")
    command = f"python train.py 'int(1,4)' {lab.folder}/go"
    running = lab.spawn("trialyard", *words("--maximize acc", command), cwd=script.parent)
    wait_for((lab.folder / "go.waits").exists)
    lab.write("project/scale.py", "SCALE = 10") if change == "edited" else script.unlink()
    lab.write("go", "")
    _, error = running.communicate()
    assert running.returncode == 1
    assert ("scale.py was edited" if change == "edited" else "there is no script") in error
    assert sum(trial.succeeded for trial in latest(lab).trials) == 2

    lab.write("project/train.py", WAITING)
    resumed = lab.run("trialyard", "resume", "--port", free_port()).stdout
    experiment, is_edited = latest(lab), change == "edited"
    assert [trial.succeeded for trial in experiment.trials] == [True] * 4
    older = {trial.id for trial in experiment.trials[:2] if is_edited}
    assert experiment.with_older_code() == older
    assert ("2 trials ran older code" in resumed) == is_edited
    assert lab.run("trialyard", "results").stdout.count(" older ") == len(older)
    as_json = json.loads(lab.run("trialyard", "results", "--format", "json").stdout)
    as_csv = csv.DictReader(lab.run("trialyard", "results", "--format", "csv").stdout.splitlines())
    for rows in (as_json, as_csv):
        assert {row["id"] for row in rows if row.get("code") == "older"} == older
    lab.run("trialyard", "report", "-o", "report.html")
    assert (lab.folder / "report.html").read_text().count('"older"') == len(older)


def test_a_trial_that_times_out_says_so_and_keeps_a_model_that_none_beats(lab):
    lab.write("train.sh", "echo $1 > model.pt; echo acc=0.$1; [ $1 != 9 ] || sleep 600")
    output = sweep(lab, "--maximize acc --timeout 3s", "sh train.sh 'choice(9,2,3,4,5,start=9)'")
    hung = by(lab, "arg2")[9]
    assert (hung.status_word, hung.score, latest(lab).best().score) == ("timed out", 0.9, 0.5)
    assert "trial 0 timed out: 0.9" in output.stdout
    assert "had reached 0.9 when it timed out" in output.stdout
    assert "would win" not in output.stdout
    rows = json.loads(lab.run("trialyard", "results", "--format", "json").stdout)
    assert [row["number"] for row in rows if row["timed_out"]] == [0]
    lab.run("trialyard", "export", "--trial", 0, "-o", "kept")
    assert (lab.folder / "kept/model.pt").read_text() == "9\n"

    # Version 2 of an ending had only the message.
    with sqlite3.connect(latest(lab).folder / "db/nni.sqlite") as database:
        database.execute("update TrialJobEvent set data = json_remove(data, '$.ending.timedOut')")
    assert [trial.number for trial in latest(lab).trials if trial.ending.timed_out] == [0]


@pytest.mark.slow
def test_a_trial_that_is_silent_far_longer_than_the_others_is_named(lab):
    lab.write("train.sh", "[ $1 = 1 ] || sleep 600; echo acc=$1")
    running = lab.spawn("trialyard", *words("--maximize acc", "sh train.sh 'int(1,2,start=1)'"))
    line = next(line for line in running.stdout if "silent" in line)
    assert ("trial 1 has been silent for" in line, "left" in line) == (True, False)
    running.terminate()
    running.communicate()


@pytest.mark.slow
def test_ranks_that_print_their_own_scores_are_refused(lab):
    lab.write("train.py", "import os, sys\nprint('acc', sys.argv[1] + os.environ[sys.argv[2]])")
    launcher = f"{BIN}/torchrun --master-addr 127.0.0.1 --master-port {free_port()}"
    command = f"{launcher} --nproc-per-node 2 train.py 'choice(0.5)'"
    refused = sweep(lab, "--maximize acc", f"{command} RANK", check=False)
    assert (refused.returncode, "each rank prints its own acc" in refused.stderr) == (1, True)
    sweep(lab, "--maximize acc", f"{command} WORLD_SIZE")
    assert latest(lab).best().curve == [0.52]


def test_a_repeat_and_a_report_have_the_seed_that_the_trial_had(lab):
    lab.write("train.sh", "echo acc=$1 seed_used=$2")
    sweep(lab, "--maximize acc --seed 7", "sh train.sh 'int(1,2,start=1)' {seed}")
    searches = [latest(lab)]
    lab.run("trialyard", "rerun", "--top", 2, "--seeds", 2, "--port", free_port())
    for whose, experiment in [("Best trial's", *searches), ("Typical run's", latest(lab))]:
        for trial in experiment.trials:
            seed = f"{trial.metrics['seed_used']:.0f}"
            assert StoredSweep.of(experiment).line_of(trial).split()[-1] == seed
            assert seeds_of(experiment, trial, None)[f"{whose} seed"] == seed


def test_version_1_of_the_codes_revisions_opens(tmp_path):
    (tmp_path / "code.json").write_text(
        '{"version": 1, "revisions": [{"since": 5.0, "files": {"/gone/a.py": [3, 9, "ab"]}, '
        '"places": ["/data"], "function": ""}]}'
    )
    [revision] = read_revisions(tmp_path)
    assert (revision.places, revision.first_change()) == (["/data"], "/gone/a.py was deleted")
