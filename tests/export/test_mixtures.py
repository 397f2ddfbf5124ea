"""Mixtures of experts from export to a served answer, on both engines."""

import importlib
import json
import shutil
import weakref

import pytest
import torch
from torch import nn

from ffnserve_export import export
from ffnserve_export.exporter import export_checkpoint
from ffnserve_ir.errors import LoadError
from ffnserve_ir.folder.manifest import MANIFEST, read_manifest
from ffnserve_ir.weight_formats import FORMATS, TOLERANCES
from ffnserve_models import Block, FeedForward, MixtureOfExperts, Routing
from ffnserve_models.readers.checkpoint import Checkpoint
from ffnserve_models.readers.sources.files import Files
from ffnserve_server.core.model import Model
from ffnserve_server.engine import open_device, row_errors
from ffnserve_server.engine.kernels.codegen.compiler import Compiler
from ffnserve_server.engine.kernels.matmul.linear import Linear
from tests.judges import MIXTURES, SPREAD_MIXTURES, observe, small_model
from tests.mixtures import clear_of_ties
from tests.support import command, computed, editing_manifest, hosted, randomised, row_error, rows

ENGINES = ("auto", "onnxruntime")


def on_each_engine(folder, x):
    return [Model(folder, open_device("cpu", 2, engine=engine)).whole.run(x) for engine in ENGINES]


@pytest.mark.parametrize(("model_type", "settings"), [*((name, {}) for name in MIXTURES), *SPREAD_MIXTURES], ids=str)
def test_every_family_is_served_as_transformers_computes_it(tmp_path, model_type, settings):
    model = small_model(model_type, **settings)
    model.save_pretrained(tmp_path / "source")
    files, seen = Files(str(tmp_path / "source")), observe(model, input_ids=torch.arange(2, 50)[None])
    export_checkpoint(files, tmp_path / "m")
    for engine in ENGINES:
        with hosted(tmp_path / "m", engine=engine) as server:
            for (layer, part), (x, y) in seen.items():
                block = Checkpoint(files).read(layer)
                kept = clear_of_ties(block if part == "block" else block.mlp, x)
                assert kept.sum() > 40
                assert row_error(server.transform("m", x, layer, f"part={part}")[kept], y[kept]) < 1e-5


@pytest.mark.parametrize("precision", [name for name in FORMATS if name != "fp32"])
def test_a_lower_precision_rounds_the_experts_and_leaves_the_router_exact(tmp_path, precision):
    mlp, x = randomised(MixtureOfExperts(40, 24, 6, 2, bias=True, d_shared=8)), rows(50, 40)
    folder, x = export(mlp, tmp_path / "m", precision=precision), x[clear_of_ties(mlp, x)]
    assert read_manifest(folder).layers[0].storage == precision
    for y in on_each_engine(folder, x):
        assert 1e-5 < row_errors(y, computed(mlp, x)).max() < TOLERANCES[precision]


def test_experts_are_stored_in_the_narrowest_form_that_loses_nothing_for_any_of_them(tmp_path):
    mlp, x = randomised(MixtureOfExperts(8, 8, 4, 4, "gelu")).bfloat16().float(), rows(9, 8)
    narrow = read_manifest(export(mlp, tmp_path / "narrow"))
    mlp.experts[2].down_proj.weight.data += 1e-3
    mixed = read_manifest(export(mlp, tmp_path / "mixed"))
    assert (narrow.layers[0].storage, mixed.layers[0].storage) == ("bf16", "fp32")
    assert narrow.fingerprint != mixed.fingerprint
    for y in on_each_engine(tmp_path / "mixed", x):
        assert row_error(y, computed(mlp, x)) < 1e-5


def test_a_router_that_is_always_at_a_tie_is_refused_and_not_left_to_chance(tmp_path):
    mlp = randomised(MixtureOfExperts(8, 8, 4, 1))
    nn.init.zeros_(mlp.router.weight)
    with pytest.raises(ValueError, match="router is at a tie"):
        export(mlp, tmp_path / "m")


def test_a_mixture_that_has_been_altered_is_refused(tmp_path):
    hooked, swapped = (MixtureOfExperts(8, 8, 4, 2) for _ in range(2))
    hooked.experts[1].up_proj.register_forward_hook(lambda _, __, y: 2 * y)
    swapped.experts[3] = FeedForward(8, 8, "geglu", bias=False)
    for module in (hooked, Block(swapped)):
        with pytest.raises(ValueError, match="cannot be exported"):
            export(module, tmp_path / "m")
    with pytest.raises(ValueError, match="alone or in a Block"):
        export(nn.Sequential(nn.LayerNorm(8), MixtureOfExperts(8, 8, 4, 2)), tmp_path / "m", d_in=8)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    rule = Routing("sigmoid", choice_bias=True, groups=2, group_best=2)
    return export(randomised(MixtureOfExperts(8, 8, 8, 2, routing=rule)), tmp_path_factory.mktemp("stored") / "m")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("op", "changes"),
    [
        *(("route", each) for each in ({"top_k": 3}, {"top_k": 9}, {"routing": {"groups": 3}}, {"capacity": 2})),
        *(("linear", each) for each in ({"outputs": 1 << 20}, {"weight": "other"})),
    ],
    ids=str,
)
def test_a_manifest_that_does_not_fit_its_experts_is_refused_at_load(stored, tmp_path, engine, op, changes):
    with editing_manifest(folder := shutil.copytree(stored, tmp_path / "m")) as manifest:
        [node for node in manifest["layers"][0]["graph"]["nodes"] if node["op"] == op][-1].update(changes)
    with pytest.raises(LoadError):
        Model(folder, open_device("cpu", 1, engine=engine))


def test_the_checksum_finds_an_expert_that_was_swapped_for_another(stored, tmp_path):
    path = shutil.copytree(stored, tmp_path / "m") / MANIFEST
    fields = json.loads(path.read_text())
    path.write_text(json.dumps(fields, sort_keys=True, indent=4))  # Its layout does not count.
    first, second, *_ = read_manifest(path.parent).layers[0].experts
    path.write_text(path.read_text().replace(first, second))
    with pytest.raises(LoadError, match="does not match its checksum"):
        read_manifest(path.parent)


@pytest.mark.parametrize("backend", ["onnx.functions._OPERATORS", "kernels.activations.FUNCTIONS"])
def test_export_runs_a_mixture_on_both_backends(tmp_path, monkeypatch, backend):
    module, _, table = f"ffnserve_server.engine.{backend}".rpartition(".")
    table = getattr(importlib.import_module(module), table)
    monkeypatch.setitem(table, "gelu", table["relu"])
    monkeypatch.setattr("ffnserve_server.engine.kernels.backend.compiler_for", Compiler)
    with pytest.raises(ValueError, match="differs from PyTorch"):
        export(randomised(MixtureOfExperts(8, 8, 4, 2, "gelu")), tmp_path / "m")


def test_a_very_large_mixture_is_verified_with_only_the_experts_of_one_row(tmp_path, monkeypatch):
    monkeypatch.setattr("ffnserve_export.verifier._MOST_EXPERT_WEIGHTS", 1000)
    loaded, fill = set(), Linear.fill
    monkeypatch.setattr(Linear, "fill", lambda linear, number, found: (loaded.add(number), fill(linear, number, found)))
    block, x = randomised(Block(MixtureOfExperts(8, 8, 64, 2), "rms")), rows(50, 8)
    folder, x = export(block, tmp_path / "m"), x[clear_of_ties(block, x)]
    assert 2 <= len(loaded) < 12
    for y in on_each_engine(folder, x):
        assert row_error(y, computed(block, x)) < 1e-5


def test_export_holds_one_expert_at_a_time(tmp_path, monkeypatch):
    small_model("mixtral", num_hidden_layers=1).save_pretrained(tmp_path / "source")
    alive, counts, make = weakref.WeakSet(), [], MixtureOfExperts._expert_with

    def counted(mixture, state):
        alive.add(expert := make(mixture, state))
        counts.append(len(alive))
        return expert

    monkeypatch.setattr(MixtureOfExperts, "_expert_with", counted)
    export_checkpoint(Files(str(tmp_path / "source")), tmp_path / "m")
    assert len(counts) > 8
    assert max(counts) <= 2  # One is read while the loop still names the last.


@pytest.mark.slow
def test_a_layer_may_pass_2_gb(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 12288, "num_hidden_layers": 1}
    model = small_model("mixtral", **sizes)
    model.save_pretrained(tmp_path / "source")
    x, y = observe(model, input_ids=torch.arange(2, 50)[None])["0", "block"]
    del model
    assert command("export", tmp_path / "source", "--out", tmp_path / "m").returncode == 0
    assert sum(file.stat().st_size for file in (tmp_path / "m").iterdir()) > 1 << 31
    kept = clear_of_ties(Checkpoint(Files(str(tmp_path / "source"))).read("0"), x)
    for found in on_each_engine(tmp_path / "m", x[kept]):
        assert row_error(found, y[kept]) < 1e-5
