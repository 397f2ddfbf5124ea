import fcntl
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import pytest
import torch
from hypothesis import HealthCheck, settings

from ffnserve.sources import resolve
from ffnserve_export import export
from ffnserve_export.exporter import export_checkpoint
from ffnserve_ir.folder.manifest import MANIFEST
from ffnserve_models.readers.sources.files import Files
from ffnserve_server.core.settings import Settings
from tests.blocks import small_blocks
from tests.classifiers import LONGEST, WIDTH, Convolving, FromScratch, OnOurGmlp
from tests.quick import shorten_polls
from tests.support import Hold, hosted, randomised, rows, until

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
shorten_polls()


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory, worker_id):
    """A temporary folder that all the processes of this run share."""
    own = tmp_path_factory.getbasetemp()
    return own if worker_id == "master" else own.parent


@pytest.fixture(scope="session", autouse=True)
def _isolated(run_folder):
    """Our cache starts empty, Hugging Face's stays where it is, and the developer's settings do not count."""
    from huggingface_hub.constants import HF_HOME

    for name in [name for name in os.environ if name.startswith("FFNSERVE_")]:
        del os.environ[name]
    os.environ.update(HF_HOME=HF_HOME, XDG_CACHE_HOME=str(run_folder / "cache"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def modules():
    return small_blocks()


@pytest.fixture(scope="session")
def lowered(tmp_path_factory, run_folder):
    """A repository of the modules in a given precision. It is exported once in a run, and each process has a copy."""

    @cache
    def lowered(precision):
        with _locked(run_folder / "blocks") as shared:
            for name, block in small_blocks().items():
                folder = shared / precision / name
                if (precision == "fp32" or name != "narrow") and not (folder / MANIFEST).exists():
                    export(block, folder, d_in=8, precision=precision)
        return shutil.copytree(shared / precision, tmp_path_factory.mktemp("blocks") / precision)

    return lowered


@contextmanager
def _locked(folder):
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder


@pytest.fixture(scope="session")
def repository(lowered):
    return lowered("fp32")


@pytest.fixture(scope="session")
def classifiers(run_folder):
    """A repository of models that pool, and their modules by name. It is exported once in a run."""
    modules = {"topic": randomised(OnOurGmlp()), "scratch": randomised(FromScratch()), "conv": randomised(Convolving())}
    with _locked(run_folder / "classifiers") as folder:
        for name, module in modules.items():
            if not (folder / name / MANIFEST).exists():
                export(module, folder / name, d_in=WIDTH, max_len=LONGEST)
    return folder, modules


@pytest.fixture(scope="session")
def examples(_isolated):
    """The folder of built-in examples, made as `ffnserve serve` makes it."""
    return resolve(Settings())[0]


@pytest.fixture(scope="module")
def server(repository):
    with hosted(repository) as server:
        yield server


@pytest.fixture(scope="session")
def exported(run_folder):
    """The model folder of a checkpoint on the Hub. It is exported once in a run, by whichever process asks first."""

    def exported(source):
        folder = run_folder / "real" / source / "real"
        with _locked(folder.parent):
            if not (folder / MANIFEST).exists():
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


@pytest.fixture
def pool():
    with ThreadPoolExecutor(128) as pool:
        yield pool


@pytest.fixture
def busy(held, pool):
    """The engine is inside a first batch, so whatever comes next must queue."""
    pool.submit(held.transform, "narrow", rows(1, 8))
    until(lambda: held.hold.batches)
    yield held
    held.hold.release()
