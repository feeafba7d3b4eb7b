"""Writes the reference of the commands and of the Python API from the code. Run `make docs`."""

import enum
import importlib
import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from trialyard.cli.commands import TASKS, build_app
from trialyard.engine.backends.warm.client import USAGE

FOLDER = Path(__file__).parent / "reference"
NOTICE = "<!-- Written by `make docs`. Edit the help texts and the docstrings, not this page. -->"
CODE = r"""(`[^`]+`|(?<= )'[^'\n]+'(?!\w)|"--[^"\n]+"|(?<= )--[\w-]*)"""
PACKAGES = ["", ".search", ".evaluators", ".training", ".trial", ".data", ".models"]
# Users get these from a public function, and never import them.
RETURNED = {
    "trialyard.optimize": [
        "trialyard.sweep.functions.search:Result",
        "trialyard.sweep.functions.search:BestTrial",
    ],
    "trialyard.load_model": ["trialyard.models.bundles.model:Model"],
    "trialyard.data.Data": ["trialyard.data.splits:Split"],
}


def pages() -> dict[Path, str]:
    """Return the text of each generated page."""
    blocks = {"commands.md": commands_page(), "python.md": python_page()}
    return {FOLDER / name: "\n\n".join([NOTICE, *some]) + "\n" for name, some in blocks.items()}


def commands_page() -> Iterator[str]:
    commands = typer.main.get_command(build_app()).commands
    names = {task: [one.__name__ for one in functions] for task, functions in TASKS.items()}
    yield "# Commands"
    yield (
        "`trialyard COMMAND --help` prints the same texts. "
        "[Exit codes](experiments.md#exit-codes) and\n"
        "[environment variables](config.md#environment-variables) hold for all commands."
    )
    yield table(
        ["To", "Use"],
        [(task, ", ".join(link(one, f"trialyard-{one}") for one in names[task])) for task in names],
    )
    for name in (name for some in names.values() for name in some):
        yield from command_section(name, commands[name])
    usage, meaning = USAGE.removeprefix("usage: ").split("\n\n", 1)
    yield "## trialyard-exec"
    yield fenced(re.sub(r"\n +", "\n", usage))
    yield prose(meaning)


def command_section(name: str, command: Any) -> Iterator[str]:
    arguments = [one for one in command.params if one.param_type_name == "argument"]
    options = [one for one in command.params if one not in arguments and not one.hidden]
    words = [
        *(["[OPTIONS]"] if options else []),
        *(spelling(one).split(", ")[-1] for one in options if one.required),
        *map(spelling, arguments),
    ]
    yield f"## trialyard {name}"
    yield prose(inspect.cleandoc(command.help))
    yield fenced(" ".join(["trialyard", name, *words]))
    if rows := [(f"`{spelling(one)}`", described(one)) for one in (*arguments, *options)]:
        yield table(["Argument", "Meaning"], rows)


def spelling(parameter: Any) -> str:
    """Return an argument or a flag as one would type it, such as `-o, --output DIR`."""
    if parameter.param_type_name == "argument":
        name = (parameter.metavar or parameter.name.upper()).strip("[].")
        name += "..." * (parameter.nargs == -1)
        return name if parameter.required else f"[{name}]"
    flags = ", ".join([*sorted(parameter.opts, key=len), *parameter.secondary_opts])
    if parameter.is_flag:
        return flags
    if isinstance(parameter.default, enum.StrEnum):
        return f"{flags} {'|'.join(type(parameter.default))}"
    return f"{flags} {parameter.metavar or parameter.name.upper()}"


def described(parameter: Any) -> str:
    default = parameter.show_default
    if not isinstance(default, str):
        default = parameter.default
    has_default = default is not None and default is not False
    return prose(parameter.help or "") + f" Default: `{default}`." * has_default


def python_page() -> Iterator[str]:
    modules = [importlib.import_module(f"trialyard{package}") for package in PACKAGES]
    public = {
        module.__name__: {name: getattr(module, name) for name in module.__all__}
        for module in modules
    }
    yield "# Python API"
    yield "`help()` shows the same texts. An `InputError` is a `ValueError`."
    yield table(
        ["Module", "Names"],
        [
            (f"`{module}`", ", ".join(link(name, f"{module}.{name}") for name in names))
            for module, names in public.items()
        ],
    )
    for module, names in public.items():
        for name, target in names.items():
            path = f"{module}.{name}"
            yield f"## {path}"
            if not target.__module__.startswith("trialyard"):
                yield f"This is `nni.nas.evaluator.pytorch.{name}`, passed on as it is."
                continue
            yield fenced(signature(name, target), "python")
            yield from docstring(target)
            if module != "trialyard.search":  # only NNI calls a tuner's or an assessor's methods
                yield from methods(target, "###")
            for returned in map(pkgutil.resolve_name, RETURNED.get(path, ())):
                yield f"### {returned.__name__}"
                yield from docstring(returned)
                yield from methods(returned, "####")


def methods(target: Any, level: str) -> Iterator[str]:
    """Describe the methods that are meant for users: those whose docstring has sections."""
    for name, method in inspect.getmembers(target, inspect.isroutine):
        is_ours = (getattr(method, "__module__", None) or "").startswith("trialyard")
        if is_ours and not name.startswith("_") and "\n---" in (inspect.getdoc(method) or ""):
            yield f"{level} {target.__name__}.{name}"
            yield fenced(signature(name, method), "python")
            yield from docstring(method)


def signature(name: str, target: Any) -> str:
    """Return a call with its defaults, without the types, which the docstring gives in words."""
    whole = inspect.signature(vars(target).get("__wrapped__", target))  # inside `nni.trace`
    bare = [
        one.replace(annotation=one.empty)
        for one in whole.parameters.values()
        if one.name != "self" and not one.name.startswith("_")
    ]
    call = re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", f"{name}{inspect.Signature(bare)}")
    return textwrap.fill(call, 88, subsequent_indent="    ")


def docstring(target: Any) -> Iterator[str]:
    """Turn a docstring in NumPy's style into Markdown."""
    summary, *rest = re.split(r"\n\n(\w[\w ]*)\n-{3,}\n", inspect.getdoc(target) or "")
    yield prose(summary)
    for title, body in zip(rest[::2], rest[1::2], strict=True):
        yield f"**{title}**"
        if title in ("Examples", "Notes"):
            for part in body.split("\n\n"):
                code = re.sub(r" *# doctest: .*", "", part)
                yield fenced(code, "pycon") if part.startswith(">>>") else prose(part)
        else:
            yield "\n".join(map(list_item, re.split(r"\n(?=\S)", body)))


def list_item(entry: str) -> str:
    """Turn `name : type`, with its description indented below, into an item of a list."""
    head, _, meaning = entry.partition("\n")
    names, _, kind = head.partition(" : ")
    item = f"`{names}` ({prose(kind)})" if kind else f"`{names}`"
    item += f": {prose(textwrap.dedent(meaning))}" if meaning else ""
    return "- " + textwrap.indent(item, "  ").strip()


def prose(text: str) -> str:
    """Mark flags and quoted examples as code, and escape what Markdown would take for markup."""
    parts = re.split(CODE, text.replace("``", "`"))
    parts[::2] = [re.sub(r"\*|<(?=\w)", r"\\\g<0>", words) for words in parts[::2]]
    parts[1::2] = [f"`{code.strip('`')}`" for code in parts[1::2]]
    return "".join(parts)


def link(name: str, heading: str) -> str:
    return f"[`{name}`](#{heading.lower().replace('.', '')})"


def fenced(code: str, language: str = "") -> str:
    return f"```{language}\n{code}\n```"


def table(head: list[str], rows: list[tuple[str, str]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in (head, *rows)]
    lines.insert(1, " | ".join(["---"] * len(head)))
    return "\n".join(f"| {line} |" for line in lines)


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
