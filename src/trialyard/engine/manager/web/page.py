"""NNI's web UI, with repairs of its minified scripts that are made in memory.

The source maps beside those scripts have the original code. `trialyard` in a replacement is the
object of page.js.
"""

import functools
import json
from importlib.util import find_spec
from pathlib import Path

from trialyard.core.objective import Objective

MAIN, OVERVIEW, DETAIL = "main.0876431c.js", "81.c3f571a1.chunk.js", "616.8c67a119.chunk.js"

# For each fault: the script, its text, and what replaces each occurrence, in this order.
REPAIRS = {
    "a trial that failed after its final result can be the best": [
        (MAIN, "get sortable(){return ", 'get sortable(){return"SUCCEEDED"===this.status&&'),
    ],
    "a trial that breaks a limit can be the best": [
        (MAIN, "get sortable(){return", "get sortable(){return trialyard.meetsLimits(this)&&"),
    ],
    "the later trial wins a tie": [
        (OVERVIEW, "e.reverse().splice(", "e.sort((a,b)=>b.accuracy-a.accuracy).splice("),
        (MAIN, ".sort((function(e,t){return ", ".sort((function(e,t){return e[n]===t[n]?0:"),
    ],
    "a diverged trial counts as stopped or succeeded": [
        (
            MAIN,
            "get status(){return this.info.status}",
            "get status(){return trialyard.status(this)}",
        ),
        (MAIN, "status:this.info.status", "status:this.status"),
        (MAIN, "e.set(t.info.status,e.get(t.info.status)+1)", "e.set(t.status,e.get(t.status)+1)"),
        (MAIN, '["EARLY_STOPPED",0]', '["EARLY_STOPPED",0],["DIVERGED",0]'),
        (MAIN, '"EARLY_STOPPED"]', '"EARLY_STOPPED","DIVERGED"]'),
        (OVERVIEW, 't.get("FAILED")+a,', 't.get("FAILED")+a+t.get("DIVERGED"),'),
        (OVERVIEW, '"/",i))', '"/",i,t.get("DIVERGED")?`, ${t.get("DIVERGED")} diverged`:""))'),
    ],
    "a resumed trial shows the time of its last run alone": [
        (MAIN, "get duration(){return", "get duration(){return this.info.seconds??"),
        (MAIN, "duration:e,status:", "duration:this.duration,status:"),
    ],
    'a limit that is not set reads "Infinity"': [
        (OVERVIEW, '"number"},z),', '"number"},"Infinity"===z?"none":z),"Infinity"!==z&&'),
        (OVERVIEW, "ref:e,value:P,", 'ref:e,value:"Infinity"===P?"":P,'),
        (OVERVIEW, '"/",i,', 'isFinite(i)?`/${i}`:"",'),
    ],
    "a rerun drops a parameter named tag": [
        (DETAIL, 'for(const t in e)"tag"===t&&delete e[t];', ""),
        (DETAIL, 'if("tag"!==a){', "{"),
    ],
    "null in the search space is taken for a nested space, and blanks the page": [
        (MAIN, '"object"===typeof a._value[0]', "a._value.some(trialyard.isNested)"),
        (MAIN, '"object"==typeof e._value[0]', "e._value.some(trialyard.isNested)"),
        (
            MAIN,
            "for(const a of n)this.domain.set(",
            "for(const a of n.map(trialyard.named))this.domain.set(",
        ),
        (MAIN, 'a=e[1];"_name"!==r&&', 'a=e[1];"_name"!==r&&null!==a&&'),
        (MAIN, '"object"===typeof c&&void 0!==c._name', "trialyard.isNested(c)"),
        (MAIN, "typeof s.O.searchSpace[t]._value[0]", "trialyard.typeOf(s.O.searchSpace[t])"),
        (DETAIL, "{key:e.toString(),text:e.toString()}", "{key:String(e),text:String(e)}"),
        (DETAIL, "._value.filter(", "._value.map(trialyard.shown).filter("),
    ],
    "a filter whose value is no number blanks the page": [
        (DETAIL, "a.push(JSON.parse(e))", "a.push(trialyard.typed(e))"),
        (DETAIL, "JSON.parse(e.value", "trialyard.typed(e.value"),
        (DETAIL, "JSON.parse(t.value", "trialyard.typed(t.value"),
        (DETAIL, "JSON.parse(a[1].trim())[", "f(a[1]).map(trialyard.typed)["),
        (DETAIL, "JSON.parse(a[1].trim()),", "trialyard.typed(a[1]),"),
    ],
}


def static_folder() -> Path:
    spec = find_spec("nni_node")
    assert spec
    return Path(str(spec.origin)).with_name("static")


@functools.cache
def scripts() -> dict[str, str]:
    """Return the repaired scripts by their file names."""
    texts: dict[str, str] = {}
    for fault, replacements in REPAIRS.items():
        for name, target, replacement in replacements:
            text = texts.get(name) or (static_folder() / "static/js" / name).read_text("utf-8")
            if target not in text:
                raise RuntimeError(f"trialyard cannot patch that {fault}. It needs nni==3.0.")
            texts[name] = text.replace(target, replacement)
    return texts


def index(objective: Objective) -> str:
    """Return NNI's index page with our script and styles.

    The icon font comes from a CDN, so offline the buttons are blank. Plain symbols stand in.
    """
    icons, helpers = (
        Path(__file__).with_name(n).read_text("utf-8") for n in ("icons.css", "page.js")
    )
    limits = json.dumps([one._asdict() for one in objective.requirements]).replace("<", "\\u003c")
    added = f"<style>{icons}</style><script>{helpers}trialyard.requirements = {limits};</script>"
    return (static_folder() / "index.html").read_text("utf-8").replace("</head>", f"{added}</head>")
