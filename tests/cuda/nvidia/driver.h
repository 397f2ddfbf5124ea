// The driver, which cuda-bindings asks for each function by name.
#include <dlfcn.h>

inline int capability() { return setting("STAND_IN_CAPABILITY", 90); }

extern "C" {
int cuGetProcAddress_v2(const char *name, void **out, int, long, int *) {
    *out = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
    return SUCCESS;
}
int cuDriverGetVersion(int *version) { return put(version, 13000); }
int cuDeviceGetCount(int *count) { return put(count, 1); }
int cuDeviceGet(int *device, int index) { return put(device, index); }
int cuDeviceGetName(char *name, int size, int) { snprintf(name, size, "Stand-in card"); return SUCCESS; }
int cuDeviceGetAttribute(int *value, int attribute, int) {
    return put(value, attribute == 75 ? capability() / 10 : capability() % 10);
}
int cuDevicePrimaryCtxRetain(void **context, int) { return put(context, (void *)&card()); }

// As with the real driver, a thread that has not chosen a context is refused.
static thread_local void *current_context, *outer_context;
#define IN_CONTEXT(call) (current_context ? call : 201)
int cuCtxSetCurrent(void *context) { return put(&current_context, context); }
int cuCtxGetCurrent(void **context) { return put(context, current_context); }
int cuCtxPushCurrent(void *context) { outer_context = current_context; return cuCtxSetCurrent(context); }
int cuCtxPopCurrent(void **context) { *context = current_context; return cuCtxSetCurrent(outer_context); }
int cuMemGetInfo(size_t *spare, size_t *total) {
    LOCKED;
    *total = total_bytes();
    *spare = *total - counter("device bytes");
    return IN_CONTEXT(health());
}
int cuMemAlloc(void **out, size_t size) { return IN_CONTEXT(allocate(out, size, DEVICE)); }
int cuMemAllocHost(void **out, size_t size) { return IN_CONTEXT(allocate(out, size, PINNED)); }
int cuMemFree(void *address) { return IN_CONTEXT(release(address) ?: health()); }
int cuMemcpyHtoDAsync(void *to, void *from, size_t size, void *stream) {
    check_on_device(to, size);
    return IN_CONTEXT(copy(to, from, size, stream));
}
int cuMemcpyDtoHAsync(void *to, void *from, size_t size, void *stream) {
    check_on_device(from, size);
    return IN_CONTEXT(copy(to, from, size, stream));
}
int cuStreamCreate(void **out, int flags) { return IN_CONTEXT(create_stream(out, flags)); }
int cuStreamWaitEvent(void *stream, Mark *event, int) { return enqueue(stream, nullptr, *event); }
int cuEventCreate(Mark **out, int) { return IN_CONTEXT(create_event(out)); }
int cuEventRecord(Mark *event, void *stream) { return record(event, stream); }
int cuEventSynchronize(Mark *event) { return synchronize(*event); }

// These two are for the tests.
long stand_in_count(const char *name) { LOCKED; return counter(name); }
void stand_in_set(const char *name, long value) { LOCKED; counter(name) = value; }
}

__attribute__((destructor)) static void report() {
    if (getenv("STAND_IN_REPORT"))
        for (auto &[name, value] : card().counters) fprintf(stderr, "stand-in: %s: %ld\n", name.c_str(), value);
}
