"""What the client raises."""


class FfnserveError(Exception):
    """The message is the server's. `code` is its error code and `status` the HTTP status, where there was a reply."""

    def __init__(self, message: str, code: str | None = None, status: int | None = None) -> None:
        super().__init__(message)
        self.code, self.status = code, status


class InvalidRequestError(FfnserveError, ValueError):
    """The input or an option is wrong. Sending it again will not help."""


class AuthenticationError(FfnserveError):
    """The API key is missing or wrong, or the server does not answer to the name in the URL."""


class NotFoundError(FfnserveError):
    """No such model, layer or neuron exists."""


class ModelChangedError(FfnserveError):
    """The served model is not, or is no longer, the one that this work began with."""


class UnavailableError(FfnserveError):
    """The server was full, loading or out of reach, through every retry."""


class DeadlineError(FfnserveError, TimeoutError):
    """No answer came in time."""


BY_STATUS = {
    **dict.fromkeys((400, 413, 415, 422), InvalidRequestError),
    **dict.fromkeys((429, 502, 503), UnavailableError),
    **dict.fromkeys((401, 403), AuthenticationError),
    404: NotFoundError,
    409: ModelChangedError,
    504: DeadlineError,
}
