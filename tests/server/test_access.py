import json
import os
import ssl
import urllib.request

import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families

from ffnserve_server.core.metrics import FAMILIES, full_name
from ffnserve_server.core.settings import ExplicitSettings, Settings
from tests.support import RAW, ROOT, command, hosted, rows, served, until

PATH = "/v1/models/block/transform"


def test_a_key_guards_all_but_the_probes_and_static_pages(repository):
    with served(repository, "--log-format", "json", env={"FFNSERVE_API_KEY": "sesame\n"}) as server:
        for path in ("/health/live", "/health/ready", "/v2/health/ready", "/docs", "/openapi.json"):
            assert server.get(path).status == 200
        assert b"narrow" not in server.get("/openapi.json").body
        for wrong in (
            {},
            {"Authorization": "Bearer sesam"},
            {"Authorization": "sesame"},
            {"Authorization": "Bearer é"},
        ):
            for path in ("/v1/models", "/metrics", "/v2", "/nowhere", "/health/live/../../metrics"):
                server.get(path, **wrong).refused(401, "unauthorized")
            for path in (PATH, "/v2/models/block/infer"):
                server.post(path, bytes(32), RAW, **wrong).refused(401, "unauthorized")
        assert server.post(PATH, bytes(32), RAW, Authorization="bearer sesame").status == 200
        server.post(PATH, bytes(32), RAW).refused(401, "unauthorized")  # The call that was just kept admits nobody.
    assert "sesame" not in "".join(server.log)
    assert all(json.loads(line)["level"] == "INFO" for line in server.log)


@pytest.mark.parametrize("name", ["API_KEY", "SSL_CERTFILE", "SSL_KEYFILE", "ALLOWED_HOSTS"])
@pytest.mark.parametrize("value", ["", " "])
def test_an_empty_guard_is_refused(name, value, monkeypatch):
    monkeypatch.setenv(f"FFNSERVE_{name}", value)
    with pytest.raises(ValueError, match=f"(?i){name}"):
        Settings()
    assert ExplicitSettings().api_key is None


def test_the_command_does_not_start_with_an_empty_guard(repository, monkeypatch):
    done = command("serve", repository, "--port", 0, env={"FFNSERVE_API_KEY": ""}, timeout=60)
    assert done.returncode == 2 and "FFNSERVE_API_KEY is set but empty" in done.stderr
    with pytest.raises(ValueError, match="host"):
        Settings(host="")  # That would be every address.
    monkeypatch.setenv("FFNSERVE_API_KEY", "")
    assert Settings(api_key="from the flag").api_key


def test_the_same_host_socket_follows_the_umask(repository, tmp_path):
    before = os.umask(0o077)
    try:
        with hosted(repository / "block", uds=tmp_path / "socket"):
            assert (tmp_path / "socket").stat().st_mode & 0o777 == 0o700
    finally:
        os.umask(before)


def test_tls_and_a_root_path(repository, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    with hosted(repository, ssl_certfile=tmp_path / "both.pem", root_path="/ffn/") as server:

        def ask(path, body=None):
            request = urllib.request.Request(f"https://127.0.0.1:{server.port}{path}", body, {"Content-Type": RAW})
            with urllib.request.urlopen(request, context=context) as reply:
                return reply.read()

        assert len(ask(PATH, rows(90_000, 8).tobytes())) == 90_000 * 32
        assert b"/ffn/openapi.json" in ask("/docs")
        assert json.loads(ask("/openapi.json"))["servers"] == [{"url": "/ffn"}]
    assert "PEM" in command("serve", repository, "--port", 0, "--ssl-certfile", __file__).stderr.splitlines()[-1]


def test_request_ids_are_kept_or_made_and_name_a_failure_in_the_log(held, caplog):
    made = {held.get(path, **{"X-Request-ID": "a b"}).headers["X-Request-ID"] for path in ("/v2", "/nowhere", PATH)}
    assert len(made - {"a b"}) == 3
    held.hold.fail_on = 0
    held.hold.release()
    assert held.post(PATH, bytes(32), RAW, **{"X-Request-ID": "mine"}).headers["X-Request-ID"] == "mine"
    assert "request mine failed" in caplog.text


def scrape(server):
    families = text_string_to_metric_families(server.get("/metrics").body.decode())
    return {(s.name.removeprefix("ffnserve_"), *s.labels.values()): s.value for f in families for s in f.samples}


def test_metrics_add_up_over_workers_and_strangers_make_no_labels(repository, pool):
    with served(repository / "block", "--workers", 2, "--max-pending-bytes", 10**6) as server:
        list(pool.map(lambda _: server.transform("block", rows(3, 8)), range(60)))
        for number in range(5):
            server.post(f"/v1/models/stranger{number}/transform", b"", RAW)
        expected = {
            ("requests_total", "block", "ok"): 60,
            ("requests_total", "", "unknown_model"): 5,
            ("tokens_total", "block"): 180,
            ("batch_tokens_sum",): 180,
            ("queue_seconds_bucket", "+Inf"): 60,
            ("pending_limit_bytes", "1"): 500_000,
            (
                "model_loaded",
                *map(server.get("/v1/models/block").json().get, ["fingerprint", "manifest_digest"]),
                "block",
            ): 2,
        }
        until(lambda: all(expected.items() <= found.items() for found in pool.map(scrape, [server] * 10)), 30)
        assert "stranger" not in str(scrape(server))


def test_every_setting_and_metric_is_documented():
    page = (ROOT / "docs/operations.md").read_text()
    assert [name for name in Settings.model_fields if f"`--{name.replace('_', '-')}" not in page] == ["sources"]
    assert not [name for name in FAMILIES if f"`{full_name(name)}" not in page]
