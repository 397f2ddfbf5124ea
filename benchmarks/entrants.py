"""How each server in the race is installed, started and spoken to."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
from harness import FFNSERVE, HERE, RAW

PEERS = HERE / "peers"
PACKAGES = {
    "mosec": ["mosec==0.9.8", "orjson"],
    "Triton": ["nvidia-pytriton==0.7.0", "numpy<2"],  # With NumPy 2 it answers 200, and an empty tensor.
    "FastAPI": [f"{name}=={version(name)}" for name in ("fastapi", "uvicorn", "uvloop", "httptools")],
}
JSON = {"Content-Type": "application/json"}


def install(venvs):
    """Each in an environment of its own, since their pins conflict, and all on our onnxruntime."""
    for name, packages in PACKAGES.items():
        if not (venvs / name / "installed").exists():
            subprocess.run([sys.executable, "-m", "venv", venvs / name], check=True)
            runtime = f"onnxruntime=={version('onnxruntime')}"
            subprocess.run([venvs / name / "bin/pip", "install", "--quiet", runtime, *packages], check=True)
            (venvs / name / "installed").touch()


def write_plain(x, as_json):
    return (json.dumps({"embeddings": x.tolist()}).encode(), JSON) if as_json else (x.tobytes(), RAW)


def read_plain(body, headers, as_json):
    return np.array(json.loads(body)["embeddings"]) if as_json else np.frombuffer(body, np.float32)


def write_v2(x, as_json):
    data = {"data": x.ravel().tolist()} if as_json else {"parameters": {"binary_data_size": x.nbytes}}
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape, **data}
    wanted = {"name": "y", "parameters": {"binary_data": not as_json}}
    head = json.dumps({"inputs": [tensor], "outputs": [wanted]}).encode()
    return (head, JSON) if as_json else (head + x.tobytes(), {"Inference-Header-Content-Length": len(head)})


def read_v2(body, headers, as_json):
    if as_json:
        return np.array(json.loads(body)["outputs"][0]["data"])
    return np.frombuffer(body[int(headers["Inference-Header-Content-Length"]) :], np.float32)


class Entrant(NamedTuple):
    command: list
    env: dict
    paths: tuple[str, str]  # for bytes, and for JSON
    write: Callable = write_plain
    read: Callable = read_plain
    layer_path: str | None = None

    def request(self, x, as_json, layer=None):
        """The body, the headers and the path."""
        if layer is None:
            return *self.write(x, as_json), self.paths[as_json]
        if self.layer_path:
            return *self.write(x, as_json), self.layer_path.format(layer)
        return self.request(np.pad(x, ((0, 0), (0, 1)), constant_values=layer), as_json)


def ffnserve(venv, folder, port, setting):
    command = [*FFNSERVE, "serve", folder / "block", "--device", "cpu", "--port", port]
    layer_path = "/v1/models/block/layers/{}/transform?part=mlp"
    return Entrant(command, {}, ("/v1/models/block/transform",) * 2, layer_path=layer_path)


def fastapi(venv, folder, port, setting):
    options = ["--app-dir", PEERS, "--port", port, "--no-access-log"]
    return Entrant([venv / "bin/python", "-m", "uvicorn", "on_fastapi:app", *options], {}, ("/bytes", "/json"))


def mosec(venv, folder, port, requests):
    options = ["--address", "127.0.0.1", "--port", port, "--timeout", 60_000, "--log-level", "error"]
    options += ["--path", folder / f"socket-{port}"]
    command = [venv / "bin/python", PEERS / "on_mosec.py", *options]
    return Entrant(command, {"REQUESTS": str(requests)}, ("/inference",) * 2)


def triton(venv, folder, port, widths, grpc_port=None):
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    packages = venv / f"lib/python{python}/site-packages"
    root, model = packages / "pytriton/tritonserver", folder / "triton/block"
    (model / "1").mkdir(parents=True)
    shutil.copy(PEERS / "on_triton.py", model / "1/model.py")
    shutil.copy(root / f"python_backend_stubs/{python}/triton_python_backend_stub", root / "backends/python")
    tensors = [
        f'{side} {{name: "{name}" data_type: TYPE_FP32 dims: {width}}}'
        for side, name, width in zip(("input", "output"), "xy", widths, strict=True)
    ]
    settings = ['backend: "python"', "max_batch_size: 256", "dynamic_batching {}", "instance_group {kind: KIND_CPU}"]
    (model / "config.pbtxt").write_text("\n".join(settings + tensors))
    command = [root / "bin/tritonserver", f"--model-repository={model.parent}", f"--backend-directory={root}/backends"]
    command += ["--http-address=127.0.0.1", f"--http-port={port}", "--allow-metrics=0"]
    command += ["--grpc-address=127.0.0.1", f"--grpc-port={grpc_port}"] if grpc_port else ["--allow-grpc=0"]
    env = {
        "IMPORT_FROM": f"{PEERS}:{packages}",
        "PYTHONHOME": sys.base_prefix,
        "LD_LIBRARY_PATH": f"{packages}/nvidia_pytriton.libs:{sys.base_prefix}/lib",
    }
    return Entrant(command, env, ("/v2/models/block/infer",) * 2, write_v2, read_v2)


def settings(widths):
    """(name, how it starts, a setting to try). Each server is judged by its best setting for each workload."""
    batches = [("mosec", mosec, requests) for requests in (1, 8, 64)]
    return [("ffnserve", ffnserve, None), *batches, ("Triton", triton, widths), ("FastAPI", fastapi, None)]
