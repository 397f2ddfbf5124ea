"""Asks a running server what it serves under a name."""

import time
from contextlib import suppress

from prometheus_client.parser import text_string_to_metric_families

from ffnserve_ir.errors import LoadError, quoted
from ffnserve_ir.folder.manifest import Manifest

from ...client.transports.http import HttpTransport
from ...errors import DeadlineError, FfnserveError, NotFoundError, UnavailableError

_POLL_SECONDS = 0.2


class NotLoadedError(LoadError):
    """The server tried the new version, and could not load it."""


class ServedName:
    """Make it before the switch. A wrong address or key then fails while nothing has changed."""

    def __init__(self, transport: HttpTransport, name: str) -> None:
        self._transport, self._name = transport, name
        if transport.listing().get("watching") is False:
            raise LoadError(
                "the server does not follow its repository; start it with --watch, or leave out --url and restart it"
            )
        self._earlier_failure = self._failure()

    def wait_for(self, manifest: Manifest, earlier_layers: list[str], seconds: float) -> None:
        give_up, failure = time.monotonic() + seconds, None
        while time.monotonic() < give_up:
            with suppress(UnavailableError, DeadlineError):  # It may be restarting.
                if self._every_shard_has(manifest, earlier_layers) and self._every_worker_has(manifest):
                    return
                failure = self._failure()
                if failure is None:
                    self._earlier_failure = None
                elif failure != self._earlier_failure:
                    raise NotLoadedError(f"the server could not load it: {failure}")
            time.sleep(_POLL_SECONDS)
        cause = f"it reports: {failure}" if failure else "check that it serves this repository, or raise --timeout"
        raise LoadError(
            f"{quoted(self._name)} was switched, but the server does not serve it after {seconds:g} s; {cause}"
        )

    def _failure(self) -> str | None:
        failures = self._transport.listing().get("failed", [])
        return next((failure["error"] for failure in failures if failure["name"] == self._name), None)

    def _every_shard_has(self, manifest: Manifest, earlier_layers: list[str]) -> bool:
        """A proxy sends the description of each layer to the server that has it.

        A server that lacks a layer may be leaving it out by --layers. If it is behind, the earlier layers show that.
        """
        found, layers = set(), [layer.name for layer in manifest.layers]
        for layer in dict.fromkeys([*earlier_layers, *layers]):
            try:
                found.add(self._transport.describe(self._name, layer).get("manifest_digest"))
            except NotFoundError as error:
                if error.code == "unknown_model" and layer in layers:
                    return False
        return found == {manifest.digest}

    def _every_worker_has(self, manifest: Manifest) -> bool:
        """Any one worker answers a description, but the metrics add up all of them."""
        try:
            families = list(text_string_to_metric_families(self._transport.metrics()))
        except (FfnserveError, ValueError):  # A proxy may keep the metrics private.
            return True
        samples = [sample for family in families for sample in family.samples]
        workers = sum(sample.name == "ffnserve_pending_limit_bytes" for sample in samples)
        loaded = {
            sample.labels.get("manifest_digest"): sample.value
            for sample in samples
            if sample.name == "ffnserve_model_loaded" and sample.labels["model"] == self._name
        }
        return loaded in ({}, {manifest.digest: workers})
