"""Another site's pages are kept out, by their Host and their Origin."""

import pytest

from ffnserve import AuthenticationError, Client
from ffnserve_server.core.settings import Settings
from tests.support import RAW, every_form, hosted, rows

PATH = "/v1/models/block/transform"
FOREIGN = [
    "evil.example",
    "evil.example:8000",
    "evil",
    "localhost.evil.example",
    "127.0.0.1.evil.example",
    "a@127.0.0.1",
]


def post(server, **headers):
    return server.post(PATH, bytes(32), RAW, **headers)


@pytest.mark.parametrize("host", FOREIGN)
def test_a_name_that_was_pointed_at_loopback_gets_nothing(server, host):
    assert post(server).status == 200  # The call that this keeps admits nobody else.
    for _ in range(2):
        post(server, Host=host, Origin=f"http://{host}").refused(403, "forbidden", "--allowed-hosts")
    for path in ("/", "/v1/models", "/v1/models/block/layers/0/neurons/0", "/metrics", "/openapi.json"):
        server.get(path, Host=host).refused(403, "forbidden")


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST.:9", "ffn.localhost", "127.0.0.1:9", "[::1]:9", "192.0.2.1"])
def test_local_names_and_addresses_are_answered(server, host):
    assert post(server, Host=host).status == post(server, Host=host, Origin=f"http://{host}").status == 200


@pytest.mark.parametrize("origin", ["http://evil.example", "null", "", "http://localhost:3000", "http://192.0.2.1"])
def test_a_foreign_page_runs_nothing(server, origin):
    for path, body, media_type, headers in every_form(rows(1, 8)):
        for kind in (media_type, "text/plain"):
            server.post(path, body, kind, **headers, Origin=origin).refused(403, "forbidden")


def test_our_own_page_works_behind_a_proxy_that_rewrites_the_host(server):
    assert post(server, Origin="https://ffn.example", **{"Sec-Fetch-Site": "same-origin"}).status == 200
    assert post(server, Origin="https://ffn.example", **{"Sec-Fetch-Site": "same-site"}).status == 403


def test_allowed_hosts_name_others_and_guard_any_address(repository):
    with hosted(repository / "block", host="0.0.0.0", allowed_hosts="FFN.example, *.team.example,localhost") as server:
        assert post(server, Host="ffn.example:443").status == post(server, Host="a.b.team.example").status == 200
        assert post(server, Origin="https://app.team.example").status == 200
        for host in (*FOREIGN, "team.example", "otherteam.example", "ffn.example.evil.example"):
            assert post(server, Host=host).status == post(server, Origin=f"http://{host}").status == 403
        assert post(server, Origin="http://localhost:3000").status == 403
    with pytest.raises(ValueError, match="no scheme or port"):
        Settings(allowed_hosts="https://ffn.example")


@pytest.mark.parametrize("settings", [{"host": "0.0.0.0"}, {"allowed_hosts": "*"}, {"api_key": "sesame"}])
def test_where_any_host_is_answered_a_foreign_page_is_still_refused(repository, settings):
    with hosted(repository / "block", **settings) as server:
        assert post(server, Host="ffnserve.default.svc", Authorization="Bearer sesame").status == 200
        assert post(server, Origin="http://evil.example", Authorization="Bearer sesame").status == 403


def test_the_metrics_port_has_no_key_so_it_is_guarded_even_beside_one(repository):
    with hosted(repository / "block", api_key="sesame", metrics_port=0) as server:
        assert server.metrics.get("/metrics").status == 200
        server.metrics.get("/metrics", Host="evil.example").refused(403, "forbidden")


def test_the_client_passes_the_reason_on(server, monkeypatch):
    monkeypatch.setattr("socket.getaddrinfo", lambda *_: [(2, 1, 6, "", ("127.0.0.1", server.port))])
    with Client("http://ffn.example") as client, pytest.raises(AuthenticationError, match="--allowed-hosts"):
        client.models()
