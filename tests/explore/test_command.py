"""The command, and the Python that its page shows."""

import json
import re
import signal
import socket
import subprocess
import sys
from unittest import mock

import pytest

from ffnserve import sources
from ffnserve.cli import main as cli
from ffnserve.explore.questions import OutcomeQuestion, PushesQuestion
from ffnserve.explore.script import Origin, script
from tests.explore.checkpoints import SENTENCE, explored, save_small
from tests.judges import small_model
from tests.support import DISTILGPT2, FFNSERVE, Address, until


def refusal(*arguments):
    with (
        mock.patch.object(sys, "argv", ["ffnserve", "explore", "--no-browser", "--port", "0", *map(str, arguments)]),
        mock.patch.object(cli, "show_warnings_plainly"),
        mock.patch("transformers.logging"),  # Its settings would outlast the test.
        mock.patch("ffnserve.explore.loading.LocalClient", side_effect=AssertionError("it began to export")),
        pytest.raises(SystemExit) as stopped,
    ):
        cli.main()
    assert "\n" not in stopped.value.code
    return stopped.value.code


@pytest.mark.parametrize("model_type", ["bert", "t5", "vit", "gpt2"])
def test_a_model_that_predicts_no_next_token_is_refused_before_any_export(model_type, tmp_path):
    small_model(model_type).save_pretrained(tmp_path)
    assert "give a causal language model" in refusal(tmp_path)


def test_other_models_that_it_cannot_explain_are_refused_before_any_export(tmp_path):
    assert "final norm" in refusal(save_small(tmp_path / "post", "opt", do_layer_norm_before=False))
    assert "final norm" in refusal(save_small(tmp_path / "narrow", "opt", word_embed_proj_dim=8))
    assert "no folder" in refusal(tmp_path / "missing")
    for path in save_small(tmp_path / "wordless", "gpt2").glob("tokenizer*"):
        path.unlink()
    assert "no tokenizer" in refusal(tmp_path / "wordless")


def test_a_checkpoints_code_is_never_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    assert "model_type 'own', which ffnserve does not read" in refusal(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_port_in_use_is_reported_first():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another --host or --port" in refusal("./missing", "--port", taken.getsockname()[1])


def check_python(explorer, text, run):
    neurons = explorer.pushes(PushesQuestion(text=text))["neurons"]
    edits = [{"layer": neuron["layer"], "index": neuron["index"], "scale": -2.5} for neuron in neurons[:10]]
    edits[0]["position"] = 2
    outcome = explorer.outcome(OutcomeQuestion(text=text, edits=edits, by="attribution"))
    layers = explorer.attribution_map(PushesQuestion(text=text))["layers"]
    *rows, probability, continued = run(outcome["python"]).split("\n", len(layers) + 1)
    for row, layer in zip(rows, layers, strict=True):
        assert json.loads(row.removeprefix(layer["name"])) == pytest.approx(layer["cells"], rel=1e-4, abs=1e-6)
    assert float(probability) == pytest.approx(outcome["edited"]["target"]["probability"], rel=1e-4)
    assert float(probability) != pytest.approx(outcome["original"]["target"]["probability"], rel=1e-2)
    assert continued == f"{text}{outcome['edited']['continuation']}\n"


def test_the_python_repeats_the_edited_outcome(mixture, capsys):
    def run(python):
        with mock.patch.object(sources, "_in_child", sources._export):
            exec(python, {})
        return capsys.readouterr().out

    check_python(mixture[0], "a 'bad' \"cab\" \\", run)


@pytest.mark.slow
def test_the_python_runs_by_itself_for_a_model_on_the_hub():
    with explored(f"{DISTILGPT2}@main") as explorer:
        check_python(explorer, SENTENCE, lambda code: subprocess.check_output([sys.executable, "-c", code], text=True))


def test_the_python_asks_for_the_tokenizer_of_the_same_revision():
    assert "('a/b', revision='v2', " in script(Origin("a/b@v2", False, "b"), "text", 0, "!", {})
    assert "from_pretrained(source, " in script(Origin("/a/b@v2", True, "b@v2"), "text", 0, "!", {})


@pytest.mark.slow
def test_the_command_prints_its_address_opens_a_browser_and_stops_quietly(tmp_path, monkeypatch):
    browser, opened = tmp_path / "browser", tmp_path / "opened"
    browser.write_text(f'#!/bin/sh\necho "$1" > {opened}\n')
    browser.chmod(0o755)
    monkeypatch.setenv("BROWSER", str(browser))
    arguments = [FFNSERVE, "explore", save_small(tmp_path / "small", "llama"), "--port", "0"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if line.startswith("Explore"))
            url, port = re.search(r"http://127.0.0.1:(\d+)/", line).group(0, 1)
            assert Address(int(port)).post("/api/prediction", {"text": "ab"}).json()["tokens"] == [" ", "a", "b"]
            assert until(lambda: opened.exists() and opened.read_text()) == f"{url}\n"
        finally:
            process.send_signal(signal.SIGINT)
        assert process.stderr.read() == ""
    assert process.returncode == 130
