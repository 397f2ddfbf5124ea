"""LocalClient, which serves in the caller's own process."""

import copy
import gc
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import torch

from ffnserve import Client, InvalidRequestError, LocalClient, ModelChangedError, NotFoundError, offload
from ffnserve_server.engine.kernels.program import KernelProgram
from ffnserve_server.runtime import direct
from tests.judges import small_model
from tests.support import ROOT, Hold, computed, hosted, row_error, rows, until

MIXTURE = ROOT / "tests/export/format_2/mixture"


def run_python(script, *arguments, **options):
    done = subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, **options)
    assert (done.returncode, done.stderr) == (0, b"")
    return done.stdout


def test_every_method_gives_what_a_server_gives(repository):
    with hosted(repository, MIXTURE) as server, LocalClient(repository, MIXTURE, device="cpu", threads=1) as local:
        both, x = (local, Client(server.url)), torch.tensor(rows(2, 5, 16))[..., ::2]
        routed = rows(9, local.describe("mixture")["layers"][0]["d_in"])
        for method, *arguments in (["models"], ["describe", "amlp", 1], ["neuron", "block", 3]):
            assert getattr(local, method)(*arguments) == getattr(both[1], method)(*arguments)
        for call in (
            lambda client: client.transform("narrow", x),
            lambda client: client.transform("block", x.bfloat16(), edit={1: 2}),
            lambda client: client.transform("amlp", [x[0], x[1, :2].double()]),
            lambda client: client.transform("block", x[:0]),
            lambda client: client.neurons("block", x, top_k=3),
            lambda client: client.neurons("block", x, neurons=[4, 4, 1], edit={4: 7}),
            lambda client: client.experts("mixture", routed),
        ):
            torch.testing.assert_close(*map(call, both), rtol=0, atol=0)
        for kind, call in (
            (NotFoundError, lambda client: client.describe("absent")),
            (NotFoundError, lambda client: client.neuron("block", 32)),
            (InvalidRequestError, lambda client: client.neurons("block", x, neurons=[])),
            (InvalidRequestError, lambda client: client.neurons("block", x, top_k=0)),
            (InvalidRequestError, lambda client: client.experts("block", x)),
        ):
            told = set()
            for client in both:
                with pytest.raises(kind) as caught:
                    call(client)
                told.add((caught.value.code, caught.value.status))
            assert len(told) == 1


@torch.no_grad()
def test_it_takes_a_checkpoint_and_a_model_can_be_offloaded_to_it(tmp_path):
    model, tokens = small_model("llama"), torch.tensor([[5, 9, 2, 7]])
    model.save_pretrained(tmp_path / "tiny")
    expected = model(tokens)[0]
    with LocalClient(tmp_path / "tiny", device="cpu") as client:
        offload(model, client, "tiny")
        assert not any(".mlp." in name for name in model.state_dict())
        assert row_error(model(tokens)[0], expected) < 1e-5


def test_a_source_or_a_setting_that_is_wrong_is_named_at_once(repository, tmp_path):
    with pytest.raises(ValueError, match="there is no folder or file"):
        LocalClient(tmp_path / "absent")
    with pytest.raises(ValueError, match="there is no model in"):
        LocalClient(tmp_path)
    with pytest.raises(ValueError, match="threads is 0"):
        LocalClient(repository, threads=0)
    for name in ("port", "workers", "api_key", "thread"):
        with pytest.raises(TypeError, match=rf"no setting '{name}'.*threads"):
            LocalClient(repository, **{name: 2})


def test_variables_that_were_meant_for_a_server_are_not_read(repository, monkeypatch):
    monkeypatch.setenv("FFNSERVE_LAYERS", "7")
    monkeypatch.setenv("FFNSERVE_PORT", "none")
    with LocalClient(repository / "block") as client:
        assert client.transform("block", rows(1, 8)).shape == (1, 8)


@pytest.mark.parametrize("end", ["close", "drop"])
def test_its_models_and_threads_go_when_it_is_closed_or_dropped(repository, end):
    before, client = set(threading.enumerate()), LocalClient(repository / "block", device="cpu", threads=3)
    expected = client.transform("block", rows(300, 8))
    model = weakref.ref(client._transport.open().service.model("block"))
    if end == "close":
        client.close()
    else:
        del client
    until(lambda: (gc.collect(), model() is None and set(threading.enumerate()) <= before)[1])
    if end == "close":
        with client:
            assert (client.transform("block", rows(300, 8)) == expected).all()


def test_closing_it_while_threads_call_loses_no_call(repository, pool, modules):
    x = rows(50, 8)
    with LocalClient(repository / "block", device="cpu") as client:
        calls = [pool.submit(lambda: [client.transform("block", x) for _ in range(100)]) for _ in range(8)]
        for _ in range(3):
            client.models()
            client.close()
        assert max(row_error(y, computed(modules["block"], x)) for call in calls for y in call.result()) < 1e-5


def test_a_pickle_works_from_another_folder_and_each_process_loads_once(repository, modules, monkeypatch, tmp_path):
    monkeypatch.chdir(repository)
    script = """
import gc, logging, pickle, sys
loads, (task, x) = [], pickle.load(sys.stdin.buffer)
log = logging.getLogger("ffnserve")
log.setLevel(logging.INFO)
log.addFilter(lambda record: loads.append(record.getMessage()))
results = [(pickle.loads(task).transform("block", x), gc.collect())[0] for _ in range(3)]
pickle.dump((results, loads), sys.stdout.buffer)
"""
    with LocalClient("block", device="cpu") as client:
        task, x = pickle.dumps(client), rows(4, 8)
        assert len(task) < 4000 and copy.deepcopy(client)._transport is client._transport
    results, loads = pickle.loads(run_python(script, input=pickle.dumps((task, x)), cwd=tmp_path))
    assert len(loads) == 1 and all(row_error(y, computed(modules["block"], x)) < 1e-5 for y in results)


def test_a_copy_that_finds_other_weights_refuses_to_mix_them_into_the_job(repository, tmp_path):
    for name in ("block", "narrow"):
        shutil.copytree(repository / name, tmp_path / name)
    with LocalClient(tmp_path, device="cpu", retries=0) as client:
        client.transform("block", rows(1, 8))
        task = pickle.dumps(client)
    del client
    shutil.rmtree(tmp_path / "block")
    shutil.copytree(repository / "own", tmp_path / "block")
    with pickle.loads(task) as client:
        with pytest.raises(ModelChangedError, match="make a new LocalClient"):
            client.transform("block", rows(1, 8))
        assert client.transform("narrow", rows(1, 8)).shape == (1, 3)


def test_it_follows_its_repository_if_told_to_watch(repository, tmp_path, modules):
    (tmp_path / "live").symlink_to(repository / "block")
    with LocalClient(tmp_path, device="cpu", watch=True) as client:
        old, x = client.describe("live")["fingerprint"], rows(2, 8)
        (tmp_path / ".next").symlink_to(repository / "own")
        (tmp_path / ".next").replace(tmp_path / "live")
        until(lambda: client.describe("live")["fingerprint"] != old)
        assert row_error(client.transform("live", x), computed(modules["own"], x)) < 1e-5


def test_a_forked_child_loads_for_itself_and_the_parent_goes_on(repository):
    script = """
import multiprocessing, sys, numpy, ffnserve
client, x = ffnserve.LocalClient(sys.argv[1], device="cpu", threads=3), numpy.ones((300, 8))
def work(model):
    return client.transform(model, x).tolist()
expected = [work("block"), work("own")]
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(work, ["block", "own"] * 2) == expected * 2
assert work("block") == expected[0]
"""
    run_python(script, repository, timeout=120, env=os.environ | {"PYTHONWARNINGS": "ignore::DeprecationWarning"})


def test_it_leaves_the_collector_the_allocator_the_signals_and_the_log_alone(repository):
    script = """
import ctypes, gc, logging, re, signal, sys, numpy, ffnserve, psutil
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
def is_mapped_apart():  # By default glibc maps so large a block by itself, and marks that in the word before it.
    return bool(ctypes.c_size_t.from_address(libc.malloc(31 << 20) - 8).value & 2)
def state():
    handlers = [signal.getsignal(number) for number in range(1, 32)]
    masks = dict(re.findall(r"Sig(Blk|Ign|Cgt):\\s+\\w{8}(\\w+)", open("/proc/self/status").read()))
    collector = gc.get_threshold(), gc.get_freeze_count(), gc.isenabled()
    log = list(logging.root.handlers), logging.root.level, logging.getLogger("ffnserve").level
    return handlers, masks, signal.set_wakeup_fd(-1), collector, log, is_mapped_apart()
before = state()
client = ffnserve.LocalClient(sys.argv[1], device="cpu")
for model in ("block", "own"):
    client.transform(model, numpy.ones((3000, 8)))
assert state() == before, (before, state())
assert not psutil.Process().net_connections() and "torch" not in sys.modules
"""
    run_python(script, repository)


def test_ctrl_c_ends_the_call_and_no_more_of_it_runs(repository, monkeypatch, pool, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with LocalClient(repository / "block", device="cpu", max_batch_tokens=16) as client:
        hold, service = Hold(monkeypatch), client._transport.open().service
        main = threading.main_thread().ident
        pool.submit(lambda: (until(lambda: hold.batches), signal.pthread_kill(main, signal.SIGINT)))
        with pytest.raises(KeyboardInterrupt):
            client.transform("block", rows(1000, 8))
        until(lambda: service.metrics.requests["block", "disconnected"] == 1)
        hold.release()
        assert client.transform("block", np.ones((2, 8))).shape == (2, 8)
        assert hold.batches == [(16,), (2,)]


def test_a_quick_call_that_comes_again_runs_on_its_callers_thread_and_keeps_every_check(
    repository, modules, monkeypatch
):
    threads, run, x = [], KernelProgram.run, rows(4, 8)

    def noted(*arguments, **named):
        threads.append(threading.current_thread())
        return run(*arguments, **named)

    monkeypatch.setattr(direct, "_QUICK_SECONDS", 10)
    with LocalClient(repository / "narrow") as client:
        monkeypatch.setattr(KernelProgram, "run", noted)
        for each in (x, x[::2], x.astype("f2"), x.astype("f2")):
            assert row_error(client.transform("narrow", each), computed(modules["narrow"], each.astype("f4"))) < 1e-3
        assert [thread is threading.current_thread() for thread in threads] == [False, True, False, True]
        assert np.array_equal(client.transform("narrow", x[:3]), client.transform("narrow", rows(9, 8))[:3])
        for bad, code in [
            (x * np.nan, "non_finite_input"),
            (np.sign(x) * np.float32(3e38), "non_finite_result"),
            (x[:, :4], "wrong_width"),
        ]:
            with pytest.raises(InvalidRequestError) as refusal:
                client.transform("narrow", bad)
            assert refusal.value.code == code
        with pytest.raises(ModelChangedError):
            client.transform("narrow", x, fingerprint="0" * 32)
