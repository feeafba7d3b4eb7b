"""When an evaluator's scheduler steps."""

from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import TensorDataset

from trialyard.core.errors import InputError
from trialyard.evaluators import Classification

ROWS = TensorDataset(torch.eye(40), torch.arange(40) % 2)  # 20 batches


def rates(make, **options):
    """The learning rate of each batch."""
    seen = []

    def note(trainer, *_):
        seen.append(trainer.optimizers[0].param_groups[0]["lr"])

    options = {"max_epochs": 3, "batch_size": 2, "optimizer": torch.optim.SGD, **options}
    callbacks = [pl.callbacks.LambdaCallback(on_train_batch_start=note)]
    data = {"train_dataloaders": ROWS, "val_dataloaders": ROWS}
    Classification(lr_scheduler=make, callbacks=callbacks, **data, **options).fit(nn.Linear(40, 2))
    return seen


def stepped_every(batches, make, total=60):
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.001)
    scheduler, found = make(optimizer), []
    for _ in range(total // batches):
        found += batches * [optimizer.param_groups[0]["lr"]]
        optimizer.step()
        scheduler.step()
    return pytest.approx(found)


def warm_up_and_anneal(optimizer):
    parts = (
        schedulers.LinearLR(optimizer, total_iters=9),
        schedulers.CosineAnnealingLR(optimizer, 51),
    )
    return schedulers.SequentialLR(optimizer, list(parts), [9])


def of_transformers(optimizer):
    from transformers import get_linear_schedule_with_warmup

    return get_linear_schedule_with_warmup(optimizer, 5, 60)


ONE_CYCLE = partial(schedulers.OneCycleLR, max_lr=0.1)


@pytest.mark.parametrize(
    ("make", "batches"),
    [
        (partial(ONE_CYCLE, total_steps=60), 1),
        (partial(ONE_CYCLE, epochs=3, steps_per_epoch=20), 1),
        (partial(schedulers.CyclicLR, base_lr=0.01, max_lr=0.1, step_size_up=7), 1),
        (partial(schedulers.CosineAnnealingLR, T_max=60), 1),
        (warm_up_and_anneal, 1),
        (of_transformers, 1),
        (partial(ONE_CYCLE, total_steps=3), 20),
        (partial(schedulers.CosineAnnealingLR, T_max=3), 20),
        (partial(schedulers.CosineAnnealingLR, T_max=10), 20),
        (partial(schedulers.StepLR, step_size=1), 20),
    ],
)
def test_a_scheduler_steps_in_the_unit_that_it_was_made_for(make, batches):
    assert rates(make) == stepped_every(batches, make)


def test_the_length_of_one_cycle_is_filled_in():
    expected = stepped_every(2, partial(ONE_CYCLE, total_steps=30))
    assert rates(ONE_CYCLE, accumulate_grad_batches=2) == expected


def test_max_steps_gives_the_length_too():
    make = partial(schedulers.CosineAnnealingLR, T_max=50)
    assert rates(make, max_epochs=None, max_steps=50) == stepped_every(1, make, total=50)


@pytest.mark.parametrize(("interval", "batches"), [("step", 1), ("epoch", 20)])
def test_an_unclear_length_is_refused_until_the_interval_is_given(interval, batches):
    make = partial(schedulers.LinearLR, total_iters=40)
    with pytest.raises(InputError, match=r'may count epochs or batches.*"interval": "step"'):
        rates(make)
    found = rates(lambda optimizer: {"scheduler": make(optimizer), "interval": interval})
    assert found == stepped_every(batches, make)


def test_a_cycle_that_would_end_too_early_is_refused():
    with pytest.raises(InputError, match="has 40 steps, but the training has 60"):
        rates(partial(ONE_CYCLE, total_steps=40))


def test_a_rising_plateau_does_not_watch_the_falling_loss():
    plateau = partial(schedulers.ReduceLROnPlateau, mode="max", patience=0, threshold=0)
    torch.manual_seed(1)
    assert set(rates(plateau, learning_rate=0.1, metric="roc-auc")) == {0.1}
