"""What is named like a token, a key or a password shows in no report and on no page."""

import json
import shlex

import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

from harness import choice, free_port
from tests.results.stored import Stored
from tests.ui.pages import start_ui
from trialyard.core.masking import Mask, is_secret, masked_command, masked_config, masked_line

SECRETS = "--token --hf-token hfToken WANDB_API_KEY key --apikey db.password PGPASSWORD DB_PASS "
SECRETS += "AWS_SECRET_ACCESS_KEY client_secret sshPassphrase --use_auth_token api_key_2"
OTHERS = "max_tokens --pad_token tokenizer key_dim label_key monkey bypass sshKeyFile --keys lr"


def test_a_name_is_judged_by_its_last_word():
    assert [name for name in SECRETS.split() if not is_secret(name)] == []
    assert [name for name in OTHERS.split() if is_secret(name)] == []


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("a.py --token abc --lr  1", "a.py --token '***' --lr  1"),
        ("a.py '--api-key=a b' -v", "a.py '--api-key=***' -v"),
        ("HF_TOKEN=abc python a.py&&ls", "HF_TOKEN='***' python a.py&&ls"),
        ("""sh -c 'KEY=a b --pass "c d"'""", shlex.join(["sh", "-c", "KEY='***' b --pass '***'"])),
        ("a.py --db postgres://me:p@ss@host/x", "a.py --db 'postgres://me:***@host/x'"),
        ("a.py 'http://h/?a=1&token=abc&b=2'", "a.py 'http://h/?a=1&token=***&b=2'"),
        ("""P='{"key": "a\\"b", "x": "y"}' a""", """P='{"key": "***", "x": "y"}' a"""),
        ("a.py --env=TOKEN=abc", "a.py --env='TOKEN=***'"),
        ('a.py --use_auth_token --lr 1 --key "$KEY" --token=${T}', None),
        ("the token isn't known, and the key \"is", None),
    ],
)
def test_a_line_keeps_all_but_its_secrets(line, shown):
    assert masked_line(line) == (shown or line)


@given(st.text(" '\"\\=-$;&\nab@:", max_size=8), st.text(" '\"\\=-;&\nab", max_size=8))
def test_no_quoting_lets_a_secret_through_or_changes_another_word(secret, other):
    secret = f"S{secret}S"
    words = [other, "--token", secret, f"--key={secret}", other]
    shown = [other, "--token", "***", "--key=***", other]
    assert shlex.split(masked_command(words)) == shown
    nested = masked_command(["bash", "-c", shlex.join(words)])
    assert shlex.split(shlex.split(nested)[2]) == shown
    masked_line(secret + other)  # any text may be given


def test_a_config_is_masked_and_a_form_gets_its_secrets_back():
    space = {"api_key": choice("a", "b"), "mode": choice("a"), "use_token": choice(True)}
    machine = {"host": "h", "password": "made-up", "port": 22}
    config = {"searchSpace": space, "trainingService": {"machineList": [machine]}}

    shown = masked_config(config)
    assert shown["searchSpace"] == space | {"api_key": choice("***1", "***2")}
    assert shown["trainingService"] == {"machineList": [machine | {"password": "***"}]}
    assert Mask(config).revealed(shown["searchSpace"]) == space


def test_neither_the_report_nor_the_dashboard_has_a_secret(lab):
    stored = Stored(
        lab.home / "nni-experiments/one",
        trialCommand="HF_TOKEN=made-up-one python train.py --password made-up-two",
        searchSpace={"api_key": choice("made-up-three"), "x": choice(1, 2)},
    )
    (trial := stored.trial({"api_key": "made-up-three", "x": 1}, 1)).mkdir(parents=True)
    (trial / "trial.stdout").write_text("$ train.py --key 1234\nNamespace(p='made-up-two')\n")
    failure = "Exit code 1.\nValueError: made-up-one was refused"
    stored.trial({"api_key": "made-up-three", "x": 2}, None, (), "FAILED", failure)
    lab.run("trialyard", "report", stored.save(), "-o", "report.html")
    api = f"{start_ui(lab)[1]}api/experiments/one"
    routes = ("", "/form?trial=t0", "/trials/t0", "/trials/t1", "/trials/t0/log?name=trial.stdout")

    answers = [requests.get(api + route).json() for route in routes]
    for text in ((lab.folder / "report.html").read_text(), json.dumps(answers)):
        assert "made-up" not in text
        assert "*** was refused" in text
        assert "python train.py --password" in text
    assert answers[-1]["text"] == "$ train.py --key '***'\nNamespace(p='***')\n"


def test_a_sweeps_script_gets_the_secret_and_its_log_does_not(lab):
    lab.write("train.py", "import sys; print('acc', len(sys.argv[2]))")
    command = ["python", "train.py", "--token", "made-up", "--x", "choice(1)"]
    flags = ["--maximize", "acc", "--trials", 1, "--port", free_port()]
    assert "score 7" in lab.run("trialyard", "sweep", *flags, "--", *command).stdout
    [log] = lab.home.glob("nni-experiments/[!_]*/**/trial.log")
    assert "$ python train.py --token '***' --x 1\n" in log.read_text()
