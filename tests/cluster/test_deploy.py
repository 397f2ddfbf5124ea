"""The files in deploy/, against the real proxy and the Kubernetes schemas."""

import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import kubernetes_validate
import pytest
import yaml

from benchmarks.proxy import nginx_command
from ffnserve_server.core.settings import Settings
from tests.cluster.same import KEY, check_answers, check_offload
from tests.support import ROOT, Address, free_port, hosted, served, until

DEPLOY = ROOT / "deploy"
KUBERNETES = "1.34"
SETTINGS = ["--device", "cpu", "--threads", 1, "--api-key", KEY]


@contextmanager
def nginx(folder, shards):
    port = free_port()
    ports = {name: [replica.port for replica in replicas] for name, replicas in shards.items()}
    with subprocess.Popen(nginx_command(folder, port, ports)) as process:
        try:
            until(lambda: process.poll() is not None or _listens(port))
            yield Address(port)
        finally:
            process.terminate()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx")
def test_nginx_in_front_of_the_compose_shards_answers_as_one_server(mixed, tmp_path):
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    with ExitStack() as stack:

        def replica(name):
            return stack.enter_context(served(mixed / "smol", *services[name]["command"][1:], *SETTINGS))

        shards = {"shard-0": [replica("shard-0")], "shard-1": [replica("shard-1"), replica("shard-1")]}
        whole = stack.enter_context(hosted(mixed / "smol", api_key=KEY))
        split = stack.enter_context(nginx(tmp_path, shards))
        check_offload(split)
        first, second = (each.process for each in shards["shard-1"])
        first.kill()
        check_answers(split, whole)
        second.kill()
        second.wait()
        assert split.get("/health/ready").status >= 500


def test_the_manifests_fit_the_kubernetes_schemas():
    manifests = list(yaml.safe_load_all((DEPLOY / "kubernetes/ffnserve.yaml").read_text()))
    # KServe's own schema is not among them, but a predictor is a pod with bounds on its replicas.
    predictor = yaml.safe_load((DEPLOY / "kserve.yaml").read_text())["spec"]["predictor"]
    del predictor["minReplicas"], predictor["maxReplicas"]
    for manifest in [*manifests, {"apiVersion": "v1", "kind": "Pod", "spec": predictor}]:
        kubernetes_validate.validate(manifest, KUBERNETES, strict=True)

    pod = manifests[0]["spec"]["template"]["spec"]
    names = {variable["name"] for variable in pod["containers"][0]["env"]}
    assert names <= {f"FFNSERVE_{name.upper()}" for name in Settings.model_fields}
    pod["enableServiceLink"] = pod.pop("enableServiceLinks")
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifests[0], KUBERNETES, strict=True)
