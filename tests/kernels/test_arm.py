"""The kernels on an emulated Neoverse N1, against this host's. qemu does not reorder memory as an ARM core may."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from platformdirs import user_cache_path
from torch import nn

from ffnserve_export import export
from ffnserve_export.exporter import export_checkpoint
from ffnserve_ir.weight_formats import FORMATS
from ffnserve_models import GMLP, Block, FeedForward, MixtureOfExperts, Routing
from ffnserve_models.readers.sources.files import Files
from ffnserve_server.engine import row_errors
from tests.kernels.test_quantised import FORMS, with_codes
from tests.support import ROOT, Function, randomised

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

CACHE = user_cache_path("ffnserve-tests")  # This is found before the tests are given an empty cache.
WHEELS = [f"{name}=={version(name)}" for name in ("llvmlite", "ml_dtypes", "numpy", "onnx", "onnxruntime", "pydantic")]
ANSWERS = Path(__file__).with_name("arm_answers.py")
# LLVM reads an ARM CPU's features from this file, and qemu would show it the host's.
CPUINFO = """processor\t: 0
Features\t: fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x3
CPU part\t: 0xd0c
"""
# apt takes the system's sources, and writes only in our folder. It believes that nothing is installed.
APT_CONFIGURATION = """
#clear APT::Architectures;
#clear APT::Update;
APT {{ Architecture "arm64"; Architectures {{ "arm64"; "amd64"; }}; Install-Recommends "false"; }};
Dir {{ State "{folder}"; State::status "{folder}/status"; Cache "{folder}"; Log "{folder}"; }};
"""


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def unpack_debian(root):
    folder = root / "apt"
    for part in ("lists", "archives"):
        (folder / part / "partial").mkdir(parents=True)
    (folder / "status").touch()
    (folder / "apt.conf").write_text(APT_CONFIGURATION.format(folder=folder))
    apt, archives = ["apt-get", "--config-file", folder / "apt.conf", "--yes"], folder / "archives"
    subprocess.run([*apt, "update"], capture_output=True)  # A source that we do not need may fail.
    for request in (["download", "qemu-user-static:amd64"], ["install", "--download-only", "python3", "libstdc++6"]):
        done = subprocess.run([*apt, *request], cwd=archives, capture_output=True, text=True)
        if done.returncode:
            pytest.skip(f"apt cannot fetch qemu and Python for arm64: {done.stderr.strip()}")
    for package in archives.glob("*.deb"):
        output_of("dpkg-deb", "--extract", package, root)
    shutil.rmtree(folder)
    if not (root / "lib").exists():  # Newer releases leave this link to a package that we do not fetch.
        (root / "lib").symlink_to("usr/lib")


@pytest.fixture(scope="module")
def arm_python():
    """The command that starts it, and its variables. It is set up once for each set of wheels."""
    if platform.machine() != "x86_64" or not (shutil.which("apt-get") and shutil.which("dpkg-deb")):
        pytest.skip("qemu and Python for arm64 are fetched with apt, on Debian for x86_64")
    root = CACHE / f"arm64-{hashlib.sha256(str(WHEELS).encode()).hexdigest()[:12]}"
    python, cpuinfo = root / "usr/bin/python3", root / "proc/cpuinfo"
    if not cpuinfo.exists():  # It is written last.
        shutil.rmtree(root, ignore_errors=True)
        unpack_debian(root)
        wanted = ["--python-version", python.resolve().name.removeprefix("python"), "--only-binary", ":all:"]
        wanted += [f"--platform=manylinux{tag}_aarch64" for tag in ("2014", "_2_27", "_2_28", "_2_34")]
        output_of(sys.executable, "-m", "pip", "install", "--no-compile", "--target", root / "wheels", *wanted, *WHEELS)
        cpuinfo.parent.mkdir(exist_ok=True)
        cpuinfo.write_text(CPUINFO)
    variables = {"PYTHONPATH": f"{root}/wheels:{ROOT}/ir:{ROOT}/server:{ROOT}", "PYTHONHOME": str(root / "usr")}
    return [root / "usr/bin/qemu-aarch64-static", "-L", root, "-cpu", "neoverse-n1", python], os.environ | variables


def export_every_kind(repository):
    rule = Routing("sigmoid", choice_bias=True, groups=2, group_best=2)
    activations = [nn.GELU(), nn.GELU("tanh"), nn.Tanh(), nn.ELU(0.5), nn.Mish(), nn.Hardswish(), nn.Softsign()]
    modules = {
        "mixture": Block(MixtureOfExperts(70, 33, 6, 2, routing=rule, d_shared=20), "rms"),
        "gmlp": GMLP(70, 66, 19, depth=1, causal=True),
        "amlp": GMLP(70, 66, 19, depth=1, attention_dim=5),
        "lifted": Function(
            lambda inner, x: inner[1](sum(activation(inner[0](x)) for activation in inner[2:])).softmax(-1),
            nn.ModuleList([nn.Linear(70, 37), nn.LayerNorm(37), *activations]),
        ),
    }
    for name, module in modules.items():
        export(randomised(module), repository / name, d_in=70)
    for precision in FORMATS:
        block = randomised(Block(FeedForward(70, 133, "swiglu"), "rms"))
        export(block, repository / precision, precision=precision)
    for name, form in FORMS.items():
        export(with_codes(FeedForward(300, 133, "swiglu"), form), repository / f"codes-{name.replace(' ', '-')}")
    for name in ("top-k", "scope"):
        export_checkpoint(Files(str(ROOT / "tests/export/sparse_coders"), name), repository / name)


def test_every_kind_of_layer_gives_this_hosts_answers_on_arm(arm_python, tmp_path):
    (command, variables), repository = arm_python, tmp_path / "repository"
    export_every_kind(repository)
    output_of(sys.executable, ANSWERS, repository, tmp_path / "host.npz")
    target = output_of(*command, ANSWERS, repository, tmp_path / "arm.npz", env=variables)
    assert target.split() == ["aarch64-unknown-linux-gnu", "neoverse-n1", "True"]
    with np.load(tmp_path / "host.npz") as host, np.load(tmp_path / "arm.npz") as arm:
        assert host.files == arm.files
        errors = {key: row_errors(arm[key], host[key]).max() for key in host}
    assert not {key: error for key, error in errors.items() if error > (0 if key.endswith("indices") else 1e-5)}
    print(
        f"{sum(not error for error in errors.values())} of {len(errors)} are equal; {max(errors.values()):.1e} at most"
    )
