import json
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support import MINILM, command, rows, served


def test_a_hub_id_is_exported_once_by_a_child_and_served_by_its_last_name():
    for first in (True, False):
        with served(MINILM, "--layers", "1-2") as server:
            model = server.get("/v1/models/all-MiniLM-L6-v2").json()
            assert [layer["name"] for layer in model["layers"]] == ["1", "2"]
            assert server.transform("all-MiniLM-L6-v2", rows(3, 384), layer=2).shape == (3, 384)
            assert ("exporting" in "".join(server.log)) == first
            if sys.platform == "linux":
                assert not any("torch" in region.path for region in psutil.Process(server.process.pid).memory_maps())


def test_export_reports_progress_size_and_error(tmp_path):
    done = command("export", MINILM, "--layers", "0", "--out", tmp_path / "m")
    assert "1/1" in done.stderr
    assert "4.7 MB" in done.stdout
    assert "relative error" in done.stdout


def test_settings_come_from_variables_and_flags_win(repository):
    env = {
        "FFNSERVE_SOURCES": f"{repository / 'block'}, {repository / 'narrow'}",
        "FFNSERVE_MAX_BATCH_TOKENS": "7",
        "FFNSERVE_TIMEOUT": "9",
    }
    with served("--timeout", 11, env=env) as server:
        models = server.get("/v1/models").json()["models"]
    assert [model["name"] for model in models] == ["block", "narrow"]
    assert (models[0]["limits"]["max_batch_tokens"], models[0]["limits"]["timeout"]) == (7, 11)
    assert server.process.returncode == 0


def test_the_port_variable_of_a_kubernetes_service_is_ignored(monkeypatch):
    from ffnserve_server.core.settings import Settings

    monkeypatch.setenv("FFNSERVE_PORT", "tcp://ffnserve:80")
    assert Settings().port == 8000


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("serve ./missing --port 0", "no folder or file ./missing"),
        ("serve empty --port 0", "no model in"),
        ("serve mamba --port 0", "model_type 'mamba'"),
        ("serve --port eighty", "--port is 'eighty'"),
        ("serve --threads 0", "--threads is '0'"),
        ("serve --device gpu", "--device is 'gpu'"),
        ("serve --port {busy}", "already in use"),
        ("serve {repository} --layers 4 --port 0", "no layer 4"),
        ("export mamba --out out", "model_type 'mamba'"),
        ("export mamba/config.json --out out", "is a file"),
        (f"export {MINILM} --layers 2-9 --out out", "no layer 6; the layers are 0-5"),
        ("sevre", "invalid choice"),
    ],
)
def test_a_mistake_gets_one_clear_line(tmp_path, repository, arguments, phrase):
    (tmp_path / "empty").mkdir()
    (tmp_path / "mamba").mkdir()
    (tmp_path / "mamba/config.json").write_text(json.dumps({"model_type": "mamba"}))
    with socket.create_server(("127.0.0.1", 0)) as busy:
        done = command(*arguments.format(busy=busy.getsockname()[1], repository=repository).split(), cwd=tmp_path)
    assert done.returncode in (1, 2)
    assert phrase in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "out").exists()


def python(source):
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)


def test_a_missing_extra_is_reported_with_its_command():
    source = "import sys; sys.modules['torch'] = None; sys.argv[1:] = 'export a --out b'.split()\n"
    assert 'pip install "ffnserve[export]"' in python(source + "from ffnserve.cli import main; main()").stderr


def test_the_client_and_the_command_import_nothing_heavy():
    source = "import sys, ffnserve.cli\nfrom ffnserve import *\nClient(), AsyncClient()\n"
    source += "print({'torch', 'transformers', 'onnxruntime', 'fastapi', 'pydantic', 'numpy'} & set(sys.modules))"
    assert python(source).stdout == "{'numpy'}\n"


@pytest.mark.parametrize("name", ["serve", "cluster"])
def test_help_shows_only_real_defaults(name):
    printed = " ".join(command(name, "--help").stdout.split())
    assert "(default: 8000)" in printed
    assert "Undefined" not in printed
