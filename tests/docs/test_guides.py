"""Runs the guides as a reader would, from their own Markdown.

| A fenced block of | Is |
|---|---|
| `console` | Run. Each `$ command` must succeed, unless the output shown for it has an `error:` |
| `python` or `yaml` | Saved under the name in its first line, such as `# train.py` |
| `sh` | Only parsed, since it needs a GPU, another machine, a download or a person |

The lines shown below a command must occur in its real output, in that order. Numbers, times, ids
and paths may differ, and `...` stands for anything. A comment `<!-- varies: REGEX -->` names other
text of its guide that may differ.

`pytest -s` prints the real output, from which to renew a guide. To try another install, such as a
wheel's, set GUIDES_BIN to the folder that has its `trialyard`. That must lie outside /tmp, which
the Slurm cluster does not see.
"""

import contextlib
import os
import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
import typer

from harness import BIN, ROOT, free_port, wait_for
from tests.engine.backends.slurm.slurm_cluster import SlurmCluster, why_no_slurm
from trialyard.cli.commands import build_app

pytestmark = pytest.mark.slow

GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
ON_SLURM = ROOT / "docs/guides/clusters.md"
PROGRAMS = Path(os.environ.get("GUIDES_BIN", BIN)).absolute()

NUMBER = r"-?\d+(?:[.,]\d+)*(?:e[-+]?\d+)?"
TIME = rf"{NUMBER} (?:ms|s|min|h)\b(?: \d+ (?:s|min)\b)?"
STATUS = "(?:succeeded|stopped early)"
# What may differ between two runs: its form in a guide, and in real output.
VARYING = [
    (r"\.\.\.", ".*"),
    (r"/home/you\S*", r"/\S+"),
    (r"\b(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{8}\b", r"\w{8}"),  # an experiment's id
    (r"\b(?=\w*[a-z])(?=\w+[A-Z]|[A-Z]\w*\d)[A-Za-z\d]{5}\b", r"\w{5}"),  # a trial's
    (r"(?<=\d \()\w{5}(?=\))", r"\w{5}"),  # any, after the trial's number
    *(
        (same, same)
        for same in (
            rf"\d+ {STATUS}(?:, \d+ {STATUS})?",
            STATUS,
            TIME,
            rf"{NUMBER} [kMG]B",
            NUMBER,
            r"\s+",
        )
    ),
]


@dataclass
class Step:
    command: str
    shown: list[str]

    @property
    def is_refused(self):
        return any(line.startswith("error:") for line in self.shown)


def blocks_of(text):
    return re.findall(r"^```(\w*)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def steps_of(text):
    steps = []
    for language, body in blocks_of(text):
        if language == "console":
            before, *parts = re.split(r"^\$ ((?:.*\\\n)*.*)\n", body, flags=re.MULTILINE)
            assert not before, f"output without a command: {before}"
            steps += map(Step, parts[::2], map(str.splitlines, parts[1::2]))
        elif language != "sh":
            name = re.match(r"# (\S+\.(?:py|yml|yaml))\n", body)
            assert name, f"this block would be neither run nor parsed:\n{body}"
            steps.append(Step(f"cat > {name[1]} <<'END_OF_FILE'\n{body}END_OF_FILE", []))
    return steps


def shape_of(line, varying):
    """A regular expression for what a shown line may look like in another run."""
    parts = "|".join(f"(?P<v{n}>{shown})" for n, (shown, _) in enumerate(varying))
    return re.sub(
        f"{parts}|.",
        lambda part: (
            f"(?:{varying[int(part.lastgroup[1:])][1]})" if part.lastgroup else re.escape(part[0])
        ),
        line.strip(),
    )


def missing_line(shown, output, varying):
    """The first shown line that the output lacks in its place, if any."""
    rest = iter(output.splitlines())
    for line in shown:
        shape = shape_of(line, varying)
        if line.strip() in ("", "..."):
            continue
        if not any(re.fullmatch(shape, real.strip()) for real in rest):
            return line
    return None


def follow(text, lab):
    """Run a guide in one shell, in an empty folder, and compare what it shows with what happens."""
    ports = {port: str(free_port()) for port in re.findall(r"(?:--port |port=)(\d+)", text)}
    text = re.sub(r"(?<=port[ =]|host:)\d+", lambda port: ports.get(port[0], port[0]), text)
    steps = steps_of(text)
    assert steps
    logs, work = lab.folder / "logs", lab.home / "work"
    logs.mkdir()
    work.mkdir()
    script = "".join(
        f"{{ {step.command}\n}} >{logs}/{n}.txt 2>&1; code=$?; echo $code\n"
        f"[ $code {'!=' if step.is_refused else '='} 0 ] || exit\n"
        for n, step in enumerate(steps)
    )
    lab.env |= {"PATH": f"{PROGRAMS}:{lab.env['PATH']}", "no_proxy": "localhost,127.0.0.1"}
    lab.env["PYTHONUNBUFFERED"] = "1"  # keeps stdout and stderr in a terminal's order
    options = {"cwd": work, "stdin": subprocess.DEVNULL, "check": False, "timeout": 900}
    codes = lab.run("/bin/bash", lab.write("guide.sh", script), **options).stdout.split()

    varying = [(same, same) for same in re.findall(r"<!-- varies: (.+?) -->", text)] + VARYING
    problems = []
    for n, (step, code) in enumerate(zip(steps, codes, strict=False)):
        output = (logs / f"{n}.txt").read_text()
        print(f"$ {step.command}\n{output}", end="")
        if code not in (("1", "2") if step.is_refused else ("0",)):
            problems.append(f"$ {step.command}\nexited with {code}:\n{output}")
        elif line := missing_line(step.shown, output, varying):
            problems.append(f"$ {step.command}\ndid not print {line!r}, but:\n{output}")
    assert not problems, "\n\n".join(problems)
    assert len(codes) == len(steps), "the shell ended early"


def check_nothing_is_left(lab, timeout=60):
    with contextlib.suppress(TimeoutError):
        wait_for(lambda: not lab.processes(), timeout)
    assert not lab.processes(), "the guide left a process running"


def parse(line):
    """Give a line to the parser of its command, without running it."""
    program, *arguments = shlex.split(line, comments=True) or [""]
    if program == "trialyard":
        name, *arguments = arguments
        typer.main.get_command(build_app()).commands[name].make_context(name, arguments)
    elif program == "nnictl":
        from nni.tools.nnictl.nnictl import get_parser

        get_parser().parse_args(arguments)
    elif program == "ray":
        from ray.scripts.scripts import cli

        name, *arguments = arguments
        cli.commands[name].make_context(name, arguments)


@pytest.mark.parametrize("guide", [x for x in GUIDES if x != ON_SLURM], ids=lambda path: path.stem)
def test_a_guide_does_what_it_shows(lab, guide):
    follow(guide.read_text(), lab)
    check_nothing_is_left(lab)


def test_the_guide_to_clusters_does_what_it_shows_on_slurm():
    if reason := why_no_slurm():
        pytest.skip(f"no Slurm cluster can be made: {reason}")
    with contextlib.closing(SlurmCluster()) as slurm:
        slurm.start()
        with contextlib.closing(slurm.lab()) as lab:
            lab.write("home/.ssh/id_ed25519", "")  # which the config for SSH names
            follow(ON_SLURM.read_text(), lab)
            wait_for(lambda: not slurm.jobs())
            check_nothing_is_left(lab)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
@pytest.mark.parametrize("page", [ROOT / "README.md", *GUIDES], ids=lambda path: path.stem)
def test_the_commands_that_are_not_run_are_well_formed(page):
    for language, body in blocks_of(page.read_text()):
        if language == "sh":
            subprocess.run(["bash", "-n"], input=body, text=True, check=True)
            for line in body.replace("\\\n", "").splitlines():
                for command in line.split(" && "):
                    parse(re.sub(r"^(\w+=\S* )+", "", command))


def test_the_python_of_the_readme_runs(lab):
    [code] = [x for kind, x in blocks_of((ROOT / "README.md").read_text()) if kind == "python"]
    lab.run(PROGRAMS / "python", lab.write("example.py", code))


@pytest.mark.parametrize(
    ("block", "complaint"),
    [
        ("$ false", "exited with 1"),
        ("$ echo error: no\nerror: no", "exited with 0"),
        ("$ trialyard-gone\nerror: ...", "exited with 127"),
        ("$ echo best 0.5\nworst 0.5", "did not print"),
        ("$ echo best nan\nbest 0.5", "did not print"),
        ("$ echo 3 succeeded, 1 failed\n2 succeeded, 2 stopped early", "did not print"),
        ("$ echo a; echo b\nb\na", "did not print"),
        ("$ exit", "ended early"),
    ],
)
def test_a_wrong_guide_is_noticed(lab, block, complaint):
    with pytest.raises(AssertionError, match=complaint):
        follow(f"```console\n{block}\n```\n", lab)


def test_a_process_that_a_guide_leaves_is_noticed(lab):
    follow("```console\n$ sleep 600 &\n```\n", lab)
    with pytest.raises(AssertionError, match="left a process"):
        check_nothing_is_left(lab, timeout=0)


def test_an_unknown_flag_is_noticed():
    with pytest.raises(Exception, match="--job"):
        parse("trialyard sweep --job 4 -- python train.py")
