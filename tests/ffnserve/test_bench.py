import json
import shutil
import subprocess
import sys

import pytest
import torch

from ffnserve import LocalClient, sources
from ffnserve.bench import torch_graph
from ffnserve_export import export
from ffnserve_ir.functions import FUNCTIONS
from ffnserve_models import GMLP, MixtureOfExperts, Routing
from tests.judges import small_model
from tests.quick import command_in_process
from tests.support import ROOT, randomised

QUICK = ("--seconds", "0.001", "--threads", "1", "--device", "cpu")


@pytest.fixture(autouse=True)
def _torch_keeps_its_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def measured(*arguments):
    done = command_in_process("bench", *arguments, *QUICK, "--json")
    assert done.returncode == 0, done.stderr
    return {model["name"]: model for model in json.loads(done.stdout)["models"]}


def errors(model):
    return [result[runner]["error"] for result in model["results"] for runner in ("ffnserve", "pytorch")]


def test_an_exported_folder_needs_no_torch(repository):
    source = "import sys; sys.modules['torch'] = None; from ffnserve.cli.main import main; main()"
    text = subprocess.check_output([sys.executable, "-c", source, "bench", repository / "narrow", *QUICK], text=True)
    for phrase in ("cores available", "onnxruntime 1.", "fp32 on cpu, by kernels", "torch is not installed"):
        assert phrase in text
    assert [line.split()[:2] for line in text.splitlines()[-3:]] == [[n, "ffnserve"] for n in ("1", "16", "256")]


def test_each_model_of_a_repository_is_timed_beside_its_graph_in_pytorch(repository):
    models = measured(repository, "--tokens", "1,5,30")
    assert [result["shape"] for result in models["amlp"]["results"]] == [[1, 1], [1, 5], [2, 12]]
    assert models["amlp"]["whole"]
    assert max(error for name in ("block", "narrow", "amlp") for error in errors(models[name])) < 1e-5
    assert models["own"]["pytorch"] == "not timed: its opaque operation has no form in PyTorch"


def test_a_sequence_model_of_one_length_gets_that_length(tmp_path):
    export(randomised(GMLP(8, 16, 6, depth=2, fixed_length=True)), tmp_path / "m")
    model = measured(tmp_path, "--tokens", "1,2,20", "--layer", 1)["m"]
    assert ([result["shape"] for result in model["results"]], model["layers"]) == ([[1, 6], [3, 6]], "1")


def test_the_graphs_of_mixtures_and_coders_run_in_pytorch(tmp_path):
    routing = Routing(scoring="sigmoid", choice_bias=True, weigh_inputs=True)
    mixture = MixtureOfExperts(8, 16, 4, 2, routing=routing, bias=True, d_shared=8, shared_gate=True)
    export(randomised(mixture), tmp_path / "mixture")
    shutil.copytree(ROOT / "tests/export/format_2/coder", tmp_path / "coder")
    assert [max(errors(model)) < 1e-5 for model in measured(tmp_path, "--tokens", 3).values()] == [True, True]


def test_every_function_has_a_form_in_pytorch():
    assert torch_graph._FUNCTIONS.keys() == FUNCTIONS.keys()


def test_a_checkpoints_layers_take_turns_beside_its_own_modules(tmp_path, monkeypatch):
    small_model("mixtral").save_pretrained(tmp_path / "m")
    layers, transform = [], LocalClient.transform
    monkeypatch.setattr(sources, "_in_child", sources._export)
    monkeypatch.setattr(LocalClient, "transform", lambda *given: layers.append(given[3]) or transform(*given))
    model = measured(tmp_path / "m", "--tokens", 4, "--layer", "0-1")["m"]
    assert layers[-4:] == ["1", "0", "1", "0"]
    assert model["pytorch"] == "the source's own modules, in float32, on layers 0-1"
    assert max(errors(model)) < 1e-5


@pytest.mark.parametrize("name", ["block", "amlp"])
def test_one_wrong_row_in_a_batch_gives_no_figures(repository, monkeypatch, name):
    def wrong(*given, transform=LocalClient.transform):
        y = transform(*given)
        y[len(y) // 2] *= 1.001
        return y

    monkeypatch.setattr(LocalClient, "transform", wrong)
    done = command_in_process("bench", repository / name, "--tokens", 48, *QUICK)
    assert (done.returncode, done.stdout) == (1, "")
    assert "layer 0 differs from the source's stored answers" in done.stderr


def test_pytorch_is_not_shown_if_it_computes_something_else(repository, monkeypatch):
    monkeypatch.setitem(torch_graph._FUNCTIONS, "silu", torch.relu)
    model = measured(repository / "block", "--tokens", 1)["block"]
    assert model["pytorch"].startswith("not timed: layer 0 differs")
    assert model["results"][0]["pytorch"] is None


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("./missing", "no folder or file ./missing"),
        ("empty", "there is no model in empty"),
        ("damaged", "damaged: manifest.json cannot be read"),
        ("{block} --layer 4", "there is no layer 4; the layers are 0"),
        ("{block} --layer last", '"last" is not a layer'),
        ("{block} --tokens 0", "'0' is not a list of counts"),
        ("{block} --tokens 1,,2", "'1,,2' is not a list of counts"),
        ("{block} --tokens 99999999999", "from 1 to 65536"),
        ("{block} --seconds nan", "'nan' is not a number above 0"),
        ("{block} --threads 0", "--threads is '0'"),
        ("{block} --device gpu", "--device is 'gpu'"),
        ("{block} --device cuda:0,1", "give one GPU"),
        ("{block} --device cuda:99", "CUDA"),
        ("{block} --precision int3", "--precision is 'int3'"),
        ("{block} --precision int8", "is in fp32; leave the flag out"),
    ],
)
def test_a_mistake_gets_one_clear_line(repository, tmp_path, monkeypatch, arguments, phrase):
    monkeypatch.chdir(tmp_path)
    for name in ("empty", "damaged"):
        (tmp_path / name).mkdir()
    (tmp_path / "damaged/manifest.json").write_text("{")
    done = command_in_process("bench", *arguments.format(block=repository / "block").split())
    assert done.returncode in (1, 2)
    assert phrase in done.stderr.splitlines()[-1]


def test_a_pooled_model_is_timed_and_inspected(classifiers):
    models = measured(classifiers[0], "--tokens", "5,30")
    assert max(errors(models["topic"]) + errors(models["scratch"])) < 1e-5
    assert "pooled" in command_in_process("inspect", classifiers[0] / "conv").stdout
