"""What needs no Slurm: its options in commands and configs."""

import json
import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spies import ECHO
from trialyard.core.errors import InputError
from trialyard.engine.backends.slurm.backend import Job
from trialyard.engine.config.cluster import Slurm, on_cluster, slurm_of
from trialyard.engine.config.files import trial_command


@given(st.text("ab -=,:;&|#$'\"\\(é", max_size=12))
def test_any_option_value_is_found_again_in_the_command(comment):
    slurm = Slurm(shlex.join(["-p", "gpu", f"--comment={comment}"]))
    for command in (
        trial_command("module", ["--", "python", "a.py", "--slurm", "no"], slurm),
        on_cluster("python a.py", slurm),
        on_cluster("module load cuda && ./run.sh", slurm),
    ):
        assert slurm_of(command).arguments == ["-p", "gpu", f"--comment={comment}"]


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("cd src&&A=1 /env/bin/trialyard-exec -u --slurm='-t 5' a.py", "-t 5"),
        ("trialyard-exec --slurm '' a.py", ""),
        ("trialyard-exec a.py --slurm '-t 5'", None),
        ("python a.py --slurm it's", None),
    ],
)
def test_only_the_launchers_own_flag_counts(command, options):
    assert getattr(slurm_of(command), "options", None) == options


@pytest.mark.parametrize(
    ("command", "moved"),
    [
        ("python3 -u a.py > log", "-u a.py > log"),
        ("/other/bin/python a.py", "-- bash -c '/other/bin/python a.py'"),
        ("conda run -n x python a.py", "-- bash -c 'conda run -n x python a.py'"),
    ],
)
def test_a_configs_command_keeps_its_own_python(command, moved):
    assert on_cluster(command, Slurm("-t 5")) == f"trialyard-exec --slurm '-t 5' {moved}"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("gpu", "such as '--partition gpu'"),
        ("--comment 'a", "as one text"),
        (["-t", "5"], "as one text"),
        ("-t 5 --arr=1-3", "cannot have --array"),
        ("-olog", "cannot have --output"),
        ("-M other", "set SLURM_CLUSTERS"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Slurm(options)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "needs sbatch"),
        (["--ray", "head:1"], "not both"),
        (["--gpus", 1], "put a trial's needs into --slurm"),
    ],
)
def test_bad_flags_get_one_message_before_anything_starts(lab, flags, message):
    lab.env["PATH"] = ""
    refused = lab.run("trialyard", "run", lab.config(), "--slurm", "-t 5", *flags, check=False)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert message in refused.stderr
    assert not list(lab.home.glob("nni-experiments/*/db"))


def test_events_are_read_once_and_whole_even_after_a_crash(tmp_path):
    job, read = Job(tmp_path), []
    for piece in (b'\n{"a"', b': 1}\n\n{"torn', b'\n{"b": 2}', b"\n"):
        with (tmp_path / "events").open("ab") as events:
            events.write(piece)
        read.append(job.read())
    assert read == [[], [{"a": 1}], [], [{"b": 2}]]


def test_an_event_that_has_not_arrived_yet_is_not_skipped(tmp_path):
    job, first, second = Job(tmp_path), b'\n{"a": 1}\n', b'\n{"b": 2}\n'
    (tmp_path / "events").write_bytes(bytes(len(first)) + second)
    assert job.read() == []
    (tmp_path / "events").write_bytes(first + second)
    assert job.read() == [{"a": 1}, {"b": 2}]


def test_a_job_that_was_queued_with_version_1_of_its_file_runs(lab):
    stored = Path(__file__).with_name("trial-v1.json").read_text()
    job = lab.write("job/trial.json", stored.replace("@LAB@", str(lab.folder))).parent
    lab.write("job/stop", "")
    lab.write("trial.py", ECHO)
    lab.run("python", "-m", "trialyard.engine.backends.slurm.job", job)
    *_, final, end = map(json.loads, filter(None, (job / "events").read_text().splitlines()))
    assert json.loads(final["metric"]).items() >= {"type": "FINAL", "value": "7"}.items()
    assert end == {"type": "job_exited", "code": 0}
