"""The client that needs no server."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ffnserve_server.forks import delay_forks

from ..extras import require
from .client import Client

if TYPE_CHECKING:
    from ffnserve_server.core.settings import Settings


class LocalClient(Client):
    """Client's methods, computed in this process. Calls from several threads share batches.

    The models are loaded when the constructor returns. `close` frees them, and a later call loads them again.
    A pickle holds the sources and the settings. Each process that uses one loads the models once.

    Args:
        sources: As for `ffnserve serve`: repositories, models, checkpoints or Hub ids.
        retries: How many more times a call is tried while the queue is full.
        settings: The flags of `ffnserve serve` as keywords, such as `layers="0-3"` or `threads=4`.

    Example:
        with LocalClient("openai-community/gpt2", layers="3") as client:
            y = client.transform("gpt2", x, layer=3)
    """

    def __init__(self, *sources: str | os.PathLike[str], retries: int = 3, **settings: Any) -> None:
        with delay_forks():
            require("LocalClient", "cpu")
            from .transports.in_process import InProcessTransport

            checked = _checked(settings, [_absolute(source) for source in sources])
        transport = InProcessTransport(checked)
        transport.open()
        self._use(transport, retries, checked.timeout)


def _absolute(source: str | os.PathLike[str]) -> str:
    """A path must mean the same in a process that has another working folder. Any other text is a Hub id."""
    path = Path(source).expanduser()
    if isinstance(source, str) and not path.exists():
        return source
    return os.path.abspath(path)  # noqa: PTH100  # Resolving it would turn an alias into its target's name.


def _checked(given: dict[str, Any], sources: list[str]) -> "Settings":
    from pydantic import ValidationError

    from ffnserve_server.core.settings import PROCESS_SETTINGS, ExplicitSettings

    no_use = PROCESS_SETTINGS | {"sources", "host", "allowed_hosts", "port", "api_key", "expert_metrics"}
    names = [name for name in ExplicitSettings.model_fields if name not in no_use]
    if unknown := [name for name in given if name not in names]:
        raise TypeError(f"LocalClient has no setting {unknown[0]!r}; its settings are retries, {', '.join(names)}")
    try:
        settings = ExplicitSettings(sources=sources, **given)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ")
        raise ValueError(f"{first['loc'][0]} is {first['input']!r}: {problem}" if first["loc"] else problem) from None
    if "," in settings.device:
        raise ValueError(f"device is {settings.device!r}: a LocalClient has one device, so make one for each")
    return settings
