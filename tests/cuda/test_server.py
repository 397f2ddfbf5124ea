"""The whole server with --device cuda, on the stand-in card."""

import ast
import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import numpy as np
import pytest

from ffnserve_ir.weight_formats import FORMATS
from tests.cuda.scenarios import share_sessions
from tests.cuda.stand_in import WHEEL
from tests.support import RAW, command, computed, row_error, rows, served

pytestmark = pytest.mark.stand_in

PACKAGE = files("ffnserve_server")
# The stand-in's card takes a millisecond to answer, so batches pile up behind each other.
BUSY_CARD = {"STAND_IN_DELAY_MICROSECONDS": "1000", "STAND_IN_REPORT": "1"}
ON_CUDA = ("--device", "cuda", "--max-batch-tokens", 1024)
# A reply in 16 bits is rounded to them, and to nothing less.
ROUNDING = {"fp32": 1e-5, "fp16": 2**-11 + 1e-5, "bf16": 2**-8 + 1e-5}
WITHOUT_CHECKS_AT_LOAD = """
from ffnserve.cli.main import main
from ffnserve_server.engine import LoadedLayer
from ffnserve_server.engine.cuda import device
LoadedLayer.replay = device._check_edges = lambda *_: None
main()
"""


def post_raw(server, name, x):
    return server.post(f"/v1/models/{name}/transform?dtype={x.dtype}", x.tobytes(), RAW)


def post_v2(server, name, x, datatype):
    tensor = {"name": "embeddings", "datatype": datatype, "shape": x.shape}
    inputs = [tensor | {"parameters": {"binary_data_size": x.nbytes}}]
    envelope = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    sizes = {"Inference-Header-Content-Length": len(envelope)}
    reply = server.post(f"/v2/models/{name}/infer", envelope + x.tobytes(), RAW, **sizes)
    return reply._replace(body=reply.body[int(reply.headers.get("Inference-Header-Content-Length", 0)) :])


def check_one_request(server, modules, seed):
    random = np.random.default_rng(seed)
    name, precision = random.choice(list(modules)), random.choice(list(ROUNDING))
    tokens, module = int(random.choice([1, 1, 2, 30, 300, 1000, 2500, 6000])), modules[name]
    x = rows(tokens, module[0].in_features, seed=seed).astype(FORMATS[precision].dtype)
    if seed % 10 == 0:  # This caller leaves without its answer.
        server.open(f"/v1/models/{name}/transform?dtype={x.dtype}", x.tobytes()).close()
    elif seed % 10 == 1:
        x = x.astype("float32")
        x[-1] = 3e38
        post_raw(server, name, x).refused(422, "non_finite_result", f"token {tokens - 1} ")
    else:
        reply = post_raw(server, name, x) if seed % 2 else post_v2(server, name, x, precision.upper())
        assert reply.status == 200, reply.body
        y = np.frombuffer(reply.body, x.dtype).reshape(tokens, -1)
        assert row_error(y, computed(module, x.astype("float32"))) < ROUNDING[precision]


def check_mixed_load(server, modules):
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(lambda seed: check_one_request(server, modules, seed), range(300)))


def waits(for_weights=False):
    """Every line of the engine at which a stream or the host waits, as its file and its number."""
    for path in sorted(PACKAGE.glob("engine/cuda/*.py")):
        for definition in ast.parse(path.read_text()).body:
            if (getattr(definition, "name", "") == "_Weights") != for_weights:
                continue
            for node in ast.walk(definition):
                if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("wait_for", "synchronize"):
                    yield pytest.param(path.relative_to(PACKAGE), node.lineno, id=ast.unparse(node.func))


def without_line(path, line, folder):
    """The variables with which a process uses a copy of the server that lacks it."""
    broken = shutil.copytree(PACKAGE, folder / PACKAGE.name) / path
    lines = broken.read_text().splitlines()
    lines[line - 1] = re.sub(r"\S.*", "pass", lines[line - 1])
    broken.write_text("\n".join(lines))
    return {"PYTHONPATH": f"{folder}:{WHEEL}"}


def test_mixed_concurrent_load_gets_pytorchs_numbers(environment, linear):
    folder, modules = linear
    with served(folder, *ON_CUDA, env=environment | BUSY_CARD) as server:
        assert server.get("/v1/models/square").json()["device"] == "cuda:0"
        check_mixed_load(server, modules)
        metrics = server.get("/metrics").body.decode()
    assert "stand-in: most waiting: 3\n" in server.log
    assert "Traceback" not in "".join(server.log)
    assert server.process.returncode == 0
    busy, computing = (
        float(re.search(rf"^ffnserve_{name}\S* (.*)", metrics, re.MULTILINE)[1])
        for name in ("device_busy_seconds_total", "compute_seconds_sum")
    )
    assert 0 < busy < computing


def test_the_engine_has_three_waits_for_a_batch_and_one_for_weights():
    assert (len(list(waits())), len(list(waits(for_weights=True)))) == (3, 1)


@pytest.mark.parametrize(("path", "line"), list(waits()))
def test_without_any_one_wait_that_load_fails_and_so_does_loading(environment, linear, tmp_path, path, line):
    folder, modules = linear
    env = environment | BUSY_CARD | without_line(path, line, tmp_path)
    unchecked = (sys.executable, "-c", WITHOUT_CHECKS_AT_LOAD, "serve", "--port", "0")
    with served(folder, *ON_CUDA, command=unchecked, env=env) as server, pytest.raises(AssertionError):
        check_mixed_load(server, modules)
    done = command("serve", folder, "--port", 0, *ON_CUDA, env=env)
    assert done.returncode == 1
    assert "come back from it wrong" in done.stderr


@pytest.mark.parametrize(("path", "line"), list(waits(for_weights=True)))
def test_without_the_wait_for_weights_a_second_layer_is_wrong(play, two_stages, tmp_path, path, line):
    """The first is saved by its new sessions, each of which waits for the whole card."""
    with pytest.raises(AssertionError, match="in assert_right"):
        play(share_sessions, *two_stages, **BUSY_CARD, **without_line(path, line, tmp_path))


def test_each_encoding_of_16_bits_and_its_faults(environment, linear):
    folder, modules = linear
    x = rows(4, 5, 16).astype("float16")
    with served(folder, *ON_CUDA, env=environment) as server:
        y = server.transform("square", x, query="lengths=5,2,0,5")
        expected = computed(modules["square"], x.astype("float32"))
        assert y.dtype == x.dtype
        assert row_error(y[[0, 3]], expected[[0, 3]]) < ROUNDING["fp16"]
        assert not y[1, 2:].any()
        assert row_error(server.transform("square", x.astype(">f2")), expected) < ROUNDING["fp16"]
        post_raw(server, "square", np.full((2, 16), 6e4, "float16")).refused(422, "non_finite_result", "send float32")
        for precision in ("fp16", "bf16"):
            for value in (np.inf, -np.inf, np.nan):
                bad = rows(3, 16).astype(FORMATS[precision].dtype)
                bad[2, 5] = value
                post_raw(server, "square", bad).refused(422, "non_finite_input", "token 2", "index 5")


def test_the_log_names_the_card_the_precision_the_memory_and_the_remedy(environment, linear):
    with served(linear[0] / "square", "--device", "auto", env=environment) as server:
        log = "".join(server.log)
    assert "INFO using cuda:0, Stand-in card, of compute capability 9.0" in log
    assert re.search(r'INFO model "square" is fp32 on Stand-in card.* 0\.0 of the card\'s 17\.2 GB', log)
    assert re.search(r'WARNING model "square" .*tensor cores idle.*--tf32', log)


def test_wrong_numbers_on_the_device_keep_a_model_out_of_service(environment, repository):
    done = command("serve", repository / "block", "--port", 0, "--device", "cuda", env=environment)
    assert done.returncode == 1
    assert "differs from PyTorch's stored answers" in done.stderr


def test_a_device_that_is_not_there_is_named(environment, repository):
    done = command("serve", repository, "--port", 0, "--device", "cuda:3", env=environment)
    assert "CUDA device 3 does not work: this machine has 1" in done.stderr


@pytest.mark.parametrize("wheel", [{}, {"PYTHONPATH": str(WHEEL)}], ids=["cpu wheel", "gpu wheel"])
def test_without_a_card_cuda_exits_and_auto_says_why(repository, wheel):
    env = wheel | {"CUDA_VISIBLE_DEVICES": "-1"}
    done = command("serve", repository / "own", "--port", 0, "--device", "cuda", env=env)
    assert done.returncode == 1
    assert "CUDA" in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
    with served(repository / "own", env=env) as server:
        assert server.get("/v1/models/own").json()["device"] == "cpu"
        assert "INFO using the CPU, because" in "".join(server.log)


def test_auto_warns_if_it_leaves_a_card_unused(environment, repository):
    with served(repository / "own", env=environment | {"PYTHONPATH": ""}) as server:
        assert re.search("WARNING using the CPU on a machine with an NVIDIA GPU.*cuda extra", "".join(server.log))


def test_a_card_that_the_wheel_has_no_code_for_is_named(environment, repository):
    env = environment | {"STAND_IN_CAPABILITY": "100"}
    done = command("serve", repository, "--port", 0, "--device", "cuda", env=env)
    assert done.returncode == 1
    assert "has compute capability 10.0, and the onnxruntime-gpu wheel has code only for 7.5, 8.0" in done.stderr
