"""The client of the service at --embeddings-url.

Only the inputs go to it, and only numbers come back. Its own words and aiohttp's may hold its key or its URL, so no
error or log quotes either.
"""

from functools import cached_property
from urllib.parse import urlsplit

import aiohttp
import orjson
from aiohttp.http import HttpProcessingError

from ..core.settings import Settings
from ..core.ticket import Ticket
from ..errors import RequestError, upstream_failed
from ..protocols.openai.bodies import Inputs, Vectors, parsed_bytes, read_vectors

# Clients that send token ids make them with OpenAI's tokenizer. TEI and vLLM would read the same ids in their own
# model's vocabulary, and answer with the vectors of other texts.
TIKTOKEN_HOSTS = frozenset({"api.openai.com"})
_CONNECT_SECONDS = 10
_KEEP_ALIVE_SECONDS = 4  # uvicorn, and so vLLM, closes a connection after 5 s. Reusing one just then would fail.
# A reply may take this much for each number, which allows indented float64, for each vector, and beside them.
_NUMBER_BYTES, _ITEM_BYTES, _ENVELOPE_BYTES = 48, 256, 1 << 20
_LONGEST_RETRY_SECONDS = 3600


class Upstream:
    def __init__(self, settings: Settings) -> None:
        url = urlsplit(str(settings.embeddings_url))
        base = url.path.rstrip("/") or "/v1"
        self._url = url._replace(path=f"{base.removesuffix('/embeddings')}/embeddings").geturl()
        self._takes_token_ids = url.hostname in TIKTOKEN_HOSTS
        # Base64 is exact and a quarter of the size. A service that ignores this sends floats, which are read too.
        self._fields = {"encoding_format": "base64"}
        if settings.embeddings_model:
            self._fields["model"] = settings.embeddings_model
        self._headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if settings.embeddings_api_key:
            self._headers["Authorization"] = f"Bearer {settings.embeddings_api_key.get_secret_value()}"

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """It needs a running loop. It has no total timeout, since the ticket cancels a request at its deadline."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(keepalive_timeout=_KEEP_ALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            trust_env=False,
        )

    async def close(self) -> None:
        await self._session.close()

    async def embed(self, inputs: Inputs, width: int, ticket: Ticket) -> Vectors:
        """`width` is what the vectors should have, and bounds the reply."""
        if not isinstance(inputs[0], str) and not self._takes_token_ids:
            raise RequestError(
                "wrong_type",
                "input is token ids, which the embeddings service may read with another vocabulary; send texts. "
                "In LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False",
            )
        body = orjson.dumps({**self._fields, "input": inputs})
        try:
            async with self._session.post(self._url, data=body, headers=self._headers, allow_redirects=False) as reply:
                if reply.status != 200:
                    raise _refusal(reply)
                text = await _read(reply, len(inputs), width, ticket)
        except aiohttp.ClientSSLError:
            raise upstream_failed("failed the TLS handshake; check its certificate, and --embeddings-url") from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise upstream_failed("cannot be reached; check that it runs at --embeddings-url") from None
        except (aiohttp.ClientError, HttpProcessingError, OSError):
            raise upstream_failed("broke off its reply, or does not speak HTTP; try again") from None
        ticket.hold(parsed_bytes(text))
        return read_vectors(text, len(inputs))


async def _read(reply: aiohttp.ClientResponse, count: int, width: int, ticket: Ticket) -> bytearray:
    if reply.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise upstream_failed("compressed its reply, though it was asked not to; turn its compression off")
    text, limit = bytearray(), count * (width * _NUMBER_BYTES + _ITEM_BYTES) + _ENVELOPE_BYTES
    async for chunk in reply.content.iter_any():
        if len(text) + len(chunk) > limit:
            raise upstream_failed(f"sent over {limit} bytes, too many for {count} vectors of the model's width {width}")
        ticket.hold(len(chunk))
        text += chunk
    return text


def _refusal(reply: aiohttp.ClientResponse) -> RequestError:
    status = reply.status
    if status == 429:
        error = RequestError("upstream_overloaded", "the embeddings service is full, or its quota is spent; try later")
        wait = reply.headers.get("Retry-After", "")
        if wait.isdecimal() and len(wait) < 10:
            error.retry_after = min(int(wait), _LONGEST_RETRY_SECONDS)
        return error
    if status in (400, 413, 422):
        return RequestError(
            "upstream_refused",
            f"the embeddings service refused the request with status {status}; send fewer or shorter texts, and none "
            "that is empty. If it refuses every text, check --embeddings-model",
        )
    advice = "try again, or see its log"
    if status in (401, 403):
        advice = "check the server's FFNSERVE_EMBEDDINGS_API_KEY"
    elif status in (404, 405):
        advice = "check --embeddings-url and --embeddings-model"
    elif 300 <= status < 400:
        advice = "redirects are not followed, so give --embeddings-url the final address"
    return upstream_failed(f"answered with status {status}; {advice}")
