"""NNI's mutable layers, which it writes into its own package when they are first imported."""

import shutil
from pathlib import Path

import nni
import pytest

pytestmark = pytest.mark.slow

USE_THE_LAST_LAYER = """
    import pickle, sys

    import nni
    from nni.nas.nn.pytorch import MutableZeroPad3d
    from nni.nas.space import model_context

    assert nni.__file__.startswith(sys.argv[1])
    with model_context({"pad": 2}):
        assert MutableZeroPad3d(nni.choice("pad", [1, 2])).padding == (2,) * 6
    # Stored models name their classes as stock NNI does.
    assert pickle.loads(b"cnni.nas.nn.pytorch._layers\\nMutableZeroPad3d\\n.") is MutableZeroPad3d
"""


@pytest.fixture
def generated(lab):
    """The file's place in a newly installed NNI of the lab's own."""
    copy = lab.folder / "nni"
    shutil.copytree(Path(nni.__file__).parent, copy, ignore=shutil.ignore_patterns("_layers.*"))
    return copy / "nas/nn/pytorch/_layers.py"


def test_they_import_while_the_file_is_half_written(lab, generated):
    script = lab.write("script.py", USE_THE_LAST_LAYER)
    lab.run("python", script, lab.folder)
    whole = generated.read_text()
    start_of_a_line = whole.index("class MutableLinear(")
    for length in (start_of_a_line, start_of_a_line + len("class Mut")):
        generated.write_text(whole[:length])
        lab.run("python", script, lab.folder)
