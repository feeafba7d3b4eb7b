"""NNI's files of registered algorithms and training services, shared by one environment."""

import pytest

# Forked processes meet at a barrier, so they touch a new folder within microseconds of each other.
TOGETHER = """
    import multiprocessing, os, sys

    from nni.experiment.config.utils import training_service_config_factory
    from nni.tools import package_utils

    def read(_):
        assert package_utils.get_algo_meta("TPE").is_builtin
        assert training_service_config_factory("local").platform == "local"

    def register(number):
        meta = {"algoType": "tuner", "builtinName": f"T{number}", "className": "a.B"}
        package_utils.register_algo_meta(package_utils.AlgoMeta.load({**meta, "nniVersion": "3.0"}))

    def together(*jobs):
        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(len(jobs))

        def run(job, number):
            barrier.wait()
            job(number)

        processes = [context.Process(target=run, args=(job, n)) for n, job in enumerate(jobs)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        assert [process.exitcode for process in processes] == [0] * len(jobs)

    for attempt in range(10):
        os.environ["NNI_CONFIG_DIR"] = f"{sys.argv[1]}/{attempt}"
        together(register, register, register, read, read, read)
        names = [meta.name for meta in package_utils.get_all_algo_meta() if not meta.is_builtin]
        assert sorted(names) == ["T0", "T1", "T2"], names
"""

SERVICE = """
    from types import SimpleNamespace

    nni_training_service_info = SimpleNamespace(
        config_class=dict, node_module_path="here", node_class_name="Mine"
    )
"""


@pytest.fixture
def folder(lab):
    lab.env.update(NNI_CONFIG_DIR=str(lab.folder / "registries"), PYTHONPATH=str(lab.folder))
    return lab.folder / "registries"


def test_programs_that_first_use_them_together_lose_nothing(lab, folder):
    lab.run("python", lab.write("together.py", TOGETHER), folder)


def test_a_search_runs_after_an_interrupted_copy_left_them_empty(lab, folder):
    for name in ("registered_algorithms.yml", "training_services.json"):
        lab.write(folder / name, "")
    [trial] = lab.create("import nni; nni.report_final_result(1)").wait()
    assert trial.final == 1


def test_a_change_leaves_an_open_reader_the_whole_old_file(lab, folder):
    lab.write("service.py", SERVICE)
    with lab.write(folder / "training_services.json", "{}").open() as reader:
        lab.run("nnictl", "trainingservice", "register", "--package", "service")
        assert reader.read() == "{}"
    assert lab.run("nnictl", "trainingservice", "list").stdout.split() == ["service"]
