// The runtime, as onnxruntime uses it.
#include <climits>

extern "C" {
int cudaGetDeviceCount(int *count) { return put(count, 1); }
int cudaGetDevice(int *index) { return put(index, 0); }
const char *cudaGetErrorString(int status) { return status == OUT_OF_MEMORY ? "out of memory" : "stand-in failure"; }
// As 32-bit words, the warp size is at 77, the launch limits are at 80 to 86, and the capability is at 90 and 91.
int cudaGetDeviceProperties(int *words) {
    memset(words, 0, 1008);
    for (int word = 80; word <= 86; word++) words[word] = 1024;
    words[83] = INT_MAX, words[84] = words[85] = 65535;
    words[77] = 32, words[90] = capability() / 10, words[91] = capability() % 10;
    return SUCCESS;
}
// cub asks which architecture its kernels were compiled for. As 32-bit words, the answer is at 8 and 9.
int cudaFuncGetAttributes(int *words, void *) { words[8] = words[9] = capability(); return SUCCESS; }
int cudaDeviceGetAttribute(int *value, int attribute, int) {
    return put(value, attribute == 75 ? capability() / 10 : attribute == 76 ? capability() % 10 : 1024);
}
int cudaMemGetInfo(size_t *spare, size_t *total) { *spare = *total = total_bytes(); return SUCCESS; }
int cudaMalloc(void **out, size_t size) { return allocate(out, size, DEVICE); }
int cudaMallocHost(void **out, size_t size) { return allocate(out, size, PINNED); }
int cudaHostAlloc(void **out, size_t size, int) { return allocate(out, size, PINNED); }
int cudaFree(void *address) { return release(address); }
int cudaFreeHost(void *address) { return release(address); }

// No kernel counts each expert's rows here. On its way to the host, that count shares `pairs` among the `busy experts`.
int cudaMemcpyAsync(void *to, void *from, size_t size, int, void *stream) {
    LOCKED;
    long experts = counter("experts"), busy = counter("busy experts"), pairs = counter("pairs");
    if (experts && size == 8 * experts && side_of(from, size) == DEVICE && side_of(to, size) != DEVICE) {
        counter("copies of counts")++;
        enqueue(stream, [=] {
            for (long expert = 0; expert < experts; expert++)
                ((long *)from)[expert] = expert < busy ? (pairs + expert) / busy : 0;
        });
    }
    return copy(to, from, size, stream);
}
// Even this may return before the bytes are on the card, unless they come from pinned memory.
int cudaMemcpy(void *to, void *from, size_t size, int) {
    LOCKED;
    counter("blocking copies")++;
    copy(to, from, size, nullptr);
    if (side_of(from, size) == PINNED || side_of(to, size) == PINNED) run_until(end_of(nullptr));
    return health();
}
int cudaMemsetAsync(void *to, int value, size_t size, void *stream) {
    return enqueue(stream, [=] { memset(to, value, size); });
}

int cudaStreamCreateWithFlags(void **out, int flags) { return create_stream(out, flags); }
int cudaStreamIsCapturing(void *, int *status) { return put(status, 0); }
int cudaStreamSynchronize(void *stream) {
    Mark end;
    record(&end, stream);
    return synchronize(end);
}
int cudaDeviceSynchronize() { LOCKED; counter("synchronisations")++; return run_everything(); }
int cudaStreamWaitEvent(void *stream, Mark *event, int) { return enqueue(stream, nullptr, *event); }
int cudaEventCreateWithFlags(Mark **out, int) { return create_event(out); }
int cudaEventRecord(Mark *event, void *stream) { return record(event, stream); }
int cudaEventSynchronize(Mark *event) { return synchronize(*event); }
int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *argument) {
    return enqueue(stream, [=] { function(argument); });
}
}
