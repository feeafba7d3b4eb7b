"""The source has no import cycle, and each public name is documented in full."""

import ast
import graphlib
import importlib
import inspect
import json
import re

import pytest

from harness import ROOT

SOURCE = ROOT / "src"
PACKAGES = json.loads((ROOT / "tests/released/surface.json").read_text())["names"]
NNIS_OWN = ("DataLoader", "Lightning", "LightningModule", "Trainer")  # which are only passed on
PUBLIC = [
    (package, name)
    for package in PACKAGES
    for name in importlib.import_module(package).__all__
    if name not in NNIS_OWN
]


def test_no_file_imports_itself_through_others():
    """An import inside a function, or one for types alone, counts too."""
    files = {
        ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
        for path in SOURCE.rglob("*.py")
    }
    imports = {module: set() for module in files}
    for module, path in files.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imports[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                members = (f"{node.module}.{alias.name}" for alias in node.names)
                imports[module] |= {one if one in files else node.module for one in members}
    assert "trialyard.core.errors" in imports["trialyard.trial"]
    graphlib.TopologicalSorter(imports).prepare()  # its CycleError names the files


@pytest.mark.parametrize(("package", "name"), PUBLIC)
def test_a_public_name_documents_each_parameter_and_has_an_example(package, name):
    public = getattr(importlib.import_module(package), name)
    text = inspect.getdoc(public)
    documented = {
        one.strip(" *")
        for line in re.findall(r"^([\w*, ]+?)(?: :.*)?$", text, re.M)
        for one in line.split(",")
    }
    parameters = set(inspect.signature(vars(public).get("__wrapped__", public)).parameters)
    assert {one for one in parameters if not one.startswith("_")} <= documented
    assert "Examples\n--------" in text
