"""What the generator needs to know of a CPU."""

from typing import NamedTuple, Self

import numpy as np
from llvmlite import binding

# On ARM, LLVM may list only the features that are present.
_ARM_OPTIONS = ("sve", "sme", "dotprod")


class Target(NamedTuple):
    triple: str
    cpu: str
    features: frozenset[str]
    # A CPU's name turns on all of that model's features, and a hypervisor or the system may have turned some off.
    absent: frozenset[str] = frozenset()

    @classmethod
    def host(cls) -> Self:
        triple, reported = binding.get_process_triple(), binding.get_host_cpu_features()
        features = frozenset(name for name, present in reported.items() if present)
        # LLVM does not report ARM's dot product, and NumPy does.
        simd = np.show_config("dicts")["SIMD Extensions"]
        features |= {"dotprod"} if "ASIMDDP" in (*simd.get("baseline", ()), *simd.get("found", ())) else set()
        optional = set(reported) if triple.startswith("x86_64") else {*reported, *_ARM_OPTIONS}
        return cls(triple, binding.get_host_cpu_name(), features, frozenset(optional - features))

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def sums_bytes(self) -> bool:
        """Whether one instruction adds four bytes' products to each 32-bit lane."""
        return {16: "avx512vnni", 8: "avxvnni", 4: "dotprod"}[self.lanes] in self.features

    @property
    def lanes(self) -> int:
        """The float32 values in a vector register: 16 with AVX-512, 8 with AVX2, and 4 with NEON or SSE2."""
        if {"avx512f", "avx512bw", "avx512vl"} <= self.features:
            return 16
        return 8 if "avx2" in self.features else 4

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and self.lanes < 16 else 32

    @property
    def converts_fp16(self) -> bool:
        return "f16c" in self.features or self.is_arm
