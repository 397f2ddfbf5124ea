import functools
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from ffnserve_export import export
from ffnserve_export.exporter import export_checkpoint
from ffnserve_models import Block, FeedForward
from ffnserve_models.files import Files
from tests.support import Hold, hosted, randomised

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """Our cache starts empty, Hugging Face's stays where it is, and the developer's settings do not count."""
    from huggingface_hub.constants import HF_HOME

    for name in [name for name in os.environ if name.startswith("FFNSERVE_")]:
        del os.environ[name]
    os.environ.update(HF_HOME=HF_HOME, XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def modules():
    return {
        "block": randomised(Block(FeedForward(8, 32, "swiglu"), "rms")),
        "narrow": randomised(FeedForward(8, 16, d_out=3)),
    }


@pytest.fixture(scope="session")
def repository(modules, tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name, module in modules.items():
        export(module, folder / name)
    return folder


@pytest.fixture(scope="module")
def server(repository):
    with hosted(repository) as server:
        yield server


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """The model folder of a checkpoint on the Hub."""

    @functools.cache
    def exported(source):
        folder = tmp_path_factory.mktemp("real") / "real"
        export_checkpoint(Files(source), folder)
        return folder

    return exported


@pytest.fixture
def held(repository, monkeypatch):
    """A server with a budget of 256 tokens, whose engine runs only when the test lets it."""
    with hosted(repository, max_batch_tokens=256) as server:
        server.hold = Hold(monkeypatch)
        yield server
        server.hold.release()
