"""Builds empty NVIDIA libraries, on which the real CUDA provider loads and places nodes as on one sm_90 card.

"Device" memory is host memory, so copies work. No kernel runs: nothing follows about numbers or speed.
"""

import re
import subprocess

PRELUDE = """
#include <stdlib.h>
#include <string.h>
static long allocate(void **out, size_t size) { *out = calloc(1, size + 1); return *out ? 0 : 2; }
static long put(int *out, int value) { *out = value; return 0; }
"""
# Any function that is not here does nothing, and reports success.
WORKING = {
    "cudaMalloc|cudaMallocHost|cudaHostAlloc": "(void **out, size_t size) { return allocate(out, size); }",
    "cudaFree|cudaFreeHost": "(void *memory) { free(memory); return 0; }",
    "cudaMemcpy|cudaMemcpyAsync": "(void *to, void *from, size_t size) { memmove(to, from, size); return 0; }",
    "cudaGetDeviceCount": "(int *count) { return put(count, 1); }",
    "cudaGetDevice": "(int *index) { return put(index, 0); }",
    "cudaStreamIsCapturing": "(void *stream, int *status) { return put(status, 0); }",
    "cudaStreamCreateWithFlags": "(void **stream) { return allocate(stream, 8); }",
    "cudaMemGetInfo": "(size_t *spare, size_t *total) { *spare = *total = 16UL << 30; return 0; }",
    "cudaGetErrorString": '() { return (long)"stand-in failure"; }',
    # As 32-bit words: the warp size is 77, launch limits are 80 to 86, and the major version is 90.
    "cudaGetDeviceProperties": """(int *words) {
        memset(words, 0, 1008);
        for (int word = 80; word <= 86; word++) words[word] = 1024;
        words[77] = 32; words[90] = 9; return 0; }""",
}


def build(wheel, folder):
    provider = wheel / "onnxruntime/capi/libonnxruntime_providers_cuda.so"
    wanted = subprocess.check_output(["nm", "--dynamic", "--undefined-only", provider], text=True)
    libraries = {"libcuda.so.1": re.findall(r" (cu[A-Z]\w+)$", wanted, re.MULTILINE), "libcurand.so.10": []}
    for function, library in re.findall(r" (\w+)@(libcu\S+)", wanted):
        libraries.setdefault(library, []).append(function)
    for library, functions in libraries.items():
        source = PRELUDE
        for function in functions:
            body = next((body for names, body in WORKING.items() if re.fullmatch(names, function)), "() { return 0; }")
            source += f"long {function}{body}\n"
        versioned = [] if library == "libcuda.so.1" else ["-Wl,--default-symver"]
        compiler = ["gcc", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,{library}", *versioned]
        subprocess.run([*compiler, "-o", folder / library], input=source, text=True, check=True)
