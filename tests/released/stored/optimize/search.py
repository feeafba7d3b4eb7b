"""The function refers to public names, which its pickle holds by their modules."""

import trialyard
from trialyard import load_model, save_model
from trialyard.training import Settings

SETTINGS = Settings(epochs=2)


def objective(params):
    assert all(map(callable, [load_model, save_model]))
    for epoch in range(1, SETTINGS.epochs + 1):
        yield params["x"] * epoch


if __name__ == "__main__":
    space = {"x": [1, 2, 3, 4, 5]}
    result = trialyard.optimize(objective, space, maximize="score", trials=2, seed=0, name="stored")
