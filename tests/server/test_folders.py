"""Whatever loads must serve, and nothing that happens to its folder afterwards may reach it."""

import json
import shutil
import threading

import numpy as np
import pytest

from ffnserve_ir.folder.files import name_for
from tests.support import computed, editing_manifest, hosted, npy, row_error, rows, served

ENGINES = ["auto", "onnxruntime"]
WEIGHT_ROUTES = ["/v1/models/block/layers/0/neurons/31", "/v1/models/amlp/layers/1/spatial"]


def add_file(folder, content, suffix):
    (folder / name_for(content, suffix)).write_bytes(content)
    return name_for(content, suffix)


def with_tokens(folder, manifest, tokens=("a", "b"), ids=1, neurons=32):
    table = np.array([[(ids, 0.5)]] * neurons, [("id", "i4"), ("score", "f4")])
    manifest["vocabulary"] = add_file(folder, json.dumps(tokens).encode(), ".json")
    manifest["layers"][0]["promotes"] = add_file(folder, npy(table), ".npy")


def changed(folder, change):
    with editing_manifest(folder) as manifest:
        change(folder, manifest)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("damage", ["zeros", "empty", "gone"])
def test_damage_to_a_loaded_folder_changes_no_answer(repository, tmp_path, engine, damage):
    folder = shutil.copytree(repository, tmp_path / "copy")
    changed(folder / "block", with_tokens)
    with hosted(folder, engine=engine) as server, hosted(folder, engine=engine) as witness:
        answers = {name: witness.transform(name, rows(5, 8)) for name in ("block", "amlp", "own")}
        weights = {route: witness.get(route).json() for route in WEIGHT_ROUTES}
        witness.get("/v1/models/narrow/layers/0/neurons/0")  # Only the last layer that was asked for is remembered.
        for path in folder.glob("*/*"):
            size = path.stat().st_size
            path.unlink() if damage == "gone" else path.write_bytes(bytes(size if damage == "zeros" else 0))
        assert all(np.array_equal(server.transform(name, rows(5, 8)), y) for name, y in answers.items())
        for route, expected in weights.items():
            if engine == "onnxruntime" and "neurons" in route:
                server.get(route).refused(409, "wrong_fingerprint", "files have changed")
            else:
                assert server.get(route).json() == expected


@pytest.mark.parametrize("engine", ENGINES)
def test_copying_models_over_their_served_folders_never_harms_the_server(repository, modules, tmp_path, engine):
    folder, stop, x = shutil.copytree(repository, tmp_path / "copy"), threading.Event(), rows(5, 8)

    def copy_again_and_again():
        while not stop.wait(0.002):
            shutil.copytree(repository, folder, dirs_exist_ok=True)

    with served(folder, "--watch", "--engine", engine) as server:
        copier = threading.Thread(target=copy_again_and_again)
        copier.start()
        try:
            seen = len(server.log)
            while len(server.log) < seen + 4:  # Each reload, whole or failed, writes a line.
                assert row_error(server.transform("block", x), computed(modules["block"], x)) < 1e-5
                reply = server.get(WEIGHT_ROUTES[0])
                if reply.status != 409:
                    assert reply.json()["reads"] == modules["block"].mlp.up_proj.weight[31].tolist()
                assert server.get(WEIGHT_ROUTES[1]).status == 200
        finally:
            stop.set()
            copier.join()
        assert server.process.poll() is None


def in_graph(**fields):
    return lambda _, manifest: manifest["layers"][0]["graph"].update(fields)


def in_node(number, **fields):
    return lambda _, manifest: manifest["layers"][0]["graph"]["nodes"][number].update(fields)


def in_model(**fields):
    return lambda _, manifest: manifest.update(fields)


FAULTS = {
    "fewer-neurons": ("narrow", in_node(0, outputs=15)),
    "more-neurons": ("narrow", in_node(0, outputs=4096)),
    "uneven-gate": ("block", in_node(1, outputs=31)),
    "narrower-input": ("own", in_graph(d_in=4)),
    "wider-input": ("block", in_graph(d_in=4096)),
    "narrower-output": ("own", in_node(0, outputs=4)),
    "wider-output": ("narrow", in_node(-1, outputs=4096)),
    "file-elsewhere": ("own", in_node(0, file="../block/manifest.json")),
    "no-mlp": ("block", in_graph(mlp=None)),
    "unknown-setting": ("block", in_node(0, clip=7)),
    "unknown-operation": ("block", in_node(0, op="convolution")),
    "unknown-value": ("block", in_node(1, inputs=["later"])),
    "slice-past-the-end": ("amlp", in_node(4, stop=17)),
    "same-names": ("amlp", lambda _, manifest: manifest["layers"][1].update(name="0")),
    "too-long": ("amlp", in_model(max_length=13)),
    "no-length": ("amlp", in_model(max_length=None)),
    "wrong-kind": ("block", in_model(kind="sequence", max_length=4)),
    "few-directions": ("block", in_model(directions=["one"])),
    "token-past-vocabulary": ("block", lambda *given: with_tokens(*given, ids=2)),
    "tokens-for-few-neurons": ("block", lambda *given: with_tokens(*given, neurons=31)),
    "vocabulary-of-numbers": ("block", lambda *given: with_tokens(*given, tokens=[1, 2])),
}


@pytest.mark.parametrize("engine", ENGINES)
def test_a_folder_that_would_fail_some_request_does_not_load(repository, tmp_path, engine):
    for name, (source, change) in (FAULTS | {"sound": ("block", with_tokens)}).items():
        changed(shutil.copytree(repository / source, tmp_path / name), change)
    with hosted(tmp_path, engine=engine) as server:
        listed = server.get("/v1/models").json()
        assert server.get("/v1/models/sound/layers/0/neurons/31").json()["tokens"][0]["token"] == "b"
    assert [model["name"] for model in listed["models"]] == ["sound"]
    assert not [failure for failure in listed["failed"] if "Error(" in failure["error"]]


def test_a_graph_that_differs_from_the_stored_answers_does_not_load(repository, tmp_path):
    folder = shutil.copytree(repository / "block", tmp_path / "m")
    changed(folder, in_node(3, function="gelu"))
    with pytest.raises(ValueError, match="differs from PyTorch's stored answers"), hosted(folder):
        pass
