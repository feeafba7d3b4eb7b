"""A Hydra application, which logs its score."""

import logging
from dataclasses import dataclass, field

import hydra
from hydra.core.config_store import ConfigStore
from sklearn.datasets import load_wine
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import cross_val_score


@dataclass
class Model:
    n_estimators: int = 10
    max_features: float = 0.5


@dataclass
class Config:
    model: Model = field(default_factory=Model)


ConfigStore.instance().store("config", Config)


@hydra.main(config_name="config", version_base=None)
def main(config):
    forest = RandomForestClassifier(**config.model, random_state=0)
    accuracy = cross_val_score(forest, *load_wine(return_X_y=True), cv=3).mean()
    logging.info("Validation accuracy: %.2f%%", 100 * accuracy)


if __name__ == "__main__":
    main()
