"""What any address in front of SmolLM2's shards must do as one server does."""

from contextlib import closing

import numpy as np
import torch
import tritonclient.http as triton
from transformers import AutoModelForCausalLM

from ffnserve import Client, offload
from tests.support import NPY, RAW, SMOL, npy, row_error, rows

KEY = "sesame"
BEARER = {"Authorization": f"Bearer {KEY}"}


def same_reply(split, whole, method, path, body=None, **headers):
    ours, theirs = (server.request(method, path, body, BEARER | headers) for server in (split, whole))
    assert (ours.status, ours.body) == (theirs.status, theirs.body), (path, ours.body[:300], theirs.body[:300])
    for header in ("content-type", "x-model-fingerprint", "www-authenticate"):
        assert ours.headers.get_all(header) == theirs.headers.get_all(header), (path, header)
    return ours


def check_answers(split, whole):
    with Client(split.url, KEY, retries=0) as ours, Client(whole.url, KEY) as theirs:
        for layer in range(30):
            x = rows(1 + 7 * layer, 576, seed=layer)
            assert np.array_equal(ours.transform("smol", x, layer), theirs.transform("smol", x, layer))
            assert ours.describe("smol", layer) == theirs.describe("smol", layer)
        large = rows(3000, 576)
        assert row_error(ours.transform("smol", large, 29), theirs.transform("smol", large, 29)) < 1e-5

    x, json = rows(2, 576), b'{"embeddings": [[%b1]]}' % (b"0.5," * 575)
    for layer in (0, 1, 29):
        for status, route, body, media_type, headers in [
            (200, "transform?part=mlp&edit=3:0", x.tobytes(), RAW, {}),
            (200, "transform", npy(x.astype("float16")), NPY, {}),
            (200, "neurons?top_k=3", json, "application/json", {}),
            (400, "transform", b"{", "application/json", {}),
            (401, "transform", x.tobytes(), RAW, {"Authorization": "Bearer wrong"}),
            (409, "transform?fingerprint=old", x.tobytes(), RAW, {}),
            (415, "transform", b"", "image/png", {}),
            (422, "transform", npy(x[:, :5]), NPY, {}),
        ]:
            path, headers = f"/v1/models/smol/layers/{layer}/{route}", {"Content-Type": media_type, **headers}
            assert same_reply(split, whole, "POST", path, body, **headers).status == status
        assert same_reply(split, whole, "GET", f"/v1/models/smol/layers/{layer}/neurons/5").status == 200
    with closing(triton.InferenceServerClient(f"127.0.0.1:{split.port}")) as ours, Client(whole.url, KEY) as theirs:
        for layer in (0, 29):
            name, given = (
                f"smol/layers/{layer}",
                triton.InferInput("embeddings", x.shape, "FP32").set_data_from_numpy(x),
            )
            result = ours.infer(name, [given], headers=BEARER)
            assert np.array_equal(result.as_numpy("output"), theirs.transform("smol", x, layer))
            for route in ("", "/ready", "/versions/1/config"):
                assert same_reply(split, whole, "GET", f"/v2/models/{name}{route}").status == 200
    for path in ("/health/live", "/health/ready", "/v2/health/ready"):
        assert same_reply(split, whole, "GET", path, Authorization="").status == 200
    reply = split.post("/v1/models/smol/layers/20/transform", x.tobytes(), RAW, **BEARER, **{"X-Request-ID": "mine"})
    assert reply.headers.get_all("x-request-id") == ["mine"]


def check_offload(split):
    model, ids = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), torch.tensor([[504, 1463, 282]])
    local = model.generate(ids, do_sample=False, max_new_tokens=8)
    assert len(offload(model, Client(split.url, KEY), "smol").layers) == 30
    assert torch.equal(model.generate(ids, do_sample=False, max_new_tokens=8), local)
