import socket
import threading
from contextlib import contextmanager

import pytest

from ffnserve.explore.web import web_server
from tests.explore.checkpoints import explored, save_small
from tests.explore.hooks import Plain
from tests.support import DISTILGPT2, Address


@pytest.fixture(scope="session")
def distilgpt2(exported):
    """An Explorer, and the same model in plain PyTorch."""
    with explored(DISTILGPT2, lambda *_: exported(DISTILGPT2)) as explorer:
        yield explorer, Plain(DISTILGPT2)


@pytest.fixture(scope="session")
def mixture(tmp_path_factory):
    """Layers 0 and 2 have routed experts and a gated shared one. Layer 1 is dense."""
    folder = save_small(tmp_path_factory.mktemp("mixture") / "it's <b>mixed", "qwen2_moe")
    with explored(folder) as explorer:
        yield explorer, Plain(folder)


@pytest.fixture(scope="session")
def site():
    """Serves an Explorer's page on a thread."""

    @contextmanager
    def site(explorer):
        with socket.create_server(("127.0.0.1", 0)) as listening:
            address, server = Address(listening.getsockname()[1]), web_server(explorer, listening)
            thread = threading.Thread(target=server.run, args=[[listening]])
            thread.start()
            try:
                yield address
            finally:
                server.should_exit = True
                thread.join()

    return site
