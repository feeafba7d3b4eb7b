"""What the machine offers."""

import pytest

from trialyard.core.process import cpu_quotas

V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "300000 100000"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "10000 100000", "a/cpu.max": "max 100000"}, 1),
        ("3:cpu,cpuacct:/docker/1f\n2:cpuset:/", V1 | {"cpu/cpu.cfs_quota_us": "400000\n"}, 4),
        ("3:cpu:/", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, None),
    ],
)
def test_the_tightest_cgroup_limits_the_cores(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert min(cpu_quotas(tmp_path), default=None) == expected


@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, "3000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, "None")],
)
def test_a_script_on_nni_spins_briefly_unless_its_user_chose(lab, given, expected):
    lab.env.pop("GOMP_SPINCOUNT", None)
    script = "import os, nni; print(os.environ.get('GOMP_SPINCOUNT'))"
    assert lab.run("python", "-c", script, env=lab.env | given).stdout.strip() == expected
