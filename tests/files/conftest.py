import pytest

from ffnserve import Client
from ffnserve.files import chunks
from ffnserve.files.job import Job, transform_file
from tests.files.samples import X
from tests.support import computed


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 640)


@pytest.fixture
def run(server, tmp_path):
    """`narrow` takes width 8, and gives width 3."""

    def run(source, out, model="narrow", column=None, **options):
        with Client(server.url) as client:
            transform_file(
                client, client.describe(model), Job(tmp_path / source, tmp_path / out, column=column, **options)
            )
        return tmp_path / out

    return run


@pytest.fixture(scope="session")
def expected(modules):
    return computed(modules["narrow"], X)
