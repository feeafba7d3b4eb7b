"""Describes callables and commands as `surface.json` does, and says what a change would break.

Both are a list of parameters. Each has a `name` and a `kind`, as in `inspect.Parameter`, and a
`default` unless it is required. A command's flag may also have `switch` and `choices`.
"""

import inspect
import re

VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def parameters_of(target):
    if not isinstance(target, type) or hasattr(target, "model_fields"):
        return _signature(target)
    ancestors = vars(target).get("__wrapped__", target).__mro__  # the class inside `nni.trace`
    constructors = [one.__init__ for one in ancestors if "__init__" in vars(one)]
    described, *inherited = (_signature(one)[1:] for one in constructors)
    if inherited and any(one["kind"] == "VAR_KEYWORD" for one in described):  # these go to its base
        known = {one["name"] for one in described}
        optional = [one for one in inherited[0] if "default" in one and one["name"] not in known]
        described += [one | {"kind": "KEYWORD_ONLY"} for one in optional]
    return described


def _signature(function):
    described = []
    for parameter in inspect.signature(function).parameters.values():
        entry = {"name": parameter.name, "kind": parameter.kind.name}
        if parameter.default is not parameter.empty:
            entry["default"] = getattr(parameter.default, "__name__", repr(parameter.default))
        described.append(entry)
    return described


def parameters_in_help(text):
    """Of typer's or argparse's help, where each entry starts two spaces in."""
    described = []
    sections = re.split(r"^(?:Arguments|[Oo]ptions):\n", text, flags=re.M)[1:]
    for block in re.findall(r"^  (\S.*(?:\n   .*)*)", "".join(sections), flags=re.M):
        head, whole = re.split(r"  |\n", block)[0], " ".join(block.split())
        entry = {}
        if "[required]" not in whole and "; required]" not in whole:
            default = re.search(r"[(\[]default: ([^;)\]]*)", whole)
            entry["default"] = default and default[1]
        if choices := re.search(r"<(\w+(?:\|\w+)+)>", head):
            entry["choices"] = choices[1].split("|")
        if not head.startswith("-"):
            described.append({"name": head.split()[0], "kind": "POSITIONAL_ONLY", **entry})
        elif head.split()[-1].startswith("-"):
            entry["switch"] = True
        for flag in re.findall(r"(?:^|, )(-[\w-]+)", head):
            described.append({"name": flag, "kind": "KEYWORD_ONLY", **entry})
    return described


def breaks(released, today):
    """Each way in which a call that the release took would now fail or mean something else."""
    by_name = {one["name"]: one for one in today if one["kind"] != "POSITIONAL_ONLY"}
    by_place = [one for one in today if one["kind"] in POSITIONAL]
    kept = []
    for place, old in enumerate(released):
        name, kind = old["name"], old["kind"]
        if kind in VARIADIC:
            new = next((one for one in today if one["kind"] == kind), None)
            if kind == "VAR_POSITIONAL" and len(by_place) > place:
                yield f"another parameter comes before *{name}"
        elif kind in POSITIONAL:
            new = by_place[place] if place < len(by_place) else None
            if kind != "POSITIONAL_ONLY" and new is not by_name.get(name):
                new = None
        else:
            new = by_name.get(name)
        if new is None:
            yield f"{name} is gone, or has moved"
            continue
        kept.append(new)
        if "default" in old and old["default"] != new.get("default", "required"):
            yield f"{name} was {old['default']} by default, and is {new.get('default', 'required')}"
        if old.get("switch") != new.get("switch"):
            yield f"{name} differs in whether it takes a value"
        if "choices" in new and not set(old.get("choices", ["any"])) <= set(new["choices"]):
            yield f"{name} takes only {new['choices']}"
    for new in today:
        if new not in kept and "default" not in new and new["kind"] not in VARIADIC:
            yield f"{new['name']} is new and required"
