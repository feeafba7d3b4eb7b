"""A search whose script lies outside the working directory."""

import contextlib
import json
import sqlite3

import pytest

from harness import ROOT, free_port

SPACE = """
    import nni.retiarii.nn.pytorch as nn
    import on_two_processes
    import torch
    from nni.retiarii import model_wrapper

    on_two_processes.keep_to_loopback()

    @model_wrapper
    class Space(nn.Module):
        def __init__(self):
            super(Space, self).__init__()
            self.layer = nn.Linear(2, 2, bias=nn.ValueChoice([False]))
            torch.nn.init.eye_(self.layer.weight)

        def forward(self, inputs):
            return self.layer(inputs)
"""
SEARCH = """
    import json, sys
    sys.path.append(sys.argv[2])
    from nni.retiarii import strategy
    from nni.retiarii.experiment.pytorch import RetiariiExeConfig, RetiariiExperiment
    from on_two_processes import labelled
    from space import Space
    from trialyard.evaluators import Classification

    evaluator = Classification(
        train_dataloaders=labelled(8), val_dataloaders=labelled(101), learning_rate=0,
        max_epochs=1, accelerator="cpu", devices=2, strategy="ddp",
    )
    experiment = RetiariiExperiment(Space(), evaluator, [], strategy.GridSearch())
    config = RetiariiExeConfig("local")
    config.trial_concurrency = config.max_trial_number = 1
    config.execution_engine = "base"
    succeeded = experiment.run(config, int(sys.argv[1]))
    experiment.stop()
    print(json.dumps([succeeded, experiment.id, experiment.export_top_models()]))
"""


@pytest.mark.slow
def test_trials_import_what_the_script_does(lab):
    """It is written for NNI 2 and trains under DDP, so that one search shows those as well."""
    lab.write("project/space.py", SPACE)
    lab.write("space.py", "raise RuntimeError('the script never saw this one')")
    script = lab.write("project/search.py", SEARCH)
    done = lab.run("python", script, free_port(), ROOT / "tests/evaluators")
    succeeded, id_, best = json.loads(done.stdout.splitlines()[-1])
    assert (succeeded, best) == (True, [{"model_1": False}]), done.stdout + done.stderr

    folder = lab.home / "nni-experiments" / id_
    [manifest] = folder.glob("**/trialyard-model/manifest.json")
    assert json.loads(manifest.read_text())["scores"]["validation"]["accuracy"] == pytest.approx(
        51 / 101
    )
    with contextlib.closing(sqlite3.connect(folder / "db/nni.sqlite")) as database:
        reported = database.execute("select type, data from MetricData").fetchall()
    assert [kind for kind, _ in reported] == ["PERIODICAL", "FINAL"]
