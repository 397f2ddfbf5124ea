"""The one table from error codes to statuses. Callers' programs rely on it, so it only grows."""

import orjson

from ..errors import RequestError
from .messages import Reply

STATUSES = {
    "undecodable": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "unknown_route": 404,
    "unknown_model": 404,
    "unknown_layer": 404,
    "unknown_neuron": 404,
    "wrong_method": 405,
    "wrong_fingerprint": 409,
    "too_large": 413,
    "unsupported_encoding": 415,
    "bad_option": 422,
    "layer_required": 422,
    "unknown_part": 422,
    "no_hidden_layer": 422,
    "not_gmlp": 422,
    "not_mixture": 422,
    "no_gradient": 422,
    "wrong_key": 422,
    "wrong_shape": 422,
    "wrong_width": 422,
    "wrong_length": 422,
    "wrong_type": 422,
    "non_finite_input": 422,
    "non_finite_result": 422,
    "upstream_refused": 422,
    "overloaded": 429,
    "upstream_overloaded": 429,
    "internal": 500,
    "upstream_failed": 502,
    "loading": 503,
    "draining": 503,
    "unavailable": 503,
    "deadline": 504,
}
JSON_TYPE = b"content-type: application/json\r\n"
OPENAI_PATH = "/v1/embeddings"
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_reply(error: RequestError, allowed_methods: str = "POST", *, path: str = "") -> Reply:
    """`path` is the request's. On OpenAI's route, an error has the form that its clients read."""
    status, extra = STATUSES[error.code], b""
    if status == 401:
        extra = b"www-authenticate: Bearer\r\n"
    elif status == 405:
        extra = b"allow: %b\r\n" % allowed_methods.encode()
    elif status in (429, 503):
        extra = b"retry-after: %d\r\n" % error.retry_after
    fields: dict[str, object] = {"error": str(error), "code": error.code}
    if path == OPENAI_PATH:
        kind = _OPENAI_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        fields = {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}
    return Reply(status, JSON_TYPE + extra, [orjson.dumps(fields)])


def outcome_of(reply: Reply | RequestError) -> str:
    """Gives ok, or the code of the error."""
    if isinstance(reply, RequestError):
        return reply.code
    return "ok" if reply.status < 400 else str(orjson.loads(b"".join(reply.chunks))["code"])
