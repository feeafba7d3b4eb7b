"""`--config` and `--set`: each trial gets a copy of the file with only its keys changed."""

import json
import re
import subprocess
import textwrap
import tomllib

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from harness import BIN
from sweeping import latest, sweep
from trialyard.core.errors import InputError
from trialyard.sweep.settings_file import SettingsFile

YAML = """\
# A comment stays.
optim:
  lr: 1e-3  # and so does this one
  decay: 0
  betas: [0.9, 0.99]
rate: &rate 0.5
same: *rate
other: *rate
version: "3.10"
amp: yes
epochs: 10
eps: !!float 1e-8
model: !new:my.Model {width: 8}
path: !ref <folder>/a
resume:
linked: ${optim.lr}
layers:
- 64
- {drop: 0.1}
note: |
  two
  lines
a.b: é
"""


def edited(folder, name, text, **assignments):
    (folder / name).write_bytes(text.encode())
    return SettingsFile(folder / name).edited(assignments)


@pytest.mark.parametrize(
    ("key", "value", "old", "new"),
    [
        ("optim.lr", "1e-05", "lr: 1e-3", "lr: 1.0e-05"),
        ("optim.lr", "1", "lr: 1e-3", "lr: 1.0"),
        ("optim.lr", "auto", "lr: 1e-3", 'lr: "auto"'),
        ("optim.decay", "0.01", "decay: 0", "decay: 0.01"),
        ("optim.betas.1", "0.5", "0.99]", "0.5]"),
        ("optim.betas", "[1e-3, 1]", "[0.9, 0.99]", "[0.001, 1]"),
        ("rate", "0.25", "&rate 0.5", "&rate 0.25"),
        ("same", "2", "same: *rate", "same: 2.0"),
        ("version", "3.20", '"3.10"', '"3.20"'),
        ("version", "none", '"3.10"', '"none"'),
        ("version", "null", '"3.10"', "null"),
        ("amp", "False", "amp: yes", "amp: false"),
        ("epochs", "1e3", "epochs: 10", "epochs: 1000"),
        ("eps", "1e-6", "!!float 1e-8", "1.0e-06"),
        ("model.width", "16", "width: 8", "width: 16"),
        ("resume", "a: b #c", "resume:", 'resume: "a: b #c"'),
        ("linked", "0.1", "${optim.lr}", "0.1"),
        ("layers.0", "32", "- 64", "- 32"),
        ("layers", "[1]", "\n- 64\n- {drop: 0.1}", " [1]"),
        ("note", "one", "|\n  two\n  lines", '"one"'),
        ("a.b", "x", "é", '"x"'),
    ],
)
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_only_the_value_changes_in_yaml(tmp_path, key, value, old, new, ending):
    text = edited(tmp_path, "a.yml", YAML.replace("\n", ending), **{key: value})
    assert text == YAML.replace(old, new).replace("\n", ending)


@pytest.mark.parametrize(
    ("assignments", "problem"),
    [
        ({"optim.rl": "1"}, "no such key; did you mean 'optim.lr'"),
        ({"decay": "1"}, "did you mean 'optim.decay'"),
        ({"epochs": "2.5"}, "is the whole number 10, which 2.5 is not"),
        ({"amp": "maybe"}, "is true or false, which 'maybe' is not"),
        ({"layers": "3"}, "is a list"),
        ({"path": "b"}, "has the tag !ref"),
        ({"layers": "[1]", "layers.0": "2"}, "it lies within layers"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(tmp_path, assignments, problem):
    with pytest.raises(InputError, match=problem):
        edited(tmp_path, "a.yaml", YAML, **assignments)


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("a.yaml", "a: [1\nb: 2", "line 2"),
        ("a.yaml", "a: 1\n---\na: 2", "a single document"),
        ("a.yaml", "", "it is empty"),
        ("a.json", '{"a": 1,}', "line 1 column"),
        ("a.toml", "a = = 1", "line 1"),
        ("a.toml", "a = 1", "cannot hold"),
        ("a.ini", "a = 1", "must end in"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, name, text, problem):
    with pytest.raises(InputError, match=problem):
        edited(tmp_path, name, text, a="null")


@pytest.mark.parametrize("key", ["merged.lr", "listed.lr", "same.lr", "lr"])
def test_a_key_that_comes_through_an_alias_is_refused_with_its_place(tmp_path, key):
    text = "base: &b {lr: 0.1}\nmerged: {<<: *b}\nlisted: {<<: [*b]}\nsame: *b\n"
    with pytest.raises(InputError, match=r"through an alias from base\.lr"):
        edited(tmp_path, "a.yaml", text + "<<: *b" * (key == "lr"), **{key: "1"})


def test_a_key_that_a_later_twin_hides_is_refused(tmp_path):
    with pytest.raises(InputError, match="no such key"):
        edited(tmp_path, "a.yaml", "a: {lr: 0.1}\na: {decay: 0}\n", **{"a.lr": "1"})


def test_an_empty_item_of_a_list_takes_a_value(tmp_path):
    assert edited(tmp_path, "a.yaml", "a:\n-\n", **{"a.0": "1"}) == "a:\n- 1\n"


def test_toml_keeps_its_comments_dates_and_types(tmp_path):
    text = 'day = 2020-01-02 # kept\n[optim]\nlr = 0.1 # too\nname = "1"\n[[net]]\nwidth = 8\n'
    changes = {"optim.lr": "1", "optim.name": "2", "net.0.width": "16"}
    new = edited(tmp_path, "a.toml", text, **changes)
    assert new == text.replace("0.1", "1.0").replace('"1"', '"2"').replace("= 8", "= 16")


LEAVES = st.one_of(
    st.booleans(),
    st.integers(-(2**60), 2**60),
    st.floats(allow_nan=False, allow_infinity=False),
    st.text(st.characters(exclude_categories=["Cs"])).map("_{}".format),
)


@given(st.lists(st.tuples(LEAVES, LEAVES), min_size=1, max_size=4), st.booleans())
def test_each_format_reads_back_the_new_value_and_all_others(tmp_path_factory, pairs, is_flow):
    import tomlkit

    folder = tmp_path_factory.getbasetemp()
    old = {"g": {f"k{index}": value for index, (value, _) in enumerate(pairs)}}
    changes = {f"k{n}": new for n, (value, new) in enumerate(pairs) if type(new) is type(value)}
    assignments = {f"g.{key}": str(value) for key, value in changes.items()}
    for name, text, load in [
        ("a.yaml", yaml.safe_dump(old, default_flow_style=is_flow), yaml.safe_load),
        ("a.json", json.dumps(old), json.loads),
        ("a.toml", tomlkit.dumps(old), tomllib.loads),
    ]:
        assert repr(load(edited(folder, name, text, **assignments))) == repr(
            {"g": old["g"] | changes}
        )


SCRIPT = """
    import os, sys, yaml

    path = sys.argv[1] if sys.argv[1:] else "conf/train.yaml"
    config = yaml.safe_load(open(path))
    open(os.path.join(config["out"], "model.pt"), "w").write(repr(config["lr"]))
    print("loss", abs(config["lr"] - 2) + config["epochs"])
"""
CONFIG = "lr: 0.1  # the rate\nepochs: 10\nout: .\n"
SETS = "--config conf/train.yaml --set 'lr=choice(1,2,4)' --set epochs=3 --set out={trial_dir}"


@pytest.mark.parametrize("argument", ["{config}", "conf/train.yaml", ""])
def test_a_sweep_ends_with_the_best_file_and_a_command_that_repeats_it(lab, argument):
    lab.write("train.py", SCRIPT)
    original = lab.write("conf/train.yaml", CONFIG)
    output = sweep(lab, f"--minimize loss --jobs 2 {SETS}", f"python train.py {argument}").stdout

    experiment = latest(lab)
    assert {one.parameters["lr"]: one.score for one in experiment.trials} == {1: 4, 2: 3, 4: 5}
    assert original.read_text() == CONFIG
    with open(re.search("Best settings: (.*)", output)[1]) as best:
        assert best.read() == f'lr: 2.0  # the rate\nepochs: 3\nout: "{experiment.folder}/repeat"\n'
    assert (experiment.best().folder / "output/model.pt").read_text() == "2.0"
    pasted = re.search("Best command:\n(.*)", output)[1]
    variables = lab.env | {"PATH": f"{BIN}:{lab.env['PATH']}"}
    repeated = subprocess.check_output(pasted, shell=True, cwd=lab.folder, env=variables)
    assert repeated == b"loss 3.0\n"


def test_a_whole_path_into_the_working_folder_leads_into_the_trials_copy(lab):
    lab.write("train.py", SCRIPT)
    lab.write("conf/train.yaml", CONFIG)
    flags = f"--config conf/train.yaml --set 'lr=choice(2)' --set out={lab.folder}/conf"
    sweep(lab, f"--minimize loss {flags}", "python train.py")
    assert (latest(lab).best().folder / "output/conf/model.pt").read_text() == "2.0"
    assert not (lab.folder / "conf/model.pt").exists()


def test_a_script_that_reads_the_original_by_its_whole_path_stops_the_search(lab):
    original = lab.write("conf/train.yaml", CONFIG)
    lab.write("train.py", textwrap.dedent(SCRIPT).replace("conf/train.yaml", str(original)))
    output = sweep(lab, f"--minimize loss {SETS}", "python train.py", check=False)
    assert (output.returncode, len(latest(lab).trials)) == (1, 1)
    assert "never read the trial's copy of conf/train.yaml" in output.stderr


@pytest.mark.parametrize(
    ("flags", "argument", "problem"),
    [
        ("--config a.yaml --set 'lrr=int(1,2)'", "{config}", "did you mean 'lr'?"),
        ("--config a.yaml --set 'epochs=uniform(1,9)'", "{config}", "the whole number 10"),
        ("--config a.yaml --set 'lr=int(1,2)' --set lr=3", "{config}", "given twice"),
        ("--config b.yaml --set 'lr=int(1,2)'", "{config}", "no settings file b.yaml"),
        ("--config ../a.yaml --set 'lr=int(1,2)'", "", "outside the working folder"),
        ("--set 'lr=int(1,2)'", "", "need each other"),
        ("", "{config} 'int(1,2)'", "name that file with --config"),
    ],
)
def test_bad_input_is_one_message_before_anything_starts(lab, flags, argument, problem):
    lab.write("a.yaml", CONFIG)
    project = lab.write("project/a.yaml", CONFIG).parent
    output = sweep(lab, f"--minimize loss {flags}", f"cat {argument}", cwd=project, check=False)
    [line] = output.stderr.splitlines()
    assert (output.returncode, problem in line) == (2, True), line
    assert not (lab.home / "nni-experiments").exists()
