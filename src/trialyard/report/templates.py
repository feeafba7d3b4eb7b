"""The templates and the assets of pages that stand alone, in one file."""

import re
import time
from pathlib import Path

import jinja2
from markupsafe import Markup

from trialyard.core import metrics
from trialyard.core.status import Status
from trialyard.core.text import brief, counted, duration, literal, printable
from trialyard.report import exported, repeat
from trialyard.results.formats import strict_json

ASSETS = Path(__file__).with_name("assets")


def template(name: str) -> jinja2.Template:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ASSETS), autoescape=True, trim_blocks=True
    )
    templates.policies["json.dumps_function"] = strict_json
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.filters |= {
        "breakable": _breakable,
        "brief": brief,
        "counted": counted,
        "duration": duration,
        "literal": literal,
        "printable": printable,
        "rounded": exported.rounded,
        "algorithm": repeat.algorithm_name,
        "date": lambda when: time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(when)),
    }
    templates.globals["meanings"] = metrics.MEANINGS
    templates.tests["failed"] = lambda status: status is Status.FAILED
    return templates.get_template(name)


def _breakable(name: str) -> Markup:
    """Let a line end between the parts of a name like `a.b_c=1`, so that no word is cut."""
    return Markup("<wbr>").join(re.split(r"(?<=[_=])|(?<=[a-z]\.)", name))


def joined(*names: str) -> str:
    """A page in one file has nowhere to import from, so modules lose their imports."""
    text = "\n".join((ASSETS / name).read_text("utf-8") for name in names)
    return re.sub(r"^import [^;]+;$", "", text, flags=re.MULTILINE)
