import sys

import pytest

from trialyard.errors import InputError
from trialyard.sweep import pickling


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
