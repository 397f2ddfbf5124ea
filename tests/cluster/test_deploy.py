"""The files in deploy/, against the real proxy, Prometheus's own checker and the Kubernetes schemas."""

import re
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import kubernetes_validate
import pytest
import yaml

from benchmarks.proxy import nginx_command
from ffnserve_server.core.metrics import FAMILIES, full_name
from ffnserve_server.core.settings import Settings
from ffnserve_server.runtime.worker import LAST_REPLY_SECONDS
from tests.cluster.same import BEARER, KEY, check_answers, check_offload
from tests.support import RAW, ROOT, Address, free_port, hosted, served, until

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
        for path in ("/health", "/v2/health", "/v2/models/smol", "/v2/models/smol/layers/20"):
            assert split.get(f"{path}/ready", **BEARER).status >= 500, path
        assert split.get("/v2/models/smol/layers/3/ready", **BEARER).status == 200


@pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx")
def test_the_compose_ports_are_guarded_though_the_containers_listen_on_every_address(repository, tmp_path):
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    (names,) = {each["environment"]["FFNSERVE_ALLOWED_HOSTS"] for each in services.values() if "build" in each}
    names = names.replace("${FFNSERVE_ALLOWED_HOSTS:-}", "")
    with (
        hosted(repository / "block", host="0.0.0.0", allowed_hosts=names) as server,
        nginx(tmp_path, {"shard-0": [server], "shard-1": [server]}) as proxy,
    ):
        for port in (server, proxy):
            for host in ("localhost:8000", *services):
                headers = {"Host": host, "Origin": f"http://{host}"}
                assert port.post("/v1/models/block/transform", bytes(32), RAW, **headers).status == 200
            port.get("/v1/models", Host="evil.example:8000").refused(403, "forbidden")


def test_the_manifests_fit_the_kubernetes_schemas():
    manifests = list(yaml.safe_load_all((DEPLOY / "kubernetes/ffnserve.yaml").read_text()))
    # KServe's own schema is not among them, but a predictor is a pod with bounds on its replicas.
    predictor = yaml.safe_load((DEPLOY / "kserve.yaml").read_text())["spec"]["predictor"]
    del predictor["minReplicas"], predictor["maxReplicas"], predictor["timeout"]
    for manifest in [*manifests, {"apiVersion": "v1", "kind": "Pod", "spec": predictor}]:
        kubernetes_validate.validate(manifest, KUBERNETES, strict=True)

    pod = manifests[0]["spec"]["template"]["spec"]
    names = {variable["name"] for variable in pod["containers"][0]["env"]}
    assert names <= {f"FFNSERVE_{name.upper()}" for name in Settings.model_fields}
    pod["enableServiceLink"] = pod.pop("enableServiceLinks")
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifests[0], KUBERNETES, strict=True)


def pod_template():
    template = next(yaml.safe_load_all((DEPLOY / "kubernetes/ffnserve.yaml").read_text()))["spec"]["template"]
    variables = template["spec"]["containers"][0]["env"]
    return template, {variable["name"]: variable.get("value") for variable in variables}


def test_the_manifests_own_scrape_needs_no_key(repository):
    template, variables = pod_template()
    assert template["metadata"]["annotations"]["prometheus.io/port"] == variables["FFNSERVE_METRICS_PORT"]
    here = {"FFNSERVE_SOURCES": str(repository), "FFNSERVE_DEVICE": "cpu", "FFNSERVE_METRICS_PORT": str(free_port())}
    with served(env=variables | here | {"FFNSERVE_API_KEY": KEY}) as server:
        assert server.get("/metrics").status == 401
        assert b"ffnserve_model_loaded{" in Address(int(here["FFNSERVE_METRICS_PORT"])).get("/metrics").body


def test_every_deployment_waits_for_the_longest_drain():
    longest = Settings().timeout + LAST_REPLY_SECONDS
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    assert all(int(service["stop_grace_period"].removesuffix("s")) > longest for service in services.values())
    assert yaml.safe_load((DEPLOY / "kserve.yaml").read_text())["spec"]["predictor"]["timeout"] > longest
    template, variables = pod_template()
    pause = int(template["spec"]["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][1])
    longest = pause + int(variables["FFNSERVE_TIMEOUT"]) + LAST_REPLY_SECONDS
    assert template["spec"]["terminationGracePeriodSeconds"] > longest


def test_kserve_is_left_no_limit_to_fill_in_below_a_request():
    (container,) = yaml.safe_load((DEPLOY / "kserve.yaml").read_text())["spec"]["predictor"]["containers"]
    assert container["resources"]["requests"].items() <= container["resources"]["limits"].items()


def test_the_alerts_use_only_metrics_that_the_server_has():
    used = re.findall(r"ffnserve_\w+", (DEPLOY / "alerts.yaml").read_text())
    assert {re.sub("_(total|bucket)$", "", name) for name in used} <= set(map(full_name, FAMILIES))


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_each_alert_fires_on_its_own_trouble_and_none_on_a_healthy_server(tmp_path):
    """A series is written as promtool takes it: its first value, its step in each minute, and the number of steps."""
    latency = "ffnserve_request_seconds_bucket{{instance='a',model='m',le='{}'}}".format
    outcome = "ffnserve_requests_total{{instance='a',model='m',outcome='{}'}}".format
    healthy = {
        latency("0.25"): "0+6000x30",
        latency("2.5"): "0+6000x30",
        latency("+Inf"): "0+6000x30",
        outcome("ok"): "0+6000x30",
        outcome("wrong_width"): "0+6000x30",
        "ffnserve_loop_busy_seconds_total{instance='a',worker='0'}": "0+20x30",
        "ffnserve_device_busy_seconds_total{instance='a',worker='0'}": "0+20x30",
        "ffnserve_pending_bytes{instance='a',worker='0'}": "10x30",
        "ffnserve_pending_limit_bytes{instance='a',worker='0'}": "100x30",
        "ffnserve_model_loaded{instance='a',model='m',fingerprint='1'}": "1x30",
        "ffnserve_model_loaded{instance='b',model='m',fingerprint='1'}": "1x30",
        "up{instance='a'}": "1x30",
        "up{instance='another program'}": "0x30",
    }
    troubles = {
        None: {},
        "Slow": {latency("0.25"): "0+60x30"},
        "LoopBusy": {"ffnserve_loop_busy_seconds_total{instance='a',worker='1'}": "0+58x30"},
        "DeviceBusy": {"ffnserve_device_busy_seconds_total{instance='a',worker='1'}": "0+58x30"},
        "BudgetFull": {"ffnserve_pending_bytes{instance='a',worker='0'}": "90x30"},
        "TurningAway": {outcome("overloaded"): "0+5x30"},
        "Failing": {outcome("internal"): "0+500x30"},
        "ModelFailed": {"ffnserve_model_failed{instance='a',model='m'}": "1x30"},
        "MixedVersions": {"ffnserve_model_loaded{instance='c',model='m',fingerprint='2'}": "1x30"},
        "Down": {"up{instance='a'}": "1x10 0x20"},
    }
    rules = yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"][0]["rules"]
    assert {rule["alert"] for rule in rules} == {f"Ffnserve{name}" for name in troubles if name}
    tests = [
        {
            "input_series": [{"series": series, "values": values} for series, values in (healthy | changes).items()],
            "promql_expr_test": [
                {
                    "expr": "group by (alertname) (ALERTS{alertstate='firing'})",
                    "eval_time": "25m",
                    "exp_samples": [{"labels": f"{{alertname='Ffnserve{name}'}}", "value": 1}] if name else [],
                }
            ],
        }
        | {"interval": "1m"}
        for name, changes in troubles.items()
    ]
    (tmp_path / "tests.yaml").write_text(yaml.dump({"rule_files": [str(DEPLOY / "alerts.yaml")], "tests": tests}))
    done = subprocess.run(["promtool", "test", "rules", tmp_path / "tests.yaml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
