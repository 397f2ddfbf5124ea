import pytest

from tests.support import SMOL


@pytest.fixture(scope="session")
def mixed(exported, repository, tmp_path_factory):
    """A repository of SmolLM2, a one-layer model and its alias, a gMLP stack, and a model that is broken."""
    folder = tmp_path_factory.mktemp("mixed")
    (folder / "smol").symlink_to(exported(SMOL))
    for name, target in {"block": "block", "alias": "block", "amlp": "amlp"}.items():
        (folder / name).symlink_to(repository / target)
    (folder / "broken").mkdir()
    (folder / "broken/manifest.json").write_text("{")
    return folder
