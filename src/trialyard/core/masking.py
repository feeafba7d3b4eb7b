"""Masks the values of arguments and parameters that are named like a token, a key or a password."""

import functools
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from typing import Any

MASK = "***"
SHORTEST_SOUGHT = 8  # a shorter secret, such as 1234, would be found where it is none

_SECRET = re.compile(
    r"(?:(?:^|_)(?:key|pass|pwd|auth|creds?)|token|password|passwd|passphrase|secret|credentials?"
    r"|(?:api|access|secret|private)key)(?:_\d+)?$"
)
# A tokenizer's tokens, and the keys of a batch or a table.
_HARMLESS = re.compile(
    r"(?:^|_)(?:(?:pad|eos|bos|unk|cls|class|sep|mask|start|end|stop|special|max|n|num|per)_token"
    r"|(?:sort|group|label|target|text|input|output|image|feature|metric|monitor|split)_key"
    r"|(?:forward|backward|high|low|band|single|multi)_pass)$"
)
_WORD = re.compile(r"""(?:'[^']*'|"(?:[^"\\]|\\.)*"|\\.|[^\s;&|()'"\\])+""", re.DOTALL)
_SETTING = re.compile(r"([\w.+-]+)=(.+)", re.DOTALL)
_FLAG = re.compile(r"--?[\w.-]+")
_VARIABLE = re.compile(r"\$\{?\w+\}?")
_LOGGED_COMMAND = re.compile(r"(?:^|(?<=\] PRINT ))\$ .*", re.MULTILINE)  # as NNI logs a print
_WITHIN_A_WORD = (
    re.compile(r'"(?P<name>[\w.-]+)": *"(?P<value>(?:[^"\\]|\\.)+)"'),  # JSON
    re.compile(r"[?&,](?P<name>[\w.-]+)=(?P<value>[^&,\s]+)"),  # a query, or a list of settings
    re.compile(r"://[^/\s:@]*:(?P<value>[^/\s]+)@"),  # the password in an address
    re.compile(r"(?i)authorization: *\w+ (?P<value>\S+)"),
)

Hide = Callable[[str], str]  # gets a secret, and returns what to show


@functools.lru_cache(maxsize=4096)
def is_secret(name: str) -> bool:
    """Return whether a name is that of a secret.

    Its last word decides: `api_key` is a secret, and `key_dim` or `max_tokens` none.
    """
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[^A-Za-z0-9]+", "_", name).lower()
    return bool(_SECRET.search(words)) and not _HARMLESS.search(words)


def masked_command(words: Iterable[str]) -> str:
    """Return the words as a line for a shell."""
    return masked_line(shlex.join(words))


def masked_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of an experiment's config, or of anything that holds one, to show."""
    return dict(Mask(config).value(dict(config)))


def masked_line(line: str, hide: Hide = lambda _: MASK) -> str:
    """Mask `--token X`, `--token=X` and `TOKEN=X` in a shell's line, and keep the rest as it is."""
    before = ""

    def mask_word(found: re.Match[str]) -> str:
        nonlocal before
        [word] = shlex.split(found[0]) if set(found[0]) & set("'\"\\") else [found[0]]
        flag, before = before if _FLAG.fullmatch(before) else "", word
        shown = _masked_word(flag, word, hide)
        if shown == word:
            return found[0]
        name, equals, value = shown.partition("=")  # a shell takes no variable's name in quotes
        if equals and _SETTING.fullmatch(shown) and found[0].startswith(f"{name}="):
            return f"{name}={shlex.quote(value)}"
        return shlex.quote(shown)

    return _WORD.sub(mask_word, line)


def _masked_word(flag: str, word: str, hide: Hide) -> str:
    if is_secret(flag) and word and not word.startswith("--"):
        return word if _VARIABLE.fullmatch(word) else hide(word)
    if re.fullmatch(r"-l?c", flag) and " " in word:  # a command within the command
        return masked_line(word, hide)
    if (setting := _SETTING.fullmatch(word)) and is_secret(setting[1]):
        return word if _VARIABLE.fullmatch(setting[2]) else f"{setting[1]}={hide(setting[2])}"
    if setting and not setting[2].startswith("="):  # as in --env=TOKEN=X
        inner = _SETTING.fullmatch(setting[2])
        if inner and is_secret(inner[1]):
            return f"{setting[1]}={inner[1]}={hide(inner[2])}"

    def mask_part(found: re.Match[str]) -> str:
        if not is_secret(found.groupdict().get("name", "password")):
            return found[0]
        start, end = (place - found.start() for place in found.span("value"))
        return found[0][:start] + hide(found["value"]) + found[0][end:]

    for pattern in _WITHIN_A_WORD:
        word = pattern.sub(mask_part, word)
    return word


class Mask:
    """Hides one experiment's secrets: by their names, and by their values wherever those turn up.

    The secrets in its search space are numbered, as `***1`, so that a form can send them back.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        found: set[str] = set()
        self._numbered: dict[str, str] = {}

        def note(secret: str) -> str:
            found.add(secret)
            return MASK

        def collect(name: str, text: str) -> str:
            return note(text) if is_secret(name) else masked_line(text, note)

        def number(name: str, text: str) -> str:
            if self._string(name, text) != text:
                self._numbered.setdefault(text, f"{MASK}{len(self._numbered) + 1}")
            return text

        _map_strings(dict(config), collect)
        self._sought = [one for one in found if len(one) >= SHORTEST_SOUGHT]
        self._sought.sort(key=len, reverse=True)
        _map_strings(config.get("searchSpace"), number)

    def output(self, text: str) -> str:
        """Mask what a trial has printed. A line that starts with `$ ` is its command."""
        return self._by_value(_LOGGED_COMMAND.sub(lambda line: masked_line(line[0]), text))

    def command(self, line: str) -> str:
        """Mask the secrets in a shell's command line."""
        return self._by_value(masked_line(line))

    def value(self, value: Any) -> Any:
        """Mask the strings in a config, a space or a trial's parameters."""
        return _map_strings(value, self._string)

    def revealed(self, value: Any) -> Any:
        """Put the space's secrets back in place of their numbers."""
        secrets = {shown: secret for secret, shown in self._numbered.items()}
        return _map_strings(value, lambda _, text: secrets.get(text, text))

    def _string(self, name: str, text: str) -> str:
        if is_secret(name):
            shown = MASK
        else:
            shown = self._by_value(text) if text.isidentifier() else self.command(text)
        return text if shown == text else self._numbered.get(text, shown)

    def _by_value(self, text: str) -> str:
        for secret in self._sought:
            text = text.replace(secret, MASK)
        return text


def _map_strings(value: Any, change: Callable[[str, str], str], name: str = "") -> Any:
    """Return a nested value with each string replaced by what `change` returns.

    `change` gets each string with its name. A choice's options have the choice's name.
    """
    if isinstance(value, str):
        return value and change(name, value)
    if isinstance(value, list):
        return [_map_strings(one, change, name) for one in value]
    if not isinstance(value, dict):
        return value
    return {
        key: one
        if key in ("_type", "_name")
        else _map_strings(one, change, name if key == "_value" else str(key))
        for key, one in value.items()
    }
