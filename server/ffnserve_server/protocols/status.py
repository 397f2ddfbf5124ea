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
    "overloaded": 429,
    "internal": 500,
    "loading": 503,
    "draining": 503,
    "unavailable": 503,
    "deadline": 504,
}
JSON_TYPE = b"content-type: application/json\r\n"
_EXTRA_HEADERS = {401: b"www-authenticate: Bearer\r\n", 429: b"retry-after: 1\r\n", 503: b"retry-after: 1\r\n"}


def error_reply(error: RequestError, allowed_methods: str = "POST") -> Reply:
    status = STATUSES[error.code]
    extra = f"allow: {allowed_methods}\r\n".encode() if status == 405 else _EXTRA_HEADERS.get(status, b"")
    return Reply(status, JSON_TYPE + extra, [orjson.dumps({"error": str(error), "code": error.code})])


def outcome_of(reply: Reply | RequestError) -> str:
    """Gives ok, or the code of the error."""
    if isinstance(reply, RequestError):
        return reply.code
    return "ok" if reply.status < 400 else str(orjson.loads(b"".join(reply.chunks))["code"])
