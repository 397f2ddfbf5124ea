"""OpenAI's and LangChain's own clients, and the recipes in the docs, in front of a real embedding model."""

import os
import re
from contextlib import chdir

import numpy as np
import openai
import pytest
import tiktoken
import torch
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings
from sentence_transformers import SentenceTransformer

from tests.embeddings.upstream import embeddings_service
from tests.support import MINILM, ROOT, computed, hosted, row_error

EXPORT, OPENAI, LANGCHAIN = re.findall(r"```python\n(.*?)```", (ROOT / "docs/embeddings.md").read_text(), re.DOTALL)
TEXTS = ["The cat sleeps on the sofa.", "The bank raised interest rates.", "Ünïcode, 猫 and\na second line"]


@pytest.fixture(autouse=True)
def _no_tracing(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("LANGSMITH_", "LANGCHAIN_", "OPENAI_"))]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, names, minilm = tmp_path_factory.mktemp("embeddings"), {}, SentenceTransformer(MINILM, device="cpu")
    torch.manual_seed(0)
    with chdir(folder):
        exec(EXPORT, names)

    def encode(inputs):
        return minilm.encode([item if isinstance(item, str) else bytes(item).decode() for item in inputs])

    with embeddings_service(encode) as upstream, hosted(folder / "repository", embeddings_url=upstream.url) as server:
        server.upstream, server.expected = upstream, lambda texts: computed(names["adapter"], encode(texts))
        yield server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
def byte_tokenizer(monkeypatch):
    """Stands in for the vocabulary that tiktoken would download. Its ids are bytes, which the upstream can read."""
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=r"\S+|\s+", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "get_encoding", lambda _: encoding)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 256}], ids=str)
def test_the_openai_client_gets_what_pytorch_gives(server, client, options):
    reply = client.embeddings.create(model="adapter", input=TEXTS, **options)
    assert row_error([item.embedding for item in reply.data], server.expected(TEXTS)) < 1e-5
    assert (reply.model, reply.usage.total_tokens, [item.index for item in reply.data]) == ("adapter", 7, [0, 1, 2])


def test_the_openai_client_raises_its_own_errors(client):
    with pytest.raises(openai.NotFoundError, match="the models are adapter") as caught:
        client.embeddings.create(model="text-embedding-3-small", input="a text")
    assert (caught.value.code, caught.value.type) == ("unknown_model", "invalid_request_error")


@pytest.mark.parametrize("recipe", [OPENAI, LANGCHAIN], ids=["openai", "langchain"])
def test_the_recipe_prints_what_is_shown(server, recipe, capsys):
    exec(recipe.replace("http://localhost:8000", server.url), names := {})
    if "client" in names:
        names["client"].close()
    assert capsys.readouterr().out == recipe.rpartition("  # ")[2]


def test_a_vector_store_needs_only_another_base_url_and_model(server):
    def stored(base_url, model):
        embeddings = OpenAIEmbeddings(base_url=base_url, model=model, api_key="k", check_embedding_ctx_length=False)
        return np.array([entry["vector"] for entry in InMemoryVectorStore.from_texts(TEXTS, embeddings).store.values()])

    assert stored(f"{server.upstream.url}/v1", MINILM).shape == (3, 384)
    assert row_error(stored(f"{server.url}/v1", "adapter"), server.expected(TEXTS)) < 1e-5


def test_langchains_token_ids_are_refused_with_the_setting_to_change(server, byte_tokenizer):
    calls = len(server.upstream.calls)
    with pytest.raises(openai.UnprocessableEntityError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(base_url=f"{server.url}/v1", model="adapter", api_key="k").embed_documents(TEXTS)
    assert len(server.upstream.calls) == calls


def test_langchains_token_ids_go_to_a_service_that_has_their_vocabulary(server, byte_tokenizer, monkeypatch):
    monkeypatch.setattr("ffnserve_server.transports.upstream.TIKTOKEN_HOSTS", {"127.0.0.1"})
    with hosted(server.service.model("adapter").folder, embeddings_url=server.upstream.url) as other:
        found = OpenAIEmbeddings(base_url=f"{other.url}/v1", model="adapter", api_key="k").embed_documents(TEXTS)
    assert server.upstream.calls[-1].body["input"] == [list(text.encode()) for text in TEXTS]
    assert row_error(found, server.expected(TEXTS)) < 1e-5
