"""What can go wrong, in the server's own terms."""

from collections.abc import Iterable

from ffnserve_ir.errors import quoted


class RequestError(Exception):
    """A request cannot be answered. `code` is for the caller's program, and the message for its author."""

    retry_after = 1  # If trying again may help, the caller should first wait this many seconds.

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def our_fault() -> RequestError:
    return RequestError("internal", "the server failed on this request; its log has the cause")


def too_late() -> RequestError:
    return RequestError("deadline", "the request passed its deadline; send less at once, or allow a longer timeout")


def overloaded() -> RequestError:
    return RequestError("overloaded", "the server is full; try again shortly")


def upstream_failed(how: str) -> RequestError:
    return RequestError("upstream_failed", f"the embeddings service {how}")


def too_large(what: str, size: int, flag: str, limit: int) -> RequestError:
    return RequestError(
        "too_large", f"the {what} takes {size} bytes or more; {flag} allows {limit}. Send fewer tokens at once"
    )


def wrong_width(found: int, name: str, width: int) -> RequestError:
    return RequestError("wrong_width", f"embeddings have width {found}; model {quoted(name)} takes {width}")


def unknown_model(name: str, models: Iterable[str]) -> RequestError:
    return RequestError("unknown_model", f"there is no model {quoted(name)}; the models are {', '.join(models)}")


def unknown_layer(name: str, layer: str, layers: str) -> RequestError:
    return RequestError("unknown_layer", f"model {quoted(name)} has no layer {quoted(layer)}; its layers are {layers}")


def layer_required(name: str, layers: str) -> RequestError:
    return RequestError("layer_required", f"name a layer of model {quoted(name)}; its layers are {layers}")


def files_changed() -> RequestError:
    message = "the model's files have changed since it was loaded; ask again once the server has the new ones"
    return RequestError("wrong_fingerprint", message)
