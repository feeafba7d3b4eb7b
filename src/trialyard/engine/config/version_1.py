"""Configs in NNI 1's format: converted for the checks, whose findings then use its keys."""

import re
from typing import Any

from nni.experiment.config import convert

from trialyard.core.errors import InputError, suggest
from trialyard.engine.config.findings import Findings

PLATFORMS = ("local", "remote", "pai", "aml", "kubeflow", "frameworkcontroller")
_KEYS = {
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
_KEY = re.compile(rf"(?<![\w/'])({'|'.join(map(re.escape, _KEYS))})(?![\w/'])")
EXAMPLES = {
    "tuner": "tuner: {builtinTunerName: TPE, classArgs: {optimize_mode: maximize}}",
    "trialCommand": "trial: {command: trialyard-exec train.py, codeDir: .}",
    "searchSpace": "searchSpacePath: search_space.json",
}


def converted(document: dict[str, Any], findings: Findings) -> dict[str, Any]:
    platform = document["trainingServicePlatform"]
    if platform not in PLATFORMS:
        findings.error(
            "trainingServicePlatform", f"NNI 3 has no {platform!r}; {suggest(platform, PLATFORMS)}"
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
    for key in _KEYS.keys() & document.keys():
        findings.warn(key, f"is ignored in NNI 1's format; write {_KEYS[key]}")

    def reword(text: str) -> str:
        text = re.sub(r"^trainingService\.", f"{platform}Config.", text)
        return _KEY.sub(lambda found: _KEYS[found[0]], text)

    findings.reword = reword
    return {key: value for key, value in settings.items() if key != "_deprecated"}
