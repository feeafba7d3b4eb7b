"""A bundle's README and requirements. `project/test_small_install.py` follows them for real."""

import re
from pathlib import Path

import pytest

from tests.serving.bundles import ORDERS, RELEASED, TESTS
from trialyard import load_model

OPTIONAL = {"catboost", "lightgbm", "onnxruntime", "pillow", "scikit-learn", "skops", "torch"}


@pytest.mark.parametrize(
    ("source", "flags", "expected"),
    [
        (TESTS / "tables/stored/version_3/bundle", [], {"lightgbm"}),
        (ORDERS, [], {"catboost", "lightgbm"}),
        (RELEASED / "table", [], {"scikit-learn", "skops"}),
        (RELEASED / "network", [], {"pillow", "torch"}),
        (RELEASED / "network", ["--onnx"], {"onnxruntime", "pillow"}),
    ],
)
def test_the_requirements_follow_from_the_files(trialyard, source, flags, expected):
    trialyard("export", source, "-o", "out", *flags)
    listed = re.findall(r"^([\w-]+)[<>=]", Path("out/requirements.txt").read_text(), re.MULTILINE)
    assert OPTIONAL.intersection(listed) == expected
    assert ("--onnx" in Path("out/README.md").read_text()) == ("torch" in expected)


def test_a_users_own_files_stay_and_an_edit_breaks_no_bundle(trialyard):
    trialyard("export", ORDERS, "-o", "out")
    Path("out/README.md").write_text("My project")
    with open("out/requirements.txt", "a") as file:
        file.write("gunicorn\n")
    assert load_model("out").classes

    trialyard("export", RELEASED / "network", "-o", "out", "--force")
    assert "out/README.md stays" in trialyard.stderr
    assert Path("out/README.md").read_text() == "My project"
    assert "torch" in Path("out/requirements.txt").read_text()
