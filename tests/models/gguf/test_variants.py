import shutil

import huggingface_hub
import pytest

from ffnserve_models.readers.choice import reader_for, revision_of
from ffnserve_models.readers.gguf.files import open_files
from ffnserve_models.readers.sources.files import CheckpointError
from tests.models.gguf.samples import model_tensors, write


@pytest.fixture
def repository(hub, tmp_path):
    write(tmp_path / "repo/Q4_K_M/m-Q4_K_M.gguf", model_tensors(), split_max_tensors=12)
    write(tmp_path / "repo/m.q8_0.gguf", model_tensors())
    for name in ("m-UD-Q4_K_M", "m-IQ4_XS", "mmproj-m-Q8_0", "mmproj-F16", "a-Q6_K", "b-Q6_K"):
        (tmp_path / f"repo/{name}.gguf").write_text("other")
    return hub


def test_only_the_variant_is_fetched_and_is_then_read_offline(repository):
    online = reader_for(open_files("org/repo:q4_k_m"))
    assert repository.downloads == [f"Q4_K_M/m-Q4_K_M-0000{number}-of-00002.gguf" for number in (1, 2)]
    assert (online.files.name, online.files.label) == ("m-Q4_K_M", f"org/repo@{'a' * 40}:Q4_K_M/m-Q4_K_M")
    assert (
        revision_of(open_files(online.files.label))
        == revision_of(online.files)
        != revision_of(open_files("org/repo:Q8_0"))
    )
    repository.go_offline()
    offline = reader_for(open_files("org/repo:Q4_K_M"))
    assert offline.tensors.digests == online.tensors.digests
    assert offline.read("1").mlp.up_proj.weight.equal(online.read("1").mlp.up_proj.weight)
    for source in ("org/repo:Q8_0", "org/other:Q8_0"):
        with pytest.raises(CheckpointError, match="could not be asked"):
            reader_for(open_files(source))


def test_a_file_that_another_program_fetched_is_found_offline(repository, tmp_path):
    huggingface_hub.hf_hub_download("org/repo", "m.q8_0.gguf")
    repository.go_offline()
    shutil.rmtree(tmp_path / "assets", ignore_errors=True)
    assert reader_for(open_files("org/repo:Q8_0")).layers == ["0", "1"]


def test_an_absent_or_ambiguous_variant_lists_what_there_is(repository):
    with pytest.raises(CheckpointError, match=r"no variant 'F16'; it has Q4_K_M, Q6_K, IQ4_XS, UD-Q4_K_M, Q8_0$"):
        open_files("org/repo:F16")
    with pytest.raises(CheckpointError, match=r"give one of a-Q6_K, b-Q6_K$"):
        open_files("org/repo:Q6_K")
    assert open_files("org/repo:b-Q6_K").parts == ["b-Q6_K.gguf"]
    assert repository.downloads == []
