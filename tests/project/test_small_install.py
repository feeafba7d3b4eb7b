"""A bundle works where there is nothing but its requirements and trialyard's wheel."""

import io
import json
import re
import shutil
import sys
import venv
from contextlib import closing
from importlib import metadata

import numpy as np
import pandas as pd
import pytest
import requests
from packaging.requirements import Requirement

from harness import ROOT, Lab, free_port
from tables.samples import orders
from tests.serving.bundles import INPUTS, RELEASED, TESTS
from trialyard import load_model
from trialyard.serving.export import copy_bundle

pytestmark = pytest.mark.slow

HEAVY = {"nni", "torch", "pytorch-lightning", "scikit-learn", "catboost"}
TABLE = TESTS / "tables/stored/version_3/bundle"  # of every family


def needed_by(lines):
    """The installed distributions that pip would install for these requirements."""
    found, waiting = {}, [Requirement(line) for line in lines if not line.startswith("#")]
    while waiting:
        wanted = waiting.pop()
        one = metadata.distribution(wanted.name)
        assert wanted.specifier.contains(one.version), wanted
        if found.setdefault(one.name, one) is one:
            others = map(Requirement, one.requires or ())
            waiting += [x for x in others if not x.marker or x.marker.evaluate({"extra": ""})]
    return found


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    with closing(Lab(tmp_path_factory.mktemp("wheel"))) as lab:
        lab.run("python", "-m", "build", "--wheel", "--no-isolation", "--outdir", lab.folder, ROOT)
    [wheel] = lab.folder.glob("*.whl")
    return wheel


@pytest.fixture
def install(lab, wheel):
    """Exports a bundle, and follows its README, with links in the place of downloads."""

    def install(source, onnx=False):
        copy_bundle(source, folder := lab.folder / "bundle", onnx, overwrite=False)
        venv.create(environment := folder / ".venv", symlinks=True)
        packages = environment / "lib/python{}.{}/site-packages".format(*sys.version_info)
        needed = needed_by((folder / "requirements.txt").read_text().splitlines())
        for one in needed.values():
            for top in {file.parts[0] for file in one.files} - {"..", "__pycache__"}:
                if not (packages / top).exists():
                    (packages / top).symlink_to(one.locate_file(top))
        pip = ("python", "-m", "pip", "--python", environment / "bin/python")
        lab.run(*pip, "install", "--no-deps", "--no-index", wheel)
        user = Lab(folder, programs=environment / "bin")
        user.env, user.packages, user.needed = lab.env, packages, set(needed)
        return user

    return install


def follow_readme(user, full):
    """Each of its uses gives what the full install gives. Returns the predictions."""
    readme = (user.folder / "README.md").read_text()
    predict, evaluate, _ = re.findall(r"^\.venv/bin/trialyard (.*)", readme, re.MULTILINE)
    user.run("trialyard", *predict.split())
    written = (user.folder / "predictions.csv").read_text()
    assert written == full.run("trialyard", *predict.split()[:3], cwd=user.folder).stdout
    scoring = ("trialyard", *evaluate.split(), "--format", "json", "-o", "page.html")
    scores = json.loads(user.run(*scoring).stdout)
    assert (user.folder / "page.html").stat().st_size
    assert scores == json.loads(full.run(*scoring, cwd=user.folder).stdout)
    predictions = pd.read_csv(io.StringIO(written), keep_default_na=False)
    [code] = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    assert user.run("python", "-c", code).stdout == f"{np.array([*predictions['prediction']])}\n"
    return predictions


def served(user, **request):
    line = user.spawn("trialyard", "serve", ".", "--port", free_port()).stdout.readline()
    answer = requests.post(f"{line.split()[1]}predict", timeout=120, **request).json()
    return pd.DataFrame(answer["probabilities"])


def refusal(user, *command):
    result = user.run("trialyard", *command, check=False)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    return line


def test_a_table_of_every_family(install, lab):
    user, rows = install(TABLE), orders(40, seed=5)
    assert not user.needed & {*HEAVY, "pillow", "onnxruntime"}
    rows.to_csv(user.folder / "labelled.csv", index=False)
    rows.drop(columns="Rating").to_csv(user.folder / "rows.csv", index=False)
    expected = follow_readme(user, lab).filter(like="probability_")
    body = {
        "data": (user.folder / "rows.csv").read_bytes(),
        "headers": {"Content-Type": "text/csv"},
    }
    np.testing.assert_allclose(served(user, **body), expected, rtol=1e-6)

    # The wheel's hook leaves a missing NNI to Python.
    assert "No module named 'nni'" in user.run("python", "-c", "import nni", check=False).stderr
    for command in (
        ("tune", "labelled.csv", "--target", "Rating", "-o", "new"),
        ("sweep", "--maximize", "score", "--", "echo", "uniform(0,1)"),
        ("run", ROOT / "experiments/digits.yml"),
        ("data", "digits"),
    ):
        assert "needs the full install" in refusal(user, *command)
    (user.packages / "lightgbm").unlink()
    assert refusal(user, "predict", ".", "rows.csv").endswith(
        "needs lightgbm, which is not installed; run: pip install -r requirements.txt"
    )


def test_a_network_of_images(install, lab):
    user = install(RELEASED / "image", onnx=True)
    assert not user.needed & {*HEAVY, "lightgbm", "scipy"}
    for name in ("images", "labelled"):
        shutil.copytree(INPUTS / "images", user.folder / name)
    predictions = follow_readme(user, lab)
    expected = predictions.filter(like="probability_")
    with_torch = load_model(user.folder).predict_proba(INPUTS / "images")
    np.testing.assert_allclose(expected, with_torch, atol=1e-5)
    files = [("images", (INPUTS / "images" / name).read_bytes()) for name in predictions["file"]]
    np.testing.assert_allclose(served(user, files=files), expected, rtol=1e-6)
    user.run("python", "-c", "import trialyard; assert trialyard.load_model('.').module is None")
    assert "--force --onnx" in refusal(user, "predict", RELEASED / "image", "images")


@pytest.mark.parametrize(
    ("source", "inputs", "library"),
    [
        (RELEASED / "network", "pixels.npy", "torch"),
        (RELEASED / "table_network", "parcels.csv", "scikit-learn"),
    ],
)
def test_a_released_bundle_gets_the_requirements_that_it_has(install, lab, source, inputs, library):
    user = install(source)
    assert user.needed & HEAVY == {library}
    command = ("trialyard", "predict", user.folder, INPUTS / inputs)
    assert user.run(*command).stdout == lab.run(*command).stdout
