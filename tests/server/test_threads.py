import os

import pytest

from ffnserve_server.engine import available_threads


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "200000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_threads_follow_the_quota_and_not_the_host(tmp_path, monkeypatch, files, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for name, text in (files | {"membership": "0::/pod/app"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_threads(tmp_path, tmp_path / "membership") == threads
