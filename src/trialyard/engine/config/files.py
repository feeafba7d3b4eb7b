"""Reads YAML and JSON files within limits, collects their problems, and writes configs."""

import json
import math
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from trialyard.core.errors import InputError
from trialyard.core.files import detect_encoding
from trialyard.core.text import counted
from trialyard.engine.config.cluster import Cluster, Slurm


@dataclass
class Findings:
    """The errors and warnings about one config or search space, which `source` names."""

    source: str
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    reword: Callable[[str], str] = str  # translates keys into the file's own format

    def about(self, source: str) -> "Findings":
        """Return a view of the same lists, for the problems of another file."""
        return replace(self, source=source, reword=str)

    def error(self, key: str, problem: str) -> None:
        self.errors.append(f"{self.source}: {self.reword(f'{key}: {problem}')}")

    def warn(self, key: str, problem: str) -> None:
        self.warnings.append(f"{self.source}: {self.reword(f'{key}: {problem}')}")

    def raise_errors(self) -> None:
        """Raise one InputError with every error and warning, if there is an error."""
        lines = self.errors + [f"warning: {warning}" for warning in self.warnings]
        if len(lines) > 1 and self.errors:
            count = counted(len(self.errors), "problem")
            raise InputError("\n  ".join([count, *lines]))
        if self.errors:
            raise InputError(self.errors[0])


MAX_BYTES = 4 * 2**20  # of a file, and of its content with every alias written out
MAX_DEPTH = 64
TOO_LARGE = f"is over the limit of {MAX_BYTES // 2**20} MiB"
TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels"

_TAG = "tag:yaml.org,2002:"
_DIGITS = r"[0-9][0-9_]*"
_DECIMAL = rf"(\.[0-9]+|{_DIGITS}(\.[0-9_]*)?)"
_Parser: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_Parser):
    """Reads scalars as YAML 1.2 does: `1e-3` is a number, and `no`, `off` and dates are text."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012 - PyYAML's way to start afresh


for _name, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": rf"[-+]?{_DIGITS}|0x[0-9a-fA-F]+|0o[0-7]+",
    "float": rf"[-+]?({_DECIMAL}([eE][-+]?[0-9]+)?|\.(inf|Inf|INF))|\.(nan|NaN|NAN)",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(_TAG + _name, re.compile(rf"^(?:{_pattern})$"), None)


def _construct_int(loader: _Loader, node: yaml.Node) -> int:
    if re.fullmatch(rf"[-+]?{_DIGITS}", node.value):  # a leading zero does not mean octal
        return int(node.value.replace("_", ""))
    return int(node.value, 0) if node.value.startswith("0o") else loader.construct_yaml_int(node)


_Loader.add_constructor(_TAG + "int", _construct_int)


def read_document(path: Path, findings: Findings, is_config: bool = False) -> Any:
    """Return the content of a search space or a config, or raise InputError if it is unreadable."""
    try:
        text = _read_text(path, findings)
        try:
            document = json.loads(text)
        except json.JSONDecodeError as error:
            json_error = error if path.suffix.lower() == ".json" else None
            return _read_yaml(text, findings, is_config, json_error)
        if _is_too_deep(document):
            raise InputError(TOO_DEEP)
        return document
    except RecursionError:
        raise InputError(f"{path}: {TOO_DEEP}") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def _read_text(path: Path, findings: Findings) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(TOO_LARGE)
    if not (encoding := detect_encoding(data)):
        raise InputError("is not a text file")
    if not encoding.startswith("utf-8"):
        findings.warn("encoding", f"the file is not UTF-8, and was read as {encoding}")
    text = data.decode(encoding)
    if not text.strip():
        raise InputError("is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _is_too_deep(document: Any) -> bool:
    level = [document]
    for _ in range(MAX_DEPTH):
        holders = (held for held in level if isinstance(held, dict | list))
        level = [v for held in holders for v in (held.values() if isinstance(held, dict) else held)]
    return any(isinstance(value, dict | list) for value in level)


def _read_yaml(
    text: str, findings: Findings, is_config: bool, json_error: json.JSONDecodeError | None
) -> Any:
    try:
        _check_limits(text)
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            raise InputError("is empty")
        for node in _nodes(root):
            _check_node(node, findings, json_error)
        if is_config:
            _apply_yaml_1_1_scalars(root)
        return loader.construct_document(root)
    except yaml.YAMLError as error:
        raise _syntax_error(json_error or error, text) from None


def _check_limits(text: str) -> None:
    """Measure the document from its events, before any alias is followed."""
    anchors: dict[str, tuple[int, int]] = {}  # size and depth
    open_nodes: list[list[Any]] = [[None, 0, 0]]  # anchor, size and depth
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append([event.anchor, 2, 0])
            anchor, size, depth = None, 0, 0
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, size, depth = open_nodes.pop()
            depth += 1
        elif isinstance(event, yaml.ScalarEvent):
            anchor, size, depth = event.anchor, len(event.value) + 1, 0
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise InputError(f"the alias *{event.anchor} has no complete anchor before it")
            anchor, (size, depth) = None, anchors[event.anchor]
        else:
            continue
        if anchor:
            anchors[anchor] = size, depth
        parent = open_nodes[-1]
        parent[1:] = parent[1] + size, max(parent[2], depth)
        if len(open_nodes) - 1 + depth > MAX_DEPTH:
            raise InputError(TOO_DEEP)
        if parent[1] > MAX_BYTES:
            raise InputError(f"{TOO_LARGE} with its aliases written out")


def _nodes(root: yaml.Node) -> Iterator[yaml.Node]:
    seen, waiting = set(), [root]
    while waiting:
        node = waiting.pop()
        if id(node) not in seen:
            seen.add(id(node))
            yield node
            if isinstance(node, yaml.MappingNode):
                waiting += [part for pair in node.value for part in pair]
            elif isinstance(node, yaml.SequenceNode):
                waiting += node.value


def _is_unquoted_text(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style and node.tag == _TAG + "str"


def _check_node(
    node: yaml.Node, findings: Findings, json_error: json.JSONDecodeError | None
) -> None:
    """Refuse or warn of a node that suggests a missing comma, and warn of repeated keys."""
    line = node.start_mark.line + 1
    # NNI reads broken JSON as YAML. That suits comments and trailing commas, but not these.
    if json_error and _is_unquoted_text(node) and re.search(r"[\s\"“”]", node.value):
        raise InputError(f"line {line}: a comma or a quote is missing in `{node.value[:60]}`")
    if _is_unquoted_text(node) and re.fullmatch(r"([-+.\de]*\d\s+)+[-+.\de]*\d", node.value):
        findings.warn(f"line {line}", f"`{node.value}` is read as text; is a comma missing?")
    if isinstance(node, yaml.MappingNode):
        seen = set()
        for key in (key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key in seen and key != "<<":
                findings.warn(key, "is given twice; the last one counts")
            seen.add(key)


def _apply_yaml_1_1_scalars(root: yaml.Node) -> None:
    """Read `no` as a boolean and `1:30` as a number outside the search space, as NNI does."""
    for key, setting in root.value if isinstance(root, yaml.MappingNode) else []:
        if str(key.value).lower().replace("_", "") != "searchspace":
            for node in filter(_is_unquoted_text, _nodes(setting)):
                tag = yaml.resolver.Resolver().resolve(yaml.ScalarNode, node.value, (True, False))
                if tag in (_TAG + "bool", _TAG + "int"):
                    node.tag = tag


def _syntax_error(error: Exception, text: str) -> InputError:
    if isinstance(error, json.JSONDecodeError):
        return InputError(f"line {error.lineno}: not valid JSON: {error.msg}")
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return InputError(f"is not a text file: {str(error).splitlines()[0]}")
    if "nesting depth" in str(error.problem):  # libyaml's own limit came first
        return InputError(TOO_DEEP)
    number = error.problem_mark.line
    start = error.context_mark.line if error.context_mark else number
    for index, line in list(enumerate(text.split("\n")))[start : number + 1]:
        for character, name in (("\t", "a tab"), ("\xa0", "a no-break space")):
            if character in line:
                return InputError(f"line {index + 1}: has {name}; YAML needs plain spaces")
    return InputError(f"line {number + 1}: {error.problem}")


class _Dumper(yaml.SafeDumper):
    """Quotes text such as `1e3`, which PyYAML leaves bare and YAML 1.2 reads as a number."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = "'" if re.match(r"[-+.\d]", data) else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def as_yaml(config: dict[str, Any]) -> str:
    """Return a config as text that `read_document` reads back unchanged."""
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=math.inf)


def trial_command(module: str, arguments: Sequence[str], cluster: Cluster | Slurm | None) -> str:
    """Return the `trialCommand` that runs a module, here or on a cluster."""
    flags = cluster.flags() if cluster else []
    return shlex.join(["trialyard-exec", *flags, "-m", module, *arguments])
