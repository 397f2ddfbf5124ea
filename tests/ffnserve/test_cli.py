import json
import logging
import socket
import subprocess
import sys

import psutil
import pytest

from ffnserve.cli import main as cli
from tests.models.lora import adapted, save_merged
from tests.quick import command_in_process
from tests.support import MINILM, ROOT, command, rows, served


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
    with pytest.warns(UserWarning, match="2_Normalize"):
        done = command_in_process("export", MINILM, "--layers", "0", "--out", tmp_path / "m")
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
def test_a_mistake_gets_one_clear_line(tmp_path, monkeypatch, repository, arguments, phrase):
    monkeypatch.chdir(tmp_path)
    run = command if "--port 0" in arguments or "{busy}" in arguments else command_in_process  # A server takes signals.
    (tmp_path / "empty").mkdir()
    (tmp_path / "mamba").mkdir()
    (tmp_path / "mamba/config.json").write_text(json.dumps({"model_type": "mamba"}))
    with socket.create_server(("127.0.0.1", 0)) as busy:
        done = run(*arguments.format(busy=busy.getsockname()[1], repository=repository).split())
    assert done.returncode in (1, 2)
    assert phrase in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "out").exists()


def python(source):
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)


def test_a_missing_extra_is_reported_with_its_command():
    source = "import sys; sys.modules['torch'] = None; sys.argv[1:] = 'export a --out b'.split()\n"
    assert 'pip install "ffnserve[export]"' in python(source + "from ffnserve.cli.main import main; main()").stderr


def test_the_client_and_the_command_import_nothing_heavy():
    source = "import sys, ffnserve.cli.main\nfrom ffnserve import *\nClient(), AsyncClient()\n"
    source += "print({'torch', 'transformers', 'onnxruntime', 'fastapi', 'pydantic', 'numpy'} & set(sys.modules))"
    assert python(source).stdout == "{'numpy'}\n"


def test_the_command_leaves_numpy_unimported_until_it_has_set_the_thread_count():
    assert python("import sys, ffnserve.cli.main; print('numpy' in sys.modules)").stdout == "False\n"


def test_every_commands_help_needs_no_extra():
    plain = ["ffnserve", "ffnserve_ir", "ffnserve_server", "httptools", "ml_dtypes", "numpy", "platformdirs", "tqdm"]
    done = python(f"""
import contextlib, sys

class PlainInstall:
    def find_spec(self, name, *_):
        if name.partition(".")[0] not in {{*{plain}, *sys.stdlib_module_names}}:
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, PlainInstall())
from ffnserve.cli import main as cli
for name in cli._COMMANDS:
    sys.argv[1:] = name, "--help"
    with contextlib.suppress(SystemExit):
        cli.main()
""")
    assert [name for name in cli._COMMANDS if f"usage: ffnserve {name}" not in done.stdout] == [], done.stderr


def test_each_setting_has_a_flag_whose_help_shows_its_real_default():
    from ffnserve.cli import flags
    from ffnserve.cluster.settings import NOT_ON_RAY, ClusterSettings
    from ffnserve_server.core.settings import Settings

    for table, kind, without in [(flags.SERVE, Settings, set()), (flags.CLUSTER, ClusterSettings, NOT_ON_RAY)]:
        assert table.keys() == kind.model_fields.keys() - without
        for name, flag in table.items():
            field = kind.model_fields[name]
            assert (flag.metavar is None) == (field.annotation is bool)
            if field.default and isinstance(field.default, str | int | float):
                assert flag.help.endswith(f"(default: {field.default})")


@pytest.fixture
def refusal(monkeypatch, capsys, tmp_path):
    """Runs a command that must fail in this process, and gives all that it said."""

    def refusal(*arguments):
        monkeypatch.setattr(sys, "argv", ["ffnserve", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        assert stop.value.code
        return "".join([str(stop.value.code), *capsys.readouterr()])

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    monkeypatch.setattr(cli, "show_warnings_plainly", lambda: None)
    make_record = logging.getLogRecordFactory()
    yield refusal
    logging.setLogRecordFactory(make_record)


@pytest.mark.parametrize(
    "arguments",
    [
        "promote v --as m --apikey hunter2",
        "promote v --as m --api_key=hunter2",
        "promote v --as m http://me:hunter2@127.0.0.1",
        "promote v --as m --url htp://me:hunter2@127.0.0.1",
        "promote v --as m --url http://me:hunter2/3@127.0.0.1",
        "promote v --as m --timeout me:hunter2@127.0.0.1",
        "promote http://me:hunter2@127.0.0.1 --as m",
        "transform m x.npy --out y.npy -k hunter2",
        "export https://hunter2@127.0.0.1/org/model --out m",
        "export org/model --out m --token hunter2",
        "serve --otlp-endpoint htp://127.0.0.1/?token=hunter2",
        "serve --port=http://me:hunter2@127.0.0.1",
        "http://me:hunter2@127.0.0.1",
    ],
)
def test_no_message_repeats_a_secret(refusal, arguments):
    assert "hunter2" not in refusal(*arguments.split())


def test_no_librarys_log_repeats_a_password(refusal, monkeypatch, caplog):
    monkeypatch.setenv("HF_ENDPOINT", url := "http://me:hunter2@127.0.0.1")
    refusal("export", "./missing", "--out", "m")
    logging.getLogger("library").warning("retrying %s", url)
    assert caplog.messages == ["retrying http://***@127.0.0.1"]


def test_capture_refuses_weights_that_may_have_their_adapter_merged_in(refusal, tmp_path):
    adapted(tmp_path)
    save_merged(tmp_path, tmp_path / "adapter")
    assert "already merged" in refusal("capture", "adapter", "text", "--layer", 0, "--out", "x.npy")


def test_export_takes_an_input_scale(refusal):
    coder = ROOT / "tests/export/sparse_coders/standard"
    assert "no scale left to apply" in refusal("export", coder, "--out", "m", "--input-scale", 2)
