"""Three Optuna objectives, searched by the tool that is named: `objectives.py TOOL NAME SEED N`.

Each is a validation loss on a part of Fashion-MNIST, pooled to 7 by 7 pixels.
"""

import json
import sys
import warnings

import numpy as np
import optuna

X, y, X_val, y_val = np.load("fashion.npz").values()


def sklearn_error(trial):
    from sklearn import ensemble, neighbors, svm

    family = trial.suggest_categorical("family", ["knn", "forest", "svm"])
    if family == "knn":
        model = neighbors.KNeighborsClassifier(
            trial.suggest_int("neighbours", 1, 50, log=True),
            weights=trial.suggest_categorical("weights", ["uniform", "distance"]),
        )
    elif family == "forest":
        model = ensemble.ExtraTreesClassifier(
            30,
            max_depth=trial.suggest_int("depth", 2, 32, log=True),
            max_features=trial.suggest_float("features", 0.05, 0.6),
            random_state=0,
        )
    else:
        model = svm.SVC(C=trial.suggest_float("C", 1e-2, 1e3, log=True))
        model.kernel = trial.suggest_categorical("kernel", ["rbf", "poly"])
        model.gamma = trial.suggest_float("gamma", 1e-3, 3, log=True)
        if model.kernel == "poly":
            model.degree = trial.suggest_int("degree", 2, 4)
    return 1 - model.fit(X[:1500], y[:1500]).score(X_val, y_val)


def lightgbm_loss(trial):
    import lightgbm

    parameters = {
        "learning_rate": trial.suggest_float("learning_rate", 3e-3, 1, log=True),
        "num_leaves": trial.suggest_int("num_leaves", 2, 64, log=True),
        "min_child_samples": trial.suggest_int("min_child_samples", 2, 200, log=True),
        "feature_fraction": trial.suggest_float("feature_fraction", 0.1, 1),
        "lambda_l2": trial.suggest_float("lambda_l2", 1e-4, 100, log=True),
    }
    if trial.suggest_categorical("bagging", [False, True]):
        parameters |= {"bagging_freq": 1, "bagging_fraction": trial.suggest_float("bag", 0.2, 1)}

    def prune(state):
        if state.iteration % 5 == 4:
            trial.report(state.evaluation_result_list[0][2], state.iteration // 5)
            if trial.should_prune():
                raise optuna.TrialPruned

    fixed = {"objective": "binary", "num_threads": 1, "verbose": -1, "max_bin": 63}
    train = lightgbm.Dataset(X, y == 6)  # the shirts
    valid = [lightgbm.Dataset(X_val, y_val == 6, reference=train)]
    booster = lightgbm.train(parameters | fixed, train, 100, valid, callbacks=[prune])
    return booster.best_score["valid_0"]["binary_logloss"]


def torch_loss(trial):
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers, width = [], X.shape[1]
    for layer in range(trial.suggest_int("layers", 1, 3)):
        units = trial.suggest_int(f"units_{layer}", 8, 128, log=True)
        layers, width = [*layers, nn.Linear(width, units), nn.ReLU()], units
    model = nn.Sequential(*layers, nn.Linear(width, 10))
    options = {
        "lr": trial.suggest_float("lr", 1e-4, 1, log=True),
        "weight_decay": trial.suggest_float("weight_decay", 1e-6, 1e-1, log=True),
    }
    if (name := trial.suggest_categorical("optimizer", ["Adam", "SGD"])) == "SGD":
        options["momentum"] = trial.suggest_float("momentum", 0, 0.99)
    optimizer = getattr(torch.optim, name)(model.parameters(), **options)
    inputs, labels, val_inputs, val_labels = map(torch.tensor, (X, y, X_val, y_val))
    for epoch in range(15):
        for batch in torch.randperm(len(inputs)).split(250):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            loss = nn.functional.cross_entropy(model(val_inputs), val_labels).item()
        trial.report(loss, epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    return loss


def with_trialyard(objective, seed, trials):
    import trialyard

    result = trialyard.optimize(objective, minimize="loss", trials=trials, seed=seed)
    assert not (result.trials.status == "FAILED").any()
    return result.best.score, int(result.trials.curve.map(len).sum())


def with_optuna(objective, seed, trials):
    """Its defaults are TPE and the median pruner."""
    warnings.simplefilter("ignore")
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(objective, n_trials=trials)
    return study.best_value, sum(len(trial.intermediate_values) for trial in study.trials)


if __name__ == "__main__":
    tool, name, seed, trials = sys.argv[1:]
    print(json.dumps(globals()[f"with_{tool}"](globals()[name], int(seed), int(trials))))
