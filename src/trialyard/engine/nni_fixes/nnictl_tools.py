"""Repairs of the `nnictl` commands that need no experiment."""

from argparse import Namespace
from pathlib import Path
from types import ModuleType
from typing import Any

from trialyard.core.errors import InputError, TrialyardError
from trialyard.engine.nni_fixes.tools import Function, replace, wrap


def explain_bad_algorithms(management: ModuleType) -> None:
    """`algo register` shows a traceback for a missing key or class."""

    @wrap(management)
    def read_reg_meta_list(original: Function, path: str) -> Any:
        try:
            return original(path)
        except (AssertionError, AttributeError):
            raise InputError(
                f"{path} needs algoType (tuner, assessor or advisor), builtinName and className"
            ) from None

    @wrap(management)
    def verify_algo_import(original: Function, meta: Any) -> None:
        try:
            original(meta)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"cannot import {meta.class_name}: {error}") from None


def clean_any_config(utils: ModuleType) -> None:
    """`platform clean` reads only NNI 1's configs, and exits 0 with `platform None` for others."""

    @wrap(utils)
    def platform_clean(original: Function, args: Namespace) -> None:
        from trialyard.engine.config.files import read_document
        from trialyard.engine.config.findings import Findings

        config = read_document(Path(args.config), Findings(args.config), is_config=True)
        if isinstance(config, dict) and "trainingServicePlatform" in config:
            return original(args)
        service = config.get("trainingService") if isinstance(config, dict) else None
        if not (isinstance(service, dict) and service.get("platform") == "local"):
            raise InputError("NNI cleans other machines only from a config in NNI 1's format")
        utils.print_normal("The local platform keeps nothing outside its experiments.")


def refuse_what_is_gone(nnictl: ModuleType) -> None:
    """NNI 3.0 still offers two commands whose parts it no longer ships. `ss_gen` runs a whole
    training and exits 0 with nothing; `jupyter-extension` leaves half an installation."""

    @replace(nnictl)
    def search_space_auto_gen(_: Namespace) -> None:
        raise TrialyardError("NNI 3.0 cannot generate a space; write one, or use trialyard sweep")

    @replace(nnictl)
    def _jupyter_install(_: Namespace) -> None:
        raise TrialyardError("NNI 3.0 ships no JupyterLab extension; use the web UI")

    @wrap(nnictl)
    def _jupyter_uninstall(original: Function, args: Namespace) -> None:
        try:
            original(args)
        except (ImportError, FileNotFoundError):
            raise TrialyardError("the JupyterLab extension is not installed") from None
