"""The ASGI application, under uvicorn's own connection, answers as our connection does."""

import asyncio
import socket
import threading

import pytest
import uvicorn

from ffnserve_server.core.service import Service
from ffnserve_server.core.settings import Settings
from ffnserve_server.runtime.lifecycle import load
from ffnserve_server.transports.http.app import create_gateway
from ffnserve_server.transports.http.asgi import as_application
from tests.support import RAW, Address, Hold, every_form, queued, rows, until


@pytest.fixture(scope="module")
def stock(repository):
    service = Service(Settings(device="cpu", threads=1))
    web = uvicorn.Server(uvicorn.Config(as_application(create_gateway(service)), lifespan="off", log_config=None))

    async def run(listening):
        await load(service, lambda _: [repository], print)
        await web.serve([listening])
        service.close()

    with socket.create_server(("127.0.0.1", 0)) as listening:
        thread = threading.Thread(target=asyncio.run, args=(run(listening),))
        thread.start()
        address = Address(listening.getsockname()[1])
        address.service = service
        yield address
        web.should_exit = True
        thread.join()


def assert_same(ours, theirs):
    assert ours[::2] == theirs[::2]
    assert set(ours.headers) == set(theirs.headers) - {"date", "server"}


@pytest.mark.parametrize("tokens", [2, 40_000])
@pytest.mark.parametrize("model", ["block", "nope"])
def test_every_form_gets_the_same_reply(server, stock, model, tokens):
    for path, body, media_type, headers in every_form(rows(tokens, 8), model):
        expected = server.post(path, body, media_type, **headers)
        assert_same(expected, stock.post(path, body, media_type, **headers))
        assert_same(expected, stock.post(path, iter([body[:10], body[10:]]), media_type, **headers))


def test_every_other_route_gets_the_same_reply(server, stock):
    for path in ("/", "/v2/", "/v1/models", "/openapi.json", "/a%3Fb", "/v1/models/block/transform", "/health/ready"):
        assert_same(server.get(path), stock.get(path))
    assert_same(*(each.post("/v2/repository/index", {"ready": True}) for each in (server, stock)))


def test_a_caller_that_leaves_is_noticed(stock, monkeypatch):
    stock.hold = Hold(monkeypatch)
    with stock.open("/v1/models/block/transform", bytes(32), media_type=RAW):
        until(lambda: queued(stock))
    until(lambda: not stock.service.ledger.tickets)
    stock.hold.release()
    assert stock.service.metrics.requests["block", "disconnected"] == 1
