"""The parts of the CUDA engine that need no card, real or not."""

import mmap
import re
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffnserve_ir.weight_formats import FORMATS
from ffnserve_server.core.validation import all_finite
from ffnserve_server.engine.cuda.advice import CAPABILITIES, idle_tensor_cores, missing_machine_code, unused_card
from ffnserve_server.engine.cuda.pinned import PinnedPool
from tests.cuda.stand_in import PROVIDER_LIBRARY

SLAB = 1 << 16


class Host:
    """Ordinary memory, standing for pinned."""

    def __init__(self, slabs):
        self.memory, self.pinned = np.zeros(slabs * SLAB, "uint8"), 0

    def pin(self, size):
        if self.pinned + size > len(self.memory):
            raise RuntimeError("no more")
        self.pinned += size
        return self.memory.ctypes.data + self.pinned - size

    def has(self, block):
        return np.shares_memory(block, self.memory)


@pytest.mark.parametrize(("burst", "later"), [(20_000, 1_000), (300, SLAB), (SLAB, 1)])
def test_after_a_burst_of_one_size_any_other_is_pinned(burst, later):
    host = Host(9)
    pool = PinnedPool(host.pin, SLAB, max_slabs=3)
    blocks = [pool.take(burst, may_grow=True) for _ in range(4 * SLAB // burst)]
    assert not host.has(blocks[-1])
    del blocks
    assert all(map(host.has, [pool.take(later, may_grow=False) for _ in range(3)]))
    assert host.pinned == 3 * SLAB


@given(st.lists(st.tuples(st.integers(1, SLAB // 2), st.integers(0, 9))))
def test_blocks_never_overlap_and_all_come_back(steps):
    host, kept = Host(2), {}
    pool = PinnedPool(host.pin, SLAB, max_slabs=2)
    for size, place in steps:
        kept[place] = pool.take(size, may_grow=True)[size // 2 :].data  # Any view keeps its block.
        np.asarray(kept[place])[:] = place
        assert all((np.asarray(view) == mark).all() for mark, view in kept.items())
    kept.clear()
    assert all(map(host.has, [pool.take(SLAB, may_grow=True) for _ in range(2)]))


def test_the_pool_grows_only_when_it_may_and_can(caplog):
    host = Host(1)
    pool = PinnedPool(host.pin, SLAB)
    assert not host.has(pool.take(1, may_grow=False))
    assert len(pool.take(SLAB + 1, may_grow=True)) == SLAB + 1
    assert not host.pinned
    assert [host.has(block) for block in [pool.take(SLAB, may_grow=True) for _ in range(3)]] == [True, False, False]
    assert caplog.text.count("no more memory can be pinned") == 1


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_every_16_bit_number_is_judged_as_numpy_judges_it(precision):
    values = np.arange(1 << 16, dtype="uint16").view(FORMATS[precision].dtype)
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(values)
    assert all_finite(values[finite])
    assert not any(all_finite(np.append(values[finite][::1000], value)) for value in values[~finite])


@pytest.mark.skipif(not PROVIDER_LIBRARY.exists(), reason="scripts/test fetches the GPU wheel on Linux x86_64 only")
def test_the_list_of_capabilities_is_the_wheels():
    """A fat binary starts with a magic number, and is a list of entries: machine code is of kind 2, and PTX of 1."""
    found = set()
    with PROVIDER_LIBRARY.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library:
        for place in [match.end() for match in re.finditer(rb"\x50\xed\x55\xba\x01\x00\x10\x00", library)]:
            place, end = place + 8, place + 8 + struct.unpack_from("<Q", library, place)[0]
            while place < end:
                kind, header_size, size, capability = struct.unpack_from("<H2xIQ12xI", library, place)
                found.add((kind, divmod(capability, 10)))
                place += header_size + size
    assert found == {(2, capability) for capability in CAPABILITIES}


def test_a_card_without_machine_code_is_named():
    assert not any(missing_machine_code("card", capability) for capability in (*CAPABILITIES, (8, 7), (12, 1)))
    assert all(missing_machine_code("card", capability) for capability in ((7, 0), (10, 3), (11, 0)))
    assert "NVIDIA B200 has compute capability 10.0" in missing_machine_code("NVIDIA B200", (10, 0))


def test_the_remedy_for_idle_tensor_cores_fits_the_card():
    assert "--tf32" in idle_tensor_cores("fp32", False, (9, 0))
    assert "multiplies in fp32" in idle_tensor_cores("int4", False, (9, 0))
    assert idle_tensor_cores("fp32", True, (7, 5)).endswith("export it with --precision fp16")
    assert not idle_tensor_cores("fp32", True, (8, 0))
    assert not idle_tensor_cores("fp16", False, (7, 5))


def test_a_card_is_noticed_however_far_it_is_installed(tmp_path, monkeypatch):
    def no_driver(name):
        raise OSError(name)

    def plug_in(slot, vendor, kind):
        (folder := tmp_path / "sys/bus/pci/devices" / slot).mkdir(parents=True)
        (folder / "vendor").write_text(f"{vendor}\n")
        (folder / "class").write_text(f"{kind}\n")

    monkeypatch.setattr("ctypes.CDLL", no_driver)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    plug_in("another-makers-card", "0x1002", "0x030000")
    plug_in("a-bridge", "0x10de", "0x060400")
    assert unused_card(tmp_path) is None
    plug_in("card", "0x10de", "0x030200")
    assert "--gpus" in unused_card(tmp_path)
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidia3").touch()
    assert "LD_LIBRARY_PATH" in unused_card(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert unused_card(tmp_path) is None
