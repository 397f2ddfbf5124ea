import asyncio
import multiprocessing
import pickle
import shutil
import socket

import numpy as np
import pytest
import torch
import trustme

import ffnserve
from ffnserve import AsyncClient, Client
from ffnserve.client import cancellation
from ffnserve.client.transports.http import HttpTransport
from ffnserve_server.errors import RequestError
from tests.support import computed, hosted, queued, row_error, rows, until


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    seen = []
    monkeypatch.setattr(cancellation, "sleep", seen.append)
    return seen


@pytest.fixture
def client(server):
    with Client(server.url) as client:
        yield client


@pytest.mark.parametrize("shape", [(8,), (3, 8), (2, 3, 8), (2, 1, 3, 8), (0, 8)])
def test_the_same_kind_rank_and_type_come_back(client, modules, shape):
    x, expected = rows(*shape), computed(modules["narrow"], rows(*shape))
    arrays = [x.astype(dtype) for dtype in ("f4", ">f4", "f8", "f2")] + [np.asfortranarray(x)]
    tensors = [torch.tensor(x, dtype=dtype, requires_grad=True) for dtype in (torch.float32, torch.bfloat16)]
    for given in arrays + tensors:
        y = client.transform("narrow", given)
        assert (type(y), y.dtype) == (type(given), given.dtype)
        values = y.float().numpy() if isinstance(y, torch.Tensor) else y
        np.testing.assert_allclose(values, expected, atol=1e-5 if given.itemsize > 2 else 5e-2)
        y += 1  # It is the caller's own.
    assert client.transform("narrow", x.astype(int)).dtype == np.float32
    assert client.transform("narrow", x.tolist()) == client.transform("narrow", x).tolist()


def test_lists_of_sequences_keep_their_lengths_and_kinds(client, modules):
    given = [[], rows(3, 8), torch.tensor(rows(12, 8)), rows(1, 8).tolist()]
    results = client.transform("amlp", given)
    assert [(type(y), len(y)) for y in results] == [(type(x), len(x)) for x in given]
    for y in results[1:]:
        assert row_error(y.tolist() if hasattr(y, "tolist") else y, computed(modules["amlp"], rows(len(y), 8))) < 1e-5
    assert row_error(client.transform("amlp", list(rows(3, 8))), results[1]) < 1e-5


@pytest.mark.parametrize("limit", ["body", "reply", "pending"])
def test_large_inputs_are_cut_to_the_limits_and_never_inside_a_sequence(repository, modules, limit):
    with hosted(repository, **{f"max_{limit}_bytes": 1000}) as server:
        for name, x in (("block", rows(500, 8)), ("amlp", rows(50, 11, 8))):
            assert row_error(Client(server.url).transform(name, x), computed(modules[name], x)) < 1e-5
        assert len(server.worker.http.connections) <= 2


def test_very_many_short_sequences_fit_in_urls(client):
    assert client.transform("amlp", rows(40_000, 1, 8)).shape == (40_000, 1, 8)


def test_a_call_starts_again_if_the_model_changes_midway(tmp_path, repository, modules, monkeypatch):
    shutil.copytree(repository, tmp_path, dirs_exist_ok=True)
    (tmp_path / "m").symlink_to("block")
    with hosted(tmp_path, max_body_bytes=320) as server:
        client, request, sent = Client(server.url), HttpTransport.transform, []
        old = client.describe("m")["fingerprint"]

        def switching(self, *arguments):
            sent.append(arguments)
            if len(sent) == 2:
                (tmp_path / "m").unlink()
                (tmp_path / "m").symlink_to("narrow")
                server.service.repository.refresh()
            return request(self, *arguments)

        monkeypatch.setattr(HttpTransport, "transform", switching)
        assert row_error(client.transform("m", rows(50, 8)), computed(modules["narrow"], rows(50, 8))) < 1e-5
        with pytest.raises(ffnserve.ModelChangedError):
            client.transform("m", rows(1, 8), fingerprint=old)


@pytest.mark.parametrize("code", ["overloaded", "draining"])
def test_a_busy_server_is_retried_with_growing_pauses(server, client, monkeypatch, pauses, code):
    def refuse():
        if len(pauses) < 5:
            raise RequestError(code, "not now")

    monkeypatch.setattr(server.service, "check_ready", refuse)
    with pytest.raises(ffnserve.UnavailableError, match="not now") as caught:
        client.transform("block", rows(8))
    assert pickle.loads(pickle.dumps(caught.value)).code == code
    assert len(pauses) == 3
    assert pauses == sorted(pauses)
    assert client.transform("block", rows(8)).shape == (8,)


def test_a_closed_idle_connection_costs_no_retry(server):
    client = Client(server.url, retries=0)
    client.transform("block", rows(8))
    client._transport._connections._idle[0].socket.shutdown(socket.SHUT_RDWR)
    assert client.transform("block", rows(8)).shape == (8,)


@pytest.mark.parametrize(
    ("arguments", "kind", "phrase"),
    [
        (("nope/..", rows(8)), ffnserve.NotFoundError, "nope"),
        (("block", rows(8), 3), ffnserve.NotFoundError, "its layers are 0"),
        (("block", rows(2, 4)), ffnserve.InvalidRequestError, 'width 4; model "block" takes 8'),
        (("block", rows(8) * np.nan), ffnserve.InvalidRequestError, "NaN"),
        (("block", [[1] * 8, [1]]), ffnserve.InvalidRequestError, "uneven"),
        (("block", "text"), ffnserve.InvalidRequestError, "numbers"),
        (("block", rows(8), None, "a&b"), ffnserve.InvalidRequestError, "a&b"),
        (("amlp", rows(13, 8)), ffnserve.InvalidRequestError, "at most 12"),
    ],
)
def test_errors_are_typed(client, pauses, arguments, kind, phrase):
    with pytest.raises(kind, match=phrase):
        client.transform(*arguments)
    assert not pauses


def test_keys_silence_and_absence(repository, monkeypatch):
    with hosted(repository / "block", api_key="sesame") as server:
        monkeypatch.setenv("FFNSERVE_URL", f"127.0.0.1:{server.port}/")
        with pytest.raises(ffnserve.AuthenticationError):
            Client().models()
        monkeypatch.setenv("FFNSERVE_API_KEY", "sesame")
        assert Client().models()[0]["name"] == "block"
    with pytest.raises(ffnserve.UnavailableError, match="no answer from"):
        Client().models()
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(ffnserve.DeadlineError):
        Client(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.05).models()


def test_threads_processes_and_tasks_each_get_their_own_answers(server, client, modules, pool):
    inputs = [rows(1 + seed, 8, seed=seed) for seed in range(40)]

    async def gathered():
        async with pickle.loads(pickle.dumps(AsyncClient(server.url))) as waiting:
            return await asyncio.gather(*(waiting.transform("block", x, part="block") for x in inputs))

    with multiprocessing.get_context("spawn").Pool(2) as processes:
        threaded = list(pool.map(client.transform, ["block"] * 40, inputs))
        for outputs in (
            threaded,
            processes.starmap(client.transform, [("block", x) for x in inputs]),
            asyncio.run(gathered()),
        ):
            assert row_error(np.concatenate(outputs), computed(modules["block"], np.concatenate(inputs))) < 1e-5


def test_cancelling_a_call_closes_its_connection_and_its_rows_never_run(busy):
    async def cancelled():
        async with AsyncClient(busy.url) as waiting:
            call = asyncio.create_task(waiting.transform("block", rows(5, 8)))
            await asyncio.to_thread(until, lambda: queued(busy) == 2)
            call.cancel()
            await asyncio.to_thread(until, lambda: queued(busy) == 1, 20)
            busy.hold.release()
            return await waiting.transform("block", rows(2, 8))

    assert asyncio.run(cancelled()).shape == (2, 8)
    assert busy.hold.batches == [(1,), (2,)]


def test_the_client_does_the_same_over_another_transport(server):
    class Doubling:
        describe = staticmethod(Client(server.url).describe)

        def transform(self, call, rows, lengths, out):
            out[:] = 2 * rows

    client = Client()
    client._use(Doubling(), retries=0, timeout=None)
    x = torch.tensor(rows(2, 3, 8))
    assert torch.equal(client.transform("block", x), 2 * x)


def test_tls_is_verified_and_carries_large_calls(repository, modules, tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    with hosted(repository / "block", ssl_certfile=tmp_path / "both.pem") as server:
        url = f"https://127.0.0.1:{server.port}"
        with pytest.raises(ffnserve.UnavailableError, match="CERTIFICATE_VERIFY_FAILED"):
            Client(url, retries=0).models()
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
        with Client(url) as client:
            for x in (rows(1, 8), rows(100_000, 8), rows(3, 8)):
                assert row_error(client.transform("block", x), computed(modules["block"], x)) < 1e-5
