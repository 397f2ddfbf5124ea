"""Real Ray clusters. test_ray.py runs these, in a private network."""

import gzip
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
import psutil
import pytest
import yaml
from ray.cluster_utils import Cluster
from torch import nn

from ffnserve import Client
from ffnserve_export import export
from tests.cluster.same import BEARER, KEY, check_answers, check_offload, same_reply
from tests.support import FFNSERVE, NPY, RAW, ROOT, Address, command, hosted, npy, row_error, rows, served, until

assert [name for _, name in socket.if_nameindex()] == ["lo"]
MIXED = Path(os.environ["MIXED"])
ADDRESS = Address(8000)
WEIGHTS = 30 * 3 * 576 * 1536 * 2  # in bf16


@pytest.fixture
def whole():
    with hosted(MIXED, api_key=KEY) as server:
        yield server


@pytest.fixture
def cluster():
    """A head that computes nothing, and two worker nodes."""
    small = {"object_store_memory": 200 << 20, "memory": 4 << 30}
    cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, **small})
    cluster.workers = [cluster.add_node(num_cpus=4, **small) for _ in range(2)]
    yield cluster
    cluster.shutdown()


def replicas(name, parent=1):
    found = []
    for process in psutil.Process(parent).children(recursive=True):
        with suppress(psutil.Error):
            if f"ServeReplica:ffnserve:{name}" in "".join(process.cmdline()):
                found.append(process)
    return found


@contextmanager
def load(whole, pool, callers, model, x, layers):
    """Callers with the client's default retries. Gives a list that grows with each right answer."""
    stop, answers = threading.Event(), []
    expected = [Client(whole.url, KEY).transform(model, x, layer) for layer in range(layers)]

    def call(layer):
        with Client(ADDRESS.url, KEY) as client:
            while not stop.is_set():
                layer = (layer + 1) % layers
                assert row_error(client.transform(model, x, layer), expected[layer]) < 1e-5
                answers.append(layer)

    futures = [pool.submit(call, number) for number in range(callers)]
    try:
        yield answers
    finally:
        stop.set()
        for future in futures:
            future.result()


def test_a_local_cluster_answers_as_one_server(whole):
    arguments = [MIXED, "--shards", 2, "--threads", 1, "--device", "cpu"]
    with served(*arguments, command=[FFNSERVE, "cluster"], env={"FFNSERVE_API_KEY": KEY}) as split:
        check_answers(split, whole)
        check_offload(split)
        for path in ("", "/smol", "/alias", "/amlp", "/broken", "/nope", "/smol/layers/30", "/smol?what=1"):
            same_reply(split, whole, "GET", f"/v1/models{path}")
        for path in ("/", "/v2", "/v2/models/block", "/nowhere", "/v1/models/block/transform"):
            same_reply(split, whole, "GET", path)
        for path in ("alias", "amlp", "amlp/layers/1", "smol", "smol/layers/30", "nope", "broken"):
            same_reply(split, whole, "POST", f"/v1/models/{path}/transform", npy(rows(3, 8)), **{"Content-Type": NPY})
        packed, headers = gzip.compress(rows(8).tobytes()), {"Content-Type": RAW, "Content-Encoding": "gzip"}
        assert same_reply(split, whole, "POST", "/v1/models/block/transform", packed, **headers).status == 200
        split.get("/v1/models").refused(401, "unauthorized")
        split.get("/v2/models/smol", **BEARER).refused(404, "unknown_route", "several shards")
        listening = [each.laddr for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN]
        # Ray gives each replica a port on every address, and has no setting for it.
        exposed = [port for ip, port in listening if ip not in ("127.0.0.1", "::1", "::ffff:127.0.0.1")]
        assert len(exposed) == len(replicas("")) == 3
        for port in exposed:
            with grpc.insecure_channel(f"127.0.0.1:{port}") as channel, pytest.raises(grpc.RpcError) as refusal:
                channel.unary_unary("/ray.serve.ASGIService/HandleRequest")(b"", timeout=60)
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert split.process.returncode == 0
    until(lambda: not replicas(""))


def test_a_replica_that_cannot_load_says_why(tmp_path):
    shutil.copytree(MIXED / "block", tmp_path / "block")
    next((tmp_path / "block").glob("*.safetensors")).write_bytes(b"")
    result = command("cluster", tmp_path / "block")
    assert result.returncode == 1
    assert re.search("Ray could not deploy it: .* is missing or damaged", result.stderr)


def test_three_nodes_lose_a_replica_and_then_a_node(whole, cluster, pool):
    result = command("cluster", MIXED, "--address", cluster.address, "--shards", 2, "--replicas", 2, "--api-key", KEY)
    assert result.returncode == 0, result.stderr
    check_answers(ADDRESS, whole)
    # A front is the same process without weights.
    empty = replicas("front")[0].memory_full_info().uss
    shares = [(each.memory_full_info().uss - empty) / WEIGHTS for each in replicas("shard")]
    print("each replica's share of the weights:", shares)
    assert len(shares) == 4
    assert all(0.45 < share < 0.5 + 64e6 / WEIGHTS for share in shares)  # The engine takes some memory too.

    def recovered(lost):
        until(lambda: not any(each in lost for each in replicas("")) and len(replicas("")) == 6)
        goal = len(answers) + 2000
        until(lambda: len(answers) > goal)

    with load(whole, pool, 8, "smol", rows(2, 576), layers=30) as answers:
        recovered([])
        for name in ("shard-0", "front"):
            (lost := replicas(name)[0]).kill()
            recovered([lost])
        node = cluster.workers[0]
        lost = replicas("", node.all_processes["raylet"][0].process.pid)
        assert any(each in lost for each in replicas("shard"))
        cluster.remove_node(node, allow_graceful=False)
        recovered(lost)
    print("right answers:", len(answers))
    check_answers(ADDRESS, whole)


def test_the_shipped_config_deploys_and_scales(whole, pool, tmp_path):
    # Few bytes and much arithmetic, so that requests queue in a shard. With SmolLM2 they queue in the front.
    models = shutil.copytree(MIXED, tmp_path / "models")
    export(nn.Sequential(nn.Linear(8, 4096), nn.Linear(4096, 4096), nn.Linear(4096, 8)), models / "heavy", d_in=8)
    config = yaml.safe_load((ROOT / "deploy/ray-serve.yaml").read_text())
    config["applications"][0]["args"] |= {"source": str(models), "device": "cpu", "max_replicas": 2}
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    ray, serve = (Path(sys.executable).with_name(name) for name in ("ray", "serve"))
    subprocess.run([ray, "start", "--head", "--num-cpus", "4"], env=os.environ | {"FFNSERVE_API_KEY": KEY}, check=True)
    subprocess.run([serve, "deploy", tmp_path / "serve.yaml"], check=True)

    def ready():
        with suppress(OSError):
            return ADDRESS.get("/health/ready").status == 200

    until(ready)
    check_answers(ADDRESS, whole)
    assert len(replicas("shard")) == 2
    with hosted(models / "heavy") as alone, load(alone, pool, 48, "heavy", rows(256, 8), layers=1):
        until(lambda: len(replicas("shard")) > 2, 240)
