"""Repairs of NNI's files of registered algorithms and training services.

NNI creates and rewrites them in place. A program that starts at that moment reads an empty file
and crashes, and of two changes at once one is lost.
"""

import functools
import json
from pathlib import Path
from types import ModuleType
from typing import Any

import yaml
from filelock import FileLock

from trialyard.core.files import atomic_write
from trialyard.engine.nni_fixes.tools import Function, replace, wrap

ALGORITHMS, SERVICES = "registered_algorithms.yml", "training_services.json"


def create_whole(config: ModuleType) -> None:
    @replace(config)
    def get_config_file(name: str) -> Path:
        path = config.get_config_directory() / name
        if not _has_content(path):
            with _lock(path):
                if not _has_content(path):
                    _write(path, config.get_builtin_config_file(name).read_text())
        return path


def change_algorithms_in_turn(config_manager: ModuleType) -> None:
    _take_turns(config_manager, ALGORITHMS, "register_algo_meta", "unregister_algo_meta")

    @replace(config_manager)
    def _save_custom_config(algorithms: Any) -> None:
        by_type: dict[str, list[Any]] = {}
        for algorithm in algorithms:
            by_type.setdefault(f"{algorithm.algo_type}s", []).append(algorithm.dump())
        _write(config_manager.get_config_file(ALGORITHMS), yaml.dump(by_type))


def change_services_in_turn(ts_management: ModuleType) -> None:
    _take_turns(ts_management, SERVICES, "register", "unregister")

    @replace(ts_management)
    def _save(services: Any) -> None:
        _write(ts_management.get_config_file(SERVICES), json.dumps(services, indent=4))


def _take_turns(module: ModuleType, name: str, *functions: str) -> None:
    def locked(original: Function, *args: Any, **kwargs: Any) -> Any:
        with _lock(module.get_config_file(name)):
            return original(*args, **kwargs)

    for function in functions:
        wrap(module, function)(locked)


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


@functools.cache  # only the same object can be taken again by its holder
def _lock(path: Path) -> FileLock:
    return FileLock(f"{path}.lock")


def _write(path: Path, text: str) -> None:
    with atomic_write(path.resolve()) as file:  # a link to a shared file stays a link
        file.write(text.encode())
