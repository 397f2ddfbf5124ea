"""Each page's examples run in order, in an empty folder, and print what their comments show."""

import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack
from importlib.util import find_spec

import pytest
import transformers

from ffnserve.cli.flags import SERVE
from ffnserve.cli.parser import Parser
from ffnserve.sources import resolve
from tests.quick import command_in_process
from tests.support import FFNSERVE, GRANITE, ROOT, SMOL, free_port, hosted

# This needs an embeddings service, so the tests in embeddings/ run it. The README has tests of its own too.
ELSEWHERE = ("embeddings.md",)
EXAMPLE = re.compile(r"```(python|sh)\n(.*?)```", re.DOTALL)
PAGES = [page.name for page in sorted((ROOT / "docs").glob("*.md")) if EXAMPLE.search(page.read_text())]
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "head_dim": 16}


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """Tiny models with the real ones' tokenizers. A folder of a model's name is taken before the Hub is asked."""
    folder = tmp_path_factory.mktemp("hub")
    for name in (SMOL, GRANITE):
        config = transformers.AutoConfig.from_pretrained(name, **SMALL, num_key_value_heads=2)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder / SMOL)
    shutil.copytree(folder / SMOL, folder / "openai-community/gpt2")
    return folder


def run_line(line, servers):
    command, _, output = line.partition(" > ")
    program, *arguments = shlex.split(command.replace("scripts/serve", "ffnserve serve"), comments=True)
    if program != "ffnserve":
        subprocess.run(line.replace("curl -s", "curl --fail -s"), shell=True, check=True, capture_output=True)
    elif arguments[0] == "serve":
        servers.close()
        settings = Parser().flags(SERVE, arguments[1:])
        servers.enter_context(hosted(resolve=resolve, **settings))
    elif arguments[0] == "explore":
        with subprocess.Popen([FFNSERVE, *arguments, "--no-browser", "--port", "0"], stderr=subprocess.PIPE) as page:
            try:
                assert any(line.startswith(b"Explore") for line in page.stderr)
            finally:
                page.terminate()
    else:
        done = command_in_process(*arguments)
        assert done.returncode == 0, done.stderr
        assert done.stdout or not output


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")  # Some examples start workers, and we have threads.
@pytest.mark.parametrize("page", [page for page in PAGES if page not in ELSEWHERE])
def test_the_examples_run(page, stand_ins, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for owner in stand_ins.iterdir():
        (tmp_path / owner.name).symlink_to(owner)
    ports, names = {"8000": free_port(), "8001": free_port()}, {"__name__": "example"}
    monkeypatch.setenv("FFNSERVE_URL", f"http://localhost:{ports['8000']}")
    with ExitStack() as servers:
        for language, text in EXAMPLE.findall((ROOT / "docs" / page).read_text()):
            text = re.sub(r"\b800[01]\b", lambda found: str(ports[found[0]]), text)
            if language == "sh":
                for line in text.replace("\\\n", "").splitlines():
                    run_line(re.sub(r"(?<=[ /]serve)\b", f" --port {ports['8000']}", line), servers)
            elif "pyspark" not in text or find_spec("pyspark"):
                exec(text, names)
                printed = capsys.readouterr().out
                assert all(shown in printed for shown in re.findall(r"print\(.*  # ((?:\[|torch\.|True).*)", text))
        if client := names.get("client"):
            client.close()
