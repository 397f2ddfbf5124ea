"""Private repositories, on a stand-in for the Hub."""

import hashlib
import shutil

import huggingface_hub
import pytest
import transformers
from huggingface_hub import constants

from ffnserve_export.sources import open_source
from ffnserve_models.readers.choice import reader_for, revision_of
from ffnserve_models.readers.sources.files import CheckpointError, Files
from tests.judges import small_config
from tests.models.conftest import COMMITS
from tests.models.lora import adapted, assert_reads_as, change_config, save_merged

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


def save_sharded(folder):
    transformers.LlamaModel(small_config("llama")).save_pretrained(folder, max_shard_size="4KB")
    return list(folder.glob("*.safetensors"))


def test_only_what_is_wanted_is_downloaded(hub, tmp_path, monkeypatch):
    shards = save_sharded(tmp_path / "private-old")
    small_config("mamba").save_pretrained(tmp_path / "private")
    with monkeypatch.context() as stranger, pytest.raises(CheckpointError, match="HF_TOKEN"):
        stranger.setenv("HF_TOKEN", "hf_wrong")
        open_source("org/private@old").export(tmp_path / "m", "1", "fp32")
    with pytest.raises(CheckpointError, match="model_type 'mamba'"):
        open_source("org/private").export(tmp_path / "m", "1", "fp32")
    assert hub.downloads == ["config.json"]
    manifest = open_source("org/private@old").export(tmp_path / "m", "1", "fp32")
    assert manifest.source == f"org/private@{COMMITS['old']}"
    assert manifest.source_digests == {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in shards}
    assert 0 < sum(name.endswith(".safetensors") for name in hub.downloads) <= len(shards) / 2


def test_cached_layers_export_offline(hub, tmp_path):
    save_sharded(tmp_path / "base")
    online = open_source("org/base").export(tmp_path / "online", "1", "fp32")
    hub.go_offline()
    assert open_source("org/base").export(tmp_path / "offline", "1", "fp32").fingerprint == online.fingerprint
    with pytest.raises(CheckpointError, match="could not be asked"):
        reader_for(Files("org/base")).read("2")
    shutil.rmtree(tmp_path / "assets")  # So it is when another program filled the cache.
    with pytest.warns(UserWarning, match="fingerprint differs"):
        assert open_source("org/base").export(tmp_path / "other", "1", "fp32").layers == online.layers


def test_a_mirrors_plain_404_shows_absence_offline_too(hub, tmp_path):
    save_sharded(tmp_path / "base")
    hub.codes.clear()
    layers = reader_for(Files("org/base")).layers
    hub.go_offline()
    assert reader_for(Files("org/base")).layers == layers


def test_a_downloaded_snapshot_reads_offline(hub, tmp_path):
    save_sharded(tmp_path / "base")
    huggingface_hub.snapshot_download("org/base", endpoint=constants.ENDPOINT, max_workers=1)
    hub.go_offline()
    assert reader_for(Files("org/base")).read("0")


@pytest.mark.parametrize("beside", ["merged weights", "a config", "its base"])
def test_an_id_means_the_base_that_its_adapter_names(hub, tmp_path, beside):
    model = adapted(tmp_path)
    if beside == "merged weights":
        save_merged(tmp_path, tmp_path / "adapter")
    else:
        ignored = shutil.ignore_patterns("*.safetensors") if beside == "a config" else None
        shutil.copytree(tmp_path / "base", tmp_path / "adapter", ignore=ignored, dirs_exist_ok=True)
    change_config(tmp_path, base_model_name_or_path="org/adapter" if beside == "its base" else "org/base")
    assert_reads_as(reader_for(Files("org/adapter")), model)
    assert ("org/base" in str(revision_of(Files("org/adapter")))) == (beside != "its base")


@pytest.mark.parametrize("status", [403, 429, 503])
@pytest.mark.parametrize("name", ["adapter_config.json", "config.json", "model.safetensors"])
def test_only_a_404_shows_that_a_file_is_absent(hub, tmp_path, monkeypatch, name, status):
    monkeypatch.setattr("time.sleep", lambda _: None)  # The Hub's client waits between its tries.
    save_sharded(tmp_path / "base")
    hub.statuses[name] = status
    with pytest.raises(CheckpointError, match=f"could not be asked for its {name}"):
        reader_for(Files("org/base"))


def test_offline_a_file_that_was_never_asked_for_is_not_absent(hub, tmp_path):
    adapted(tmp_path)
    save_merged(tmp_path, tmp_path / "adapter")
    for name in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download("org/adapter", name)
    hub.go_offline()
    with pytest.raises(CheckpointError, match=r"adapter_config\.json"):
        reader_for(Files("org/adapter"))


def test_a_malformed_token_is_not_quoted(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret\x0b1")
    with pytest.raises(CheckpointError, match="HF_TOKEN") as refusal:
        Files("org/base").get("config.json")
    assert "hf_secret" not in str(refusal.value)
