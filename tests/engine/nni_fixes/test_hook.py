"""The patches load only with NNI, can be turned off, and fail loudly."""

from types import ModuleType

import pytest

from trialyard.engine.nni_fixes.hook import replace, wrap

LOADED = "import sys; {}; print(sorted({{n.split('.')[0] for n in sys.modules}} & {{{}}}))"


def loaded(lab, statement, *packages):
    return lab.run("python", "-c", LOADED.format(statement, repr(packages)[1:-1])).stdout.strip()


def test_other_programs_load_nothing_of_ours(lab):
    assert loaded(lab, "import json", "trialyard", "nni") == "[]"


def test_the_switch_gives_stock_nni(lab):
    assert loaded(lab, "import nni", "trialyard", "scipy", "pandas", "torch") == "['trialyard']"
    lab.env["TRIALYARD_PATCHES"] = "0"
    assert loaded(lab, "import nni", "trialyard") == "[]"


def test_a_tuner_starts_without_what_only_its_model_needs(lab):
    code = "import sys, trialyard.search.tuner; print(*sys.modules)"
    modules = lab.run("python", "-c", code).stdout.split()
    assert "trialyard.search.sampler" in modules
    assert not {"scipy.special", "scipy.linalg", "typeguard"}.intersection(modules)


def test_deferred_libraries_still_serve_nni(lab):
    script = """
        import nni

        assert nni.uniform("a", 2, 4).distribution.mean() == 3
        import pandas, scipy.stats

        assert pandas.Series([1]).sum() == 1 and scipy.stats.norm.cdf(0) == 0.5
    """
    lab.run("python", lab.write("script.py", script))


@pytest.mark.parametrize("decorator", [replace, wrap])
def test_a_missing_target_is_an_error(decorator):
    def gone():
        pass

    with pytest.raises(ImportError, match=r"cannot patch nni\.moved\.gone"):
        decorator(ModuleType("nni.moved"))(gone)
