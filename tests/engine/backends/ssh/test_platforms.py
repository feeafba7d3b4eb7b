"""Which of NNI's platforms are run, and which are left to stock NNI."""

import pytest

from tests.harness import free_port

AML = {
    "platform": "aml",
    "subscriptionId": "id",
    "resourceGroup": "group",
    "workspaceName": "workspace",
    "computeTarget": "target",
}


@pytest.mark.parametrize("door", ["nnictl", "python"])
def test_a_cloud_platform_is_refused_with_the_way_to_stock_nni(lab, door):
    config = lab.config(trainingService=AML, nniManagerIp="127.0.0.1")
    script = f"""
        from nni.experiment import Experiment, ExperimentConfig

        Experiment(ExperimentConfig.load("config.yml")).start({free_port()})
    """
    arguments = {
        "nnictl": ["create", "--config", config, "--port", free_port()],
        "python": [lab.write("start.py", script)],
    }
    refused = lab.run(door, *arguments[door], check=False)
    assert refused.returncode == 2
    assert "trialyard runs no trials on aml" in refused.stderr
    assert "run stock NNI with TRIALYARD_PATCHES=0" in refused.stderr
    assert not list(lab.home.rglob("nni.sqlite"))
