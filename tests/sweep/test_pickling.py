import sys
from types import ModuleType

import pytest

from trialyard.core.errors import InputError
from trialyard.sweep.functions import pickling


def test_version_1_opens_in_the_python_that_wrote_it_and_no_other(request, monkeypatch):
    path = str(request.path.with_name("function-v1.pickle"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    load = pickling.load.__wrapped__  # past the cache

    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, 11))
        job = load(path)
        patch.setattr(sys, "version_info", (3, 12))
        with pytest.raises(InputError, match="needs Python"):
            load(path)

    assert job.function(job.space.values({"x": "steps"})).tolist() == [0, 1, 2]


def test_version_2_opens_with_its_nested_space_and_the_callers_definitions(request, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "version_info", (3, 11))
    job = pickling.load.__wrapped__(str(request.path.with_name("function-v2.pickle")))
    assert job.space.values({"opt.steps": "(1, 2)"}) == {"opt": {"steps": (1, 2)}}
    assert [one.__name__ for one in job.definitions] == ["Model"]


def test_version_2_restores_the_variables_of_the_callers_modules(request, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "version_info", (3, 11))
    monkeypatch.setitem(sys.modules, "stored_settings", module := ModuleType("stored_settings"))
    pickling.load.__wrapped__(str(request.path.with_name("function-v2-variables.pickle")))
    assert module.EPOCHS == 3
