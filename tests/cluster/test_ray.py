"""Runs on_ray.py with a network and processes of its own: Ray opens many ports, and probes for cloud metadata."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
PRIVATE = [*UNSHARE, "sh", "-c", 'ip link set lo up && "$@"', "-"]


@pytest.mark.timeout(900)
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "test_a_local_cluster_answers_as_one_server",
        "test_a_replica_that_cannot_load_says_why",
        "test_three_nodes_lose_a_replica_and_then_a_node",
        "test_the_shipped_config_deploys_and_scales",
    ],
)
def test_in_a_private_network(mixed, name, tmp_path):
    if not shutil.which("unshare") or subprocess.run([*PRIVATE, "true"]).returncode:
        pytest.skip("needs Linux's unshare and ip")
    env = os.environ | {"MIXED": str(mixed), "HF_HUB_OFFLINE": "1", "RAY_USAGE_STATS_ENABLED": "0"}
    inner = [
        sys.executable,
        "-m",
        "pytest",
        "-qs",
        "-Wdefault",
        "--timeout=0",
        f"--basetemp={tmp_path}/inner",
        f"tests/cluster/on_ray.py::{name}",
    ]
    assert subprocess.run([*PRIVATE, *inner], cwd=ROOT, env=env, timeout=900).returncode == 0
