import os
from concurrent.futures import ThreadPoolExecutor

from ffnserve_server.core.settings import Settings
from tests import quick
from tests.support import command, computed, is_live_worker, row_error, rows, served, until, workers


def test_totals_are_shared_out_and_each_device_gets_a_worker():
    shares = Settings(device="cuda:2,5", threads=5, max_pending_bytes=100).shares()
    assert [(s.device, s.threads, s.max_pending_bytes) for s in shares] == [("cuda:2", 3, 50), ("cuda:5", 2, 50)]
    assert [share.device for share in Settings(device="cuda:0,1", workers=3).shares()] == ["cuda:0", "cuda:1", "cuda:0"]


def test_each_worker_answers_and_a_dead_one_is_replaced(repository, modules):
    def check(seed):
        x = rows(1 + seed, 8, seed=seed)
        assert row_error(server.transform("block", x), computed(modules["block"], x)) < 1e-5

    with served(repository / "block", "--workers", 2, command=quick.SERVE) as server, ThreadPoolExecutor(8) as pool:
        list(pool.map(check, range(100)))
        first, second = workers(server)
        first.kill()
        until(lambda: first not in workers(server))
        while "".join(server.log).count("INFO loaded") < 3:
            check(0)  # No request may reach the replacement before it has loaded.
        second.suspend()
        list(pool.map(check, range(20)))
        second.resume()
    assert server.process.returncode == 0
    assert not second.is_running()


def test_workers_do_not_outlive_their_supervisor(repository, tmp_path):
    with served(repository / "block", "--workers", 2, env={"TMPDIR": os.fspath(tmp_path)}) as server:
        children = workers(server)
        assert len(children) == 2
        server.process.kill()
        until(lambda: not any(map(is_live_worker, children)))


def test_a_failure_to_start_is_one_line(tmp_path):
    done = command("serve", tmp_path, "--workers", 2, "--port", 0)
    assert done.returncode == 1
    assert "there is no model in" in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
