"""Loads an experiment config, checks all of it, and brings it into the form that NNI is given."""

import dataclasses
import json
import math
import os
import re
import traceback
import typing
from pathlib import Path
from typing import Any

from nni.experiment.config import AlgorithmConfig, ExperimentConfig, convert, utils
from nni.experiment.config.training_service import TrainingServiceConfig

from trialyard.core.errors import InputError, suggest
from trialyard.engine.config.algorithms import (
    OWN,
    Settings,
    check_algorithms,
    check_own_tuner,
    check_space,
)
from trialyard.engine.config.files import Findings, read_document
from trialyard.engine.config.trials import check_machine, check_placeholders

REQUIRED = ("trialConcurrency", "trainingService", "tuner")
PLATFORMS = ("local", "remote")
EXAMPLES = {
    "trialCommand": "trialCommand: trialyard-exec train.py",
    "searchSpace": "searchSpaceFile: search_space.json",
    "trialConcurrency": "trialConcurrency: 2",
    "trainingService": "trainingService: {platform: local}",
    "tuner": "tuner: {className: trialyard.search.Tuner, classArgs: {optimize_mode: maximize}}",
}
LOG_LEVELS = ("fatal", "error", "warning", "info", "debug", "trace")


def load_config(path: Path) -> tuple[ExperimentConfig, list[str]]:
    """Return a config file's experiment and its warnings, or raise InputError with each problem."""
    findings = Findings(str(path))
    return config_from(read_document(path, findings, is_config=True), findings), findings.warnings


def config_from(document: Any, findings: Findings) -> ExperimentConfig:
    """Return the experiment in `document`, the content of the file that `findings` is about."""
    path = Path(findings.source)
    if not isinstance(document, dict):
        raise InputError(f"{path}: must hold settings, such as `trialCommand: python train.py`")
    if "trainingServicePlatform" in document:
        document = _from_version_1(document, findings)
        return checked_config(document, path.parent, findings, EXAMPLES | VERSION_1_EXAMPLES)
    return checked_config(document, path.parent, findings)


def checked_config(
    document: Settings, folder: Path, findings: Findings, examples: dict[str, str] = EXAMPLES
) -> ExperimentConfig:
    """Check a config in NNI 3's format, and return its experiment.

    Relative paths in the document start at `folder`. `examples` are shown for missing keys.
    """
    given = {
        utils.case_insensitive(str(key)) for key, value in document.items() if value is not None
    }
    config = checked_section(document, ExperimentConfig, "", findings)
    if "advisor" in config and "tuner" not in config:
        config["tuner"] = config.pop("advisor")
        given.add("tuner")
    for key in REQUIRED:
        if key.lower() not in given:
            findings.error(key, f"is missing; add `{examples[key]}`")
    check_values(config, findings)
    _resolve_folder(config, "trialCodeDirectory", folder, findings)
    _check_training_service(config, folder, findings)
    if _lacks_command(config):
        findings.error("trialCommand", f"is missing; add `{examples['trialCommand']}`")
    for role in (role for role in ("tuner", "assessor") if role in config):
        config[role] = checked_section(config[role], AlgorithmConfig, f"{role}.", findings)
        if "className" in config[role]:
            _resolve_folder(config[role], "codeDirectory", folder, findings)
    check_algorithms(config, findings)
    earlier_errors = len(findings.errors)
    # The space of an Optuna objective is learnt as its trials ask for it.
    is_learnt = config.get("searchSpace") == {} and " --returns=" in str(config.get("trialCommand"))
    if config.keys() & {"searchSpace", "searchSpaceFile"}:
        if not is_learnt:
            _read_space(config, folder, findings)
    else:
        findings.error("searchSpace", f"is missing; add `{examples['searchSpace']}`")
    if config.get("tuner", {}).get("className") == OWN["tuner"]:
        space = (
            config["searchSpace"]
            if len(findings.errors) == earlier_errors and not is_learnt
            else None
        )
        check_own_tuner(config["tuner"].setdefault("classArgs", {}), space, folder, findings)
    check_placeholders(config, findings)
    findings.raise_errors()
    return _build(config, folder, findings)


def check_values(config: Settings, findings: Findings) -> None:
    """Check the limits, the durations and the log level."""
    for key, least in (("trialConcurrency", 1), ("maxTrialNumber", 1), ("trialGpuNumber", 0)):
        if config.get(key, least) < least:
            findings.error(key, f"must be at least {least}, not {config[key]}")
    for key in ("maxExperimentDuration", "maxTrialDuration"):
        if key in config and not _is_duration(config[key]):
            findings.error(key, f"{config[key]!r} is no duration; write 30s, 10m, 1.5h or 2d")
    if config.get("logLevel", "info") not in LOG_LEVELS:
        findings.error("logLevel", f"unknown level; {suggest(config['logLevel'], LOG_LEVELS)}")
    if config.get("useAnnotation"):
        findings.error("useAnnotation", "NNI 3 has no annotations; give a searchSpace")


def check_update(key: str, value: Any) -> None:
    """Raise InputError unless a running search can take this limit. None lifts a limit."""
    findings = Findings("the update")
    if key == "trialConcurrency" and value is None:
        findings.error(key, "is missing")
    check_values(checked_section({key: value}, ExperimentConfig, "", findings), findings)
    findings.raise_errors()


def _is_duration(value: str | int) -> bool:
    try:
        return 0 < utils.parse_time(value) < math.inf
    except (ValueError, OverflowError):
        return False


def _resolve_folder(section: Settings, key: str, folder: Path, findings: Findings) -> None:
    section[key] = utils.resolve_path(section.get(key, "."), folder)
    if not os.path.isdir(section[key]):
        findings.error(key, f"there is no folder {section[key]}")


def left_to_stock_nni(platform: str) -> str:
    """Return the message that refuses one of NNI's other platforms."""
    return (
        f"trialyard runs no trials on {platform}: NNI's services for it are part of its Node "
        "manager, which stores wrong results and lets anyone in. Use local, remote or --ray, or "
        "run stock NNI with TRIALYARD_PATCHES=0"
    )


def _check_training_service(config: Settings, folder: Path, findings: Findings) -> None:
    service = config.get("trainingService")
    if isinstance(service, list) and len(service) == 1 and isinstance(service[0], dict):
        service = config["trainingService"] = service[0]
    if isinstance(service, list) or isinstance((service or {}).get("platform"), list):
        findings.error(
            "trainingService",
            "NNI 3.0 cannot run on a list of platforms; "
            f"give one, as in `{EXAMPLES['trainingService']}`",
        )
        del config["trainingService"]
    elif service is not None:
        platform = service.get("platform")
        try:
            schema = type(utils.training_service_config_factory(platform))
        except ValueError:
            known = (schema.platform for schema in TrainingServiceConfig.__subclasses__())
            hint = suggest(platform, filter(lambda name: isinstance(name, str), known))
            findings.error("trainingService.platform", f"unknown platform {platform!r}; {hint}")
        else:
            if platform not in PLATFORMS:
                findings.error("trainingService.platform", left_to_stock_nni(platform))
            service = checked_section(service, schema, "trainingService.", findings)
            config["trainingService"] = service
            if "trialCodeDirectory" in service:
                _resolve_folder(service, "trialCodeDirectory", folder, findings)
            if platform == "local":
                check_machine(config | service, findings)


def _lacks_command(config: Settings) -> bool:
    service = config.get("trainingService") or {}
    has_roles = service.get("platform") == "kubeflow" or "taskRoles" in service
    return not (has_roles or (config | service).get("trialCommand"))


def _read_space(config: Settings, folder: Path, findings: Findings) -> None:
    """Check the space and put it into the config, so that a resume needs no file."""
    if "searchSpaceFile" in config:
        path = folder / os.path.expanduser(config.pop("searchSpaceFile"))
        findings = findings.about(os.path.normpath(path))
        try:
            config["searchSpace"] = read_document(Path(findings.source), findings)
        except InputError as error:
            findings.errors.append(str(error))
            return
    check_space(config["searchSpace"], config.get("tuner", {}), findings)


def _build(config: Settings, folder: Path, findings: Findings) -> ExperimentConfig:
    """Build NNI's config, whose own checks catch whatever ours leave open."""
    utils.set_base_path(folder)
    try:
        built = ExperimentConfig(**config)
        json.dumps(built.json(), allow_nan=False)
    except Exception as error:
        cause: Any = str(error) or traceback.extract_tb(error.__traceback__)[-1].line
        raise InputError(f"{findings.source}: {cause}") from None
    finally:
        utils.unset_base_path()
    return built


_TYPE_NAMES = {
    int: "a whole number",
    str: "text",
    bool: "true or false",
    list: "a list",
    dict: "a mapping",
}


def checked_section(
    section: dict[Any, Any], schema: Any, prefix: str, findings: Findings
) -> dict[str, Any]:
    """Check a section's keys and types against NNI's class for it, and return the valid ones.

    They are returned in their usual spelling, since NNI ignores case and `_`.
    """
    hints = typing.get_type_hints(schema)
    fields = {
        utils.case_insensitive(field.name): field.name for field in dataclasses.fields(schema)
    }
    settings = {}
    for key, value in section.items():
        field = fields.get(utils.case_insensitive(str(key)))
        if field is None:
            hint = suggest(key, map(utils.camel_case, fields.values()))
            findings.error(f"{prefix}{key}", f"unknown key; {hint}")
        elif value is None:
            continue
        elif expected := _expected_type(value, hints[field]):
            findings.error(f"{prefix}{key}", f"must be {expected}, not {value!r:.60}")
        else:
            settings[utils.camel_case(field)] = value
    return settings


def _expected_type(value: Any, hint: Any) -> str | None:
    """Return what the value should have been, or None if it has the right type."""
    options = typing.get_args(hint) if typing.get_origin(hint) is typing.Union else [hint]
    kinds: list[Any] = [typing.get_origin(option) or option for option in options]
    kinds = [dict if dataclasses.is_dataclass(kind) else kind for kind in kinds]
    if isinstance(value, dict | list) and type(value) in kinds:
        return None  # a section, which is checked by itself
    if utils.is_instance(value, hint) and not (isinstance(value, bool) and int in kinds):
        return None
    return " or ".join(_TYPE_NAMES[kind] for kind in kinds if kind in _TYPE_NAMES) or str(hint)


VERSION_1_PLATFORMS = ("local", "remote", "pai", "aml", "kubeflow", "frameworkcontroller")
_VERSION_1_KEYS = {
    "maxExperimentDuration": "maxExecDuration",
    "maxTrialNumber": "maxTrialNum",
    "maxTrialNumberPerGpu": "maxTrialNumPerGpu",
    "searchSpace": "searchSpacePath",
    "searchSpaceFile": "searchSpacePath",
    "experimentWorkingDirectory": "logDir",
    "trialCommand": "trial.command",
    "trialCodeDirectory": "trial.codeDir",
    "trialGpuNumber": "trial.gpuNum",
    "codeDirectory": "codeDir",
    "tuner.name": "tuner.builtinTunerName",
    "assessor.name": "assessor.builtinAssessorName",
    "tunerGpuIndices": "tuner.gpuIndices",
}
_RENAMED_KEY = re.compile(rf"(?<![\w/'])({'|'.join(map(re.escape, _VERSION_1_KEYS))})(?![\w/'])")
VERSION_1_EXAMPLES = {
    "tuner": "tuner: {builtinTunerName: TPE, classArgs: {optimize_mode: maximize}}",
    "trialCommand": "trial: {command: trialyard-exec train.py, codeDir: .}",
    "searchSpace": "searchSpacePath: search_space.json",
}


def _from_version_1(document: dict[str, Any], findings: Findings) -> dict[str, Any]:
    """Convert a config in NNI 1's format, and make later findings use that format's keys."""
    platform = document["trainingServicePlatform"]
    if platform not in VERSION_1_PLATFORMS:
        findings.error(
            "trainingServicePlatform",
            f"NNI 3 has no {platform!r}; {suggest(platform, VERSION_1_PLATFORMS)}",
        )
        findings.raise_errors()
    try:
        settings = convert.to_v2(document)
    except Exception as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else repr(error)
        raise InputError(
            f"{findings.source}: cannot convert this NNI 1 config ({cause}); mend that, or "
            "replace trainingServicePlatform by trainingService, and the rest by NNI 3's keys"
        ) from None
    findings.warn(
        "trainingServicePlatform", "this is NNI 1's format, which is converted on reading"
    )
    for key in _VERSION_1_KEYS.keys() & document.keys():
        findings.warn(key, f"is ignored in NNI 1's format; write {_VERSION_1_KEYS[key]}")

    def reword(text: str) -> str:
        text = re.sub(r"^trainingService\.", f"{platform}Config.", text)
        return _RENAMED_KEY.sub(lambda found: _VERSION_1_KEYS[found[0]], text)

    findings.reword = reword
    return {key: value for key, value in settings.items() if key != "_deprecated"}
