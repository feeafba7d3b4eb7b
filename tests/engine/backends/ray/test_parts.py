"""What needs no cluster: flags, shipping, sending outputs back, and dropping repeated reports."""

import io
import json
import os
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from trialyard.core.errors import InputError
from trialyard.engine.backends.ray import node_files, uploads
from trialyard.engine.backends.ray.node_files import Outputs
from trialyard.engine.backends.ray.receiver import Curve, Receiver
from trialyard.engine.backends.ray.transfer import BATCH_BYTES, batches, walk, write_batch
from trialyard.engine.backends.ray.uploads import Input, Uploads
from trialyard.engine.config.cluster import Cluster, on_cluster, split_flags
from trialyard.engine.config.loading import load_config


def test_flags_end_where_the_script_begins():
    words = ["-u", "--gpus=0.25", "--ray", "[::1]:6379", "--cpus", "2", "-m", "a", "--cpus", "9"]
    cluster, rest = split_flags(words)
    assert (cluster.host, cluster.port, cluster.cpus, cluster.gpus) == ("::1", 6379, 2, 0.25)
    assert rest == ["-u", "-m", "a", "--cpus", "9"]


@pytest.mark.parametrize(
    ("cpus", "gpus", "capacity"), [(1, 0, 11), (0.1, 0, 110), (9, 0, 0), (1, 0.4, 6), (1, 2, 1)]
)
def test_capacity_is_counted_as_ray_places_trials(cpus, gpus, capacity):
    assert Cluster("head:1", cpus, gpus).capacity([(0, 0), (3, 0), (8, 3)]) == capacity


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ray", "--ray needs a value"),
        ("--ray head:6379", "usage:"),
        ("--ray head:6379 -c pass", "usage:"),
        ("--ray a.py", "HOST:PORT"),
        ("--ray http://head:8265 a.py", "HOST:PORT"),
        ("--ray head:99999 a.py", "HOST:PORT"),
        ("--cpus 2 a.py", "add --ray"),
        ("--ray head:1 --cpus two a.py", "--cpus must be a number"),
        ("--ray head:1 --cpus 0 a.py", "above 0"),
        ("--ray head:1 --cpus nan a.py", "above 0"),
        ("--ray head:1 --gpus 1.5 a.py", "whole number or a share"),
        ("--ray head:1 --gpus -1 a.py", "whole number or a share"),
    ],
)
def test_bad_flags_get_one_message(lab, flags, message):
    result = lab.run("trialyard-exec", *flags.split(), check=False)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr


def test_neither_the_proxy_nor_the_help_loads_ray(lab):
    lab.env["PYTHONPROFILEIMPORTTIME"] = "1"
    for command in (["trialyard-exec", "--ray", "x"], ["trialyard", "run", "--help"]):
        lines = lab.run(*command, check=False).stderr.splitlines()
        imported = {line.split("|")[-1].strip() for line in lines}
        assert "trialyard.core.errors" in imported
        assert not imported & {"ray", "psutil", "nni"}


@pytest.mark.parametrize(
    ("command", "rewritten"),
    [
        ("trialyard-exec a.py --x 1", "{} a.py --x 1"),
        ("cd src && A=1 /usr/bin/python3.11 -u a.py", "cd src && A=1 {} -u a.py"),
        ("python a.py --language=python ", "{} a.py --language=python "),
    ],
)
def test_a_configs_command_moves_to_the_cluster(command, rewritten):
    launcher = "trialyard-exec --ray head:1 --gpus 0.5"
    assert on_cluster(command, Cluster("head:1", gpus=0.5)) == rewritten.format(launcher)


@pytest.mark.parametrize(
    "command", ["bash a.sh", "python a.py && python b.py", "trialyard-exec --ray b:1 a.py"]
)
def test_a_command_that_cannot_move_is_refused(command):
    with pytest.raises(InputError, match="trialCommand"):
        on_cluster(command, Cluster("head:1"))


def packed(lab, *command):
    sent = Uploads(lab.folder / "code")
    sent.pack(list(command), lab.folder / "code.zip")
    names = zipfile.ZipFile(lab.folder / "code.zip").namelist()
    return sent, sorted(name.partition("/")[2] for name in names[2:])


def test_arguments_that_name_data_travel_with_the_code_or_beside_it(lab, monkeypatch):
    monkeypatch.setattr(uploads, "LARGE_BYTES", 10)
    for name in ("code/a.py", "code/small.yml", "code/.git/HEAD", "far.csv"):
        lab.write(name, "")
    lab.write("code/large/rows.csv", "x" * 11)
    code = lab.folder / "code"
    kept = ["small.yml", "--out=missing", "/", "/dev/null", ".", "--lr=0.1", "", "x" * 5000]
    command = [str(code / "a.py"), f"--in={code}/small.yml", "large", "data=../far.csv", *kept]
    sent, names = packed(lab, *command)
    assert names == ["a.py", "small.yml"]
    script, small, large, far, *rest = sent.for_node(command)
    assert (script, small, rest) == ("./a.py", "--in=./small.yml", kept)
    assert (large.prefix, sent.files[large.digest]) == ("", (code, ["large/rows.csv"]))
    assert (far.prefix, sent.files[far.digest]) == ("data=", (lab.folder, ["far.csv"]))
    with pytest.raises(InputError, match="outside the code folder"):
        sent.for_node(["../far.csv"])


def test_credentials_and_links_out_of_the_folder_stay_behind(lab):
    secrets = ".env .env.local .ssh/id_rsa .aws/credentials sub/.netrc sub/prod.env tls.pem "
    secrets += ".local/state hf_token.txt"
    code = "a.py .env.example secrets.py data/rows.csv data/added_tokens.json .hydra/a.yml"
    for name in (*secrets.split(), *code.split(), "../far/rows.csv"):
        lab.write(f"code/{name}", "made-up")
    lab.write("code/.gitignore", ".local\nhf_token.txt\ndata/\n")
    links = {"far": "../far", "far.csv": "../far/rows.csv", "key": ".ssh/id_rsa", "b.py": "a.py"}
    for name, target in links.items():
        (lab.folder / "code" / name).symlink_to(target)

    sent, names = packed(lab, "a.py")
    assert {name for name in names if name[-1] != "/"} == {*code.split(), ".gitignore", "b.py"}
    assert {".env", ".ssh/", "far/", "key"} < set(sent.left_behind)
    lab.write("code/.nniignore", "!.env\n!far")
    assert set(packed(lab, "a.py")[1]) - set(names) == {
        ".nniignore",
        ".env",
        "far/",
        "far/rows.csv",
    }


def test_named_data_travels_without_credentials_and_never_in_part(lab):
    for name in ("code/a.py", "code/small/a.csv", "far/rows.csv", "far/.aws/config", "other.csv"):
        lab.write(name, "made-up")
    (lab.folder / "code/linked").symlink_to("../far")
    (lab.folder / "code/small/b.csv").symlink_to(lab.folder / "other.csv")

    sent = packed(lab, "a.py", "linked", "small")[0]
    [_, linked] = sent.for_node(["a.py", "linked"])
    assert sent.files[linked.digest][1] == ["linked/rows.csv"]
    with pytest.raises(InputError, match=r"small/b\.csv is a link out of"):
        sent.for_node(["a.py", "small"])


def test_too_much_code_or_data_is_refused(lab, monkeypatch):
    lab.write("code/a.py", "pass")
    lab.write("far.csv", "1,2,3")
    monkeypatch.setattr(uploads, "MAX_DATA_BYTES", 4)
    with pytest.raises(InputError, match=r"far\.csv is too large"):
        packed(lab, "a.py")[0].for_node(["a.py", "../far.csv"])
    monkeypatch.setattr(uploads, "MAX_CODE_BYTES", 3)
    with pytest.raises(InputError, match=r"at a\.py; list .* in \.nniignore"):
        packed(lab, "a.py")


def test_data_on_a_shared_disk_is_not_copied(lab, monkeypatch):
    monkeypatch.setenv("TRIALYARD_DATA", str(lab.folder / "cache"))
    lab.write("code/a.py", "")
    rows = lab.write("data/rows.csv", "1")
    [_, wanted] = packed(lab, "a.py")[0].for_node(["a.py", "../data"])
    assert isinstance(wanted, Input)
    assert node_files.local_copy(wanted, ask=None, scratch=lab.folder) == rows.parent


def test_files_cross_whole_in_bounded_batches(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    files = {"empty": b"", "a/b\udcff": os.urandom(2 * BATCH_BYTES + 1), "a/run": b"#!"}
    (source / "a").mkdir(parents=True)
    for name, content in files.items():
        (source / name).write_bytes(content)
    (source / "a/run").chmod(0o755)
    (source / "a/loop").symlink_to(source)
    os.mkfifo(source / "pipe")
    for batch in batches(source, dict(walk(source))):
        assert sum(len(piece[2]) for piece in batch) < 2 * BATCH_BYTES
        write_batch(target, batch)
    assert {name: (target / name).read_bytes() for name, _ in walk(target)} == files
    assert os.access(target / "a/run", os.X_OK)
    with pytest.raises(ValueError, match="no name of a file"):
        write_batch(target, [("../out", 0, b"", 0o600)])


def test_a_checkpoint_is_replaced_at_home_only_by_a_whole_one(tmp_path):
    node, folder = tmp_path / "node", tmp_path / "home"
    node.mkdir()
    home = Receiver(folder, None, io.BytesIO(), io.BytesIO())
    outputs = Outputs(node, lambda method, sent: getattr(home, method)(sent))

    def at_home(**when):
        outputs.send(**when)
        return {name: (folder / name).read_text() for name, _ in walk(folder)}

    (node / "1.pt").write_text("first")
    assert at_home(is_at_rest=True) == {"1.pt": "first"}
    (node / "1.pt").unlink()
    (node / "2.pt").write_text("sec")
    (node / "trial.log").write_text("a")
    assert at_home(is_at_rest=False) == {"1.pt": "first", "trial.log": "a"}
    (node / "2.pt").write_text("second")
    (node / "trial.log").write_text("ab")
    assert at_home(is_at_rest=False) == {"1.pt": "first", "trial.log": "ab"}
    assert at_home(is_at_rest=False) == {"2.pt": "second", "trial.log": "ab"}


@pytest.mark.parametrize(
    ("use", "has_resumed"),
    [
        (lambda path: None, False),
        (Path.stat, False),
        (lambda path: path.write_text("anew"), False),
        (Path.read_text, True),
        (lambda path: (path.read_text(), path.unlink()), True),
        (lambda path: np.memmap(path, mode="r").sum(), True),
    ],
)
def test_a_retry_has_resumed_if_it_read_an_earlier_file(tmp_path, use, has_resumed):
    (saved := tmp_path / "saved").write_text("earlier")
    deliveries = []
    with closing(Outputs(tmp_path, lambda _, sent: deliveries.append(sent))) as outputs:
        use(saved)
        outputs.send(is_at_rest=True)  # which itself reads a file that has changed
        outputs.send({"type": "metric"}, is_at_rest=True)
    assert deliveries[-1].has_resumed == has_resumed


@pytest.mark.parametrize(
    ("has_resumed", "first_number", "again", "news"),
    [
        (False, 0, "xyzde", dict(enumerate("xyzde"))),  # starts over
        (True, 0, "abcde", {3: "d", 4: "e"}),  # replays its checkpoint
        (True, 0, "de", {3: "d", 4: "e"}),  # goes on
        (True, 0, "cde", {3: "d", 4: "e"}),  # had reported an epoch that it had not saved
        (True, 2, "zde", {3: "d", 4: "e"}),  # sets NNI's count
    ],
)
def test_a_retry_goes_on_with_its_curve_or_replaces_it(has_resumed, first_number, again, news):
    def report(values, first=0):
        metrics = (
            {"type": "PERIODICAL", "sequence": number, "value": value}
            for number, value in enumerate(values, first)
        )
        admitted = [curve.admit(json.dumps(metric), has_resumed) for metric in metrics]
        return {one["sequence"]: one["value"] for one in map(json.loads, filter(None, admitted))}

    curve = Curve()
    assert report("abc") == {0: "a", 1: "b", 2: "c"}
    curve.restart()
    assert report(again, first_number) == news


@pytest.mark.parametrize(
    ("words", "message"),
    [("--ray head trial.py", "HOST:PORT"), ("--ray head:1 --cpus 2 gone.py", "no gone.py")],
)
def test_check_reads_the_flags(lab, words, message):
    with pytest.raises(InputError, match=message):
        load_config(lab.config(trialCommand=f"trialyard-exec {words}"))
