"""Architecture search over layer and value choices, with NNI's web UI live.

python evaluators/nas.py --dataset diabetes --strategy evolution --lr 0.03 --epochs 30
"""

import math
import sys
from pathlib import Path
from typing import Literal

import nni
import torch
from nni.nas import strategy
from nni.nas.experiment import NasExperiment
from nni.nas.nn.pytorch import LayerChoice, ModelSpace, MutableLinear
from nni.nas.space import model_context
from pydantic import Field
from torch import nn

from trialyard import save_model
from trialyard.data import load
from trialyard.evaluators import Classification, FunctionalEvaluator, Regression
from trialyard.training import Settings, fit, resolve
from trialyard.trial import Trial


class Params(Settings):
    """Search for an architecture. The last line of output is the best one, as JSON."""

    evaluator: Literal["lightning", "functional"] = "lightning"
    strategy: Literal["random", "grid", "evolution", "tpe", "darts"] = "random"
    trials: int = Field(8, ge=1, description="architectures to try")
    concurrency: int = Field(2, ge=1, description="trials at a time")
    port: int = Field(8080, ge=1, le=65535, description="of the web UI")
    id: str | None = Field(None, pattern=r"^[\w-]{1,32}$", description="the same id resumes")
    output: None = None  # the search keeps its own checkpoints
    optimizer: str = "adam"
    batch_size: int = 100
    epochs: int = 2


class Space(ModelSpace):
    def __init__(self, inputs, outputs, seed):
        super().__init__()
        torch.manual_seed(seed)  # here, since each trial builds its model in a process of its own
        width = nni.choice("width", [16, 64, 128])
        activations = {"relu": nn.ReLU(), "gelu": nn.GELU(), "tanh": nn.Tanh()}
        second = {"none": nn.Identity(), "dense": nn.Sequential(nn.Linear(32, 32), nn.ReLU())}
        self.layers = nn.Sequential(
            nn.Flatten(),
            MutableLinear(inputs, width),
            LayerChoice(activations, label="activation"),
            MutableLinear(width, 32),
            LayerChoice(second, label="second"),
            nn.Linear(32, outputs),
        )

    def forward(self, inputs):
        return self.layers(inputs)


def train(model, **settings):
    settings = Settings(**settings)
    for epoch in fit(model, load(settings.dataset, size=settings.size), settings):
        nni.report_intermediate_result(epoch.metrics)
    result = epoch.final()
    nni.report_final_result(result)
    return result


with Trial() as trial:
    params = resolve(Params)
    data = load(params.dataset, size=params.size)
    arguments = math.prod(data.shape), data.outputs, params.seed
    if params.evaluator == "lightning":
        evaluator = (Classification if data.classes else Regression).from_settings(params)
    else:
        settings = params.model_dump(include=set(Settings.model_fields)) | {"dataset": data.name}
        mode = "maximize" if data.classes else "minimize"
        evaluator = FunctionalEvaluator(train, optimize_mode=mode, **settings)
    search = {
        "random": lambda: strategy.Random(seed=params.seed),
        "grid": lambda: strategy.GridSearch(seed=params.seed),
        "evolution": lambda: strategy.RegularizedEvolution(
            population_size=4, sample_size=2, mutation_prob=0.3, seed=params.seed
        ),
        "tpe": lambda: strategy.TPE(seed=params.seed, tpe_args={"n_startup_jobs": 4}),
        "darts": lambda: strategy.DARTS(arc_learning_rate=0.01),
    }[params.strategy]()

    experiment = NasExperiment(Space(*arguments), evaluator, search, id=params.id)
    if params.strategy != "darts":  # DARTS trains one supernet, in this process
        experiment.config.max_trial_number = params.trials
        experiment.config.trial_concurrency = params.concurrency
    if not experiment.run_or_resume(params.port):
        sys.exit(f"the search did not finish; --id {experiment.id} resumes it")
    [best] = experiment.export_top_models()
    experiment.stop()

    with model_context(best.sample):
        model = Space(*arguments).layers  # a plain nn.Sequential, with new weights
    print(model, file=sys.stderr)
    result = {"default": best.metric}
    if best.metric is None:  # a supernet is no model, so train the architecture that it found
        result = evaluator.fit(model)
        folder = Path(experiment.config.experiment_working_directory, experiment.id, "model")
        save_model(model, folder, parameters=best.sample, overwrite=True)
    print(f"for the trained model: trialyard export {experiment.id} -o DIR", file=sys.stderr)
    trial.finish({**result, "architecture": best.sample})
