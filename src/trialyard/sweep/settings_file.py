"""A script's own YAML, JSON or TOML file, of which each trial gets a copy with some keys changed.

A new value takes the type of the old one. YAML is edited as text, since loading and dumping it
would lose its comments and tags, and would decide what `1e-3` and `no` mean for the script.
"""

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit
import yaml

from trialyard.core.errors import InputError, suggest

Keys = tuple[str | int, ...]

_BOOLEANS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(
    ("false", "no", "off"), False
)
_YAML_TAGS = {"float": float, "int": int, "bool": bool, "str": str, "seq": list, "map": dict}
_NOUNS = {bool: "true or false", list: "a list, such as [1, 2]", dict: "a mapping, such as {a: 1}"}


class Setting(NamedTuple):
    """A value in the file."""

    keys: Keys
    kind: type | None  # None if any value may take its place
    text: str = ""  # of a number
    span: tuple[int, int] = (0, 0)  # in a YAML file
    prefix: str = ""  # what must stay before the new value there: its colon and its anchor
    tag: str | None = None  # of the script's own, which we cannot give a value
    anchored: Keys | None = None  # the place of the value, if this is an alias in YAML


class SettingsFile:
    """A file of settings, with its values under dotted names such as `optim.lr` or `layers.0`."""

    def __init__(self, path: Path) -> None:
        """Read the file, or raise `InputError` with the place at fault."""
        self._path, self._format = path, path.suffix.lower().replace(".yml", ".yaml")
        if self._format not in (".yaml", ".json", ".toml"):
            raise InputError(f"--config {path}: its name must end in .yaml, .yml, .json or .toml")
        try:
            self._text = path.read_bytes().decode("utf-8-sig")
            is_yaml = self._format == ".yaml"
            settings = _YamlWalk(self._text).settings if is_yaml else _walk(self._load(), ())
            self._settings = {setting.keys: setting for setting in settings if setting.keys}
        except OSError as error:
            raise InputError(f"--config {path}: {error.strerror}") from None
        except (ValueError, yaml.YAMLError, RecursionError) as error:
            problem = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
            raise InputError(f"--config {path}: {problem:.300}") from None

    def edited(self, assignments: Mapping[str, str]) -> str:
        """Return the file's text with new values, which are given as a user would type them."""
        changes = []
        for name, text in assignments.items():
            setting = self._find(name)
            if outer := next((other for other in assignments if name.startswith(f"{other}.")), ""):
                raise InputError(f"--set {name}: it lies within {outer}, which is set too")
            try:
                changes.append((setting, _typed(text, setting)))
            except InputError as error:
                raise InputError(f"--set {name}: in {self._path} it {error}") from None
        try:
            return self._spliced(changes) if self._format == ".yaml" else self._dumped(changes)
        except (ValueError, TypeError, yaml.YAMLError) as error:  # as TOML has no null
            problem = str(error).splitlines()[0]
            raise InputError(f"{self._path} cannot hold a value of --set: {problem}") from None

    def _find(self, name: str) -> Setting:
        names = {keys: _dotted(keys) for keys in self._settings}
        found = [keys for keys in names if names[keys] == name]
        if len(found) > 1:
            raise InputError(f"--set {name}: {self._path} has two keys that this name fits")
        if not found:
            if origin := self._origin_of(name):
                raise InputError(
                    f"--set {name}: in {self._path} it comes through an alias from {origin}. Set "
                    "that, which changes all its aliases, or write the key in its own place"
                )
            inner = [known for known in names.values() if known.endswith(f".{name}")]
            hint = f"did you mean {inner[0]!r}?" if inner else suggest(name, names.values())
            hint = hint if names else "it is empty"
            raise InputError(f"--set {name}: {self._path} has no such key; {hint:.300}")
        return self._settings[found[0]]

    def _origin_of(self, name: str) -> str | None:
        """Return the key whose value a name has through an alias, or through YAML's `<<`."""
        names = set(map(_dotted, self._settings))
        for keys, alias in self._settings.items():
            holder = _dotted(keys).partition("<<")[0].rstrip(".")
            if alias.anchored and (not holder or name.startswith(f"{holder}.")):
                origin = _dotted((*alias.anchored, name.removeprefix(holder).lstrip(".")))
                if origin in names:
                    return origin
        return None

    def _load(self) -> Any:
        return json.loads(self._text) if self._format == ".json" else tomlkit.parse(self._text)

    def _dumped(self, changes: list[tuple[Setting, Any]]) -> str:
        document = self._load()
        for setting, value in changes:
            holder = document
            for key in setting.keys[:-1]:
                holder = holder[key]
            holder[setting.keys[-1]] = value
        if self._format == ".json":
            return json.dumps(document, indent=2, ensure_ascii=self._text.isascii()) + "\n"
        return tomlkit.dumps(document)

    def _spliced(self, changes: list[tuple[Setting, Any]]) -> str:
        text = self._text
        for setting, value in sorted(changes, key=lambda change: change[0].span, reverse=True):
            start, end = setting.span
            text = text[:start] + setting.prefix + _as_yaml(value) + text[end:]
        yaml.compose(text, yaml.SafeLoader)  # which fails if an anchor has gone with a value
        return text


def _dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


def _walk(value: Any, keys: Keys) -> Iterator[Setting]:
    """Yield the settings of a JSON or TOML document."""
    plain = value.unwrap() if hasattr(value, "unwrap") else value  # tomlkit's own types
    yield Setting(keys, None if plain is None else type(plain), str(plain) * (type(plain) is int))
    if isinstance(plain, dict | list):
        for key, item in plain.items() if isinstance(plain, dict) else enumerate(plain):
            yield from _walk(item, (*keys, key))


class _YamlWalk:
    """Finds the settings of a YAML text, and where each one stands in it."""

    def __init__(self, text: str) -> None:
        yaml.compose(text, yaml.SafeLoader)  # which refuses several documents, and unknown aliases
        self.settings: list[Setting] = []
        self._text = text
        self._events: Iterator[Any] = yaml.parse(text, yaml.SafeLoader)
        self._anchors: dict[str, Setting] = {}
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                self._add(event, ())

    def _add(self, event: Any, keys: Keys, key_end: int | None = None) -> int:
        """Add the node that begins with `event`, and all within it. Return where its text ends."""
        start, end, written = event.start_mark.index, event.end_mark.index, ""
        origin = None
        if isinstance(event, yaml.AliasEvent):
            anchored = self._anchors.get(event.anchor or "", Setting(keys, None))
            kind, written, origin = anchored.kind, anchored.text, anchored.keys
        elif isinstance(event, yaml.ScalarEvent):
            kind, written = _scalar_kind(event), event.value
            end = start + len(self._text[start:end].rstrip())  # a block's last newline stays
        else:
            kind = dict if isinstance(event, yaml.MappingStartEvent) else list
            end = self._add_items(event, keys)
        tag = getattr(event, "tag", None)
        if tag and (standard := _YAML_TAGS.get(tag.removeprefix("tag:yaml.org,2002:"))):
            kind, tag = standard, None
        anchor = None if isinstance(event, yaml.AliasEvent) else event.anchor
        prefix = ": " * (key_end is not None) + f"&{anchor} " * bool(anchor)
        prefix = " " + prefix if start == end and key_end is None else prefix  # after a bare `-`
        span = (start if key_end is None else key_end, end)
        self.settings.append(Setting(keys, kind, written, span, prefix, tag, origin))
        if anchor:
            self._anchors[anchor] = self.settings[-1]
        return end

    def _add_items(self, opening: Any, keys: Keys) -> int:
        end, seen = opening.end_mark.index, set()
        for index, event in enumerate(self._events):
            if isinstance(event, yaml.CollectionEndEvent):
                return event.end_mark.index if opening.flow_style and event.end_mark else end
            if isinstance(opening, yaml.SequenceStartEvent):
                end = self._add(event, (*keys, index))
            else:
                count = len(self.settings)
                key_end = self._add(event, ())
                del self.settings[count:]  # a key is no setting
                inner = (*keys, getattr(event, "value", "?"))
                if inner in seen:  # a script sees only the last of a key that is there twice
                    self.settings = [x for x in self.settings if x.keys[: len(inner)] != inner]
                seen.add(inner)
                end = self._add(next(self._events), inner, key_end)
        return end


def _scalar_kind(event: yaml.ScalarEvent) -> type | None:
    text = event.value
    if text.startswith("${") or (not event.style and text.lower() in ("", "~", "null", "???")):
        return None  # `${other}` and `???` are OmegaConf's reference and missing value
    if event.style:
        return str
    if text.lower() in _BOOLEANS:
        return bool
    return float if re.fullmatch(r"[-+]?\.(inf|nan)", text, re.I) else type(_number_or_text(text))


def _number_or_text(text: str) -> int | float | str:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text) if text.isascii() and re.search(r"\d", text) else text
    return text


def _typed(text: str, setting: Setting) -> Any:
    """Return the value that a text stands for in a setting's place."""
    kind, word, number = setting.kind, text.lower(), _number_or_text(text)
    if setting.tag:
        raise InputError(f"has the tag {setting.tag}, so its value cannot be written")
    if word == "null" or (word == "none" and kind is not str):
        return None
    if kind is str:
        return text
    if kind is bool or (kind is None and word in ("true", "false")):
        value = _BOOLEANS.get(word)
    elif kind in (list, dict) or (kind is None and text.startswith(("[", "{"))):
        value = _collection(text)
    elif isinstance(number, str):  # such as `auto`, which many scripts take for a number
        return float(text) if kind is float and word.lstrip("+-") == "inf" else text
    elif kind is int and isinstance(number, float):
        return _as_whole(text, number, setting)
    else:
        return float(number) if kind is float else number
    if kind and not isinstance(value, kind):
        raise InputError(f"is {_NOUNS[kind]}, which {text!r} is not")
    return text if value is None else value


def _as_whole(text: str, number: float, setting: Setting) -> int | float:
    """Return a number for a whole one's place. `dropout: 0` and `scale: 1` stand for floats too."""
    if "." not in text and number.is_integer():
        return int(number)
    if setting.text in ("0", "1"):
        return number
    raise InputError(
        f"is the whole number {setting.text}, which {text} is not; search it with int or logint, "
        f"or write {setting.text}.0 in the file"
    )


def _collection(text: str) -> Any:
    loaders: list[Callable[[str], Any]] = [json.loads, yaml.safe_load]  # the second misreads 1e-3
    for load in loaders:
        with contextlib.suppress(ValueError, yaml.YAMLError):
            return load(text)
    return None


def _as_yaml(value: Any) -> str:
    """Return a value on one line, in a form that YAML 1.1 and 1.2 read alike."""
    if isinstance(value, list):
        return f"[{', '.join(map(_as_yaml, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_as_yaml(key)}: {_as_yaml(x)}' for key, x in value.items())}}}"
    if isinstance(value, float):
        return yaml.safe_dump(value).split()[0]
    if isinstance(value, str):
        return yaml.safe_dump(value, default_style='"', width=math.inf).strip()
    return json.dumps(value)
