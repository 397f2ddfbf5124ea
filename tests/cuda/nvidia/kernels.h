// cuBLAS's products, and onnxruntime's casts between float types, are computed on the host. No other kernel runs.
#include <cstdint>

enum Type { FP32 = 0, FP16 = 2, BF16 = 14 };  // These are cuBLAS's numbers.
inline size_t bytes(int type, long count) { return count * (type == FP32 ? 4 : 2); }

inline float load(const void *array, int type, long index) {
    if (type == FP32) return ((const float *)array)[index];
    if (type == FP16) return ((const _Float16 *)array)[index];
    return __builtin_bit_cast(float, uint32_t(((const uint16_t *)array)[index]) << 16);
}

inline void store(void *array, int type, long index, float value) {
    uint32_t bits = __builtin_bit_cast(uint32_t, value);
    if (type == FP32) ((float *)array)[index] = value;
    if (type == FP16) ((_Float16 *)array)[index] = value;
    if (type == BF16) ((uint16_t *)array)[index] = value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// A batch of matrices in column-major order, as cuBLAS has them.
struct Matrices {
    void *data; int type, leading; long stride; bool transposed = false;
    long at(int matrix, long row, long column) const {
        return matrix * stride + (transposed ? column + row * leading : row + column * leading);
    }
    void check(int count, int rows, int columns) const {
        check_on_device(data, bytes(type, at(count - 1, rows - 1, columns - 1) + 1));
    }
};
struct Handle { void *stream = nullptr; };

inline int multiply(Handle *handle, int count, int m, int n, int k, float alpha, Matrices a, Matrices b, float beta, Matrices c) {
    LOCKED;
    counter("launches")++;
    a.check(count, m, k), b.check(count, k, n), c.check(count, m, n);
    if (counter("skip arithmetic")) return enqueue(handle->stream, nullptr);
    return enqueue(handle->stream, [=] {
        for (int matrix = 0; matrix < count; matrix++)
            for (int column = 0; column < n; column++)
                for (int row = 0; row < m; row++) {
                    float sum = 0;
                    for (int inner = 0; inner < k; inner++)
                        sum += load(a.data, a.type, a.at(matrix, row, inner)) * load(b.data, b.type, b.at(matrix, inner, column));
                    long place = c.at(matrix, row, column);
                    store(c.data, c.type, place, alpha * sum + (beta ? beta * load(c.data, c.type, place) : 0));
                }
    });
}

inline std::map<void *, const char *> &kernel_names() { static auto *names = new std::map<void *, const char *>; return *names; }

// The types of a cast, as they stand in the mangled name of its kernel.
const struct { const char *name; int from, to; } CASTS[] = {
    {"_UnaryElementWiseI6__halffNS0_7OP_Cast", FP16, FP32},
    {"_UnaryElementWiseIf6__halfNS0_7OP_Cast", FP32, FP16},
    {"_UnaryElementWiseINS_8BFloat16EfNS0_7OP_Cast", BF16, FP32},
    {"_UnaryElementWiseIfNS_8BFloat16ENS0_7OP_Cast", FP32, BF16},
};
struct Dimensions { unsigned x, y, z; };
struct Configuration { Dimensions grid, block; void *stream; };
static thread_local Configuration configured;

inline bool is_valid(Dimensions grid, Dimensions block) {
    size_t threads = size_t(block.x) * block.y * block.z;
    return grid.x && grid.y && grid.z && grid.x < 1u << 31 && std::max(grid.y, grid.z) < 1 << 16 && threads && threads <= 1024;
}

extern "C" {
int cublasCreate_v2(Handle **out) { LOCKED; counter("handles")++; return put(out, new Handle); }
int cublasLtCreate(Handle **out) { return cublasCreate_v2(out); }
int cublasSetStream_v2(Handle *handle, void *stream) { return put(&handle->stream, stream); }
int cublasGemmStridedBatchedEx(Handle *handle, int turn_a, int turn_b, int m, int n, int k, float *alpha,
                               void *a, int type_a, int lda, long stride_a, void *b, int type_b, int ldb, long stride_b,
                               float *beta, void *c, int type_c, int ldc, long stride_c, int count) {
    return multiply(handle, count, m, n, k, *alpha, {a, type_a, lda, stride_a, turn_a != 0},
                    {b, type_b, ldb, stride_b, turn_b != 0}, *beta, {c, type_c, ldc, stride_c});
}
int cublasGemmEx(Handle *handle, int turn_a, int turn_b, int m, int n, int k, float *alpha, void *a, int type_a, int lda,
                 void *b, int type_b, int ldb, float *beta, void *c, int type_c, int ldc) {
    return cublasGemmStridedBatchedEx(handle, turn_a, turn_b, m, n, k, alpha, a, type_a, lda, 0, b, type_b, ldb, 0,
                                      beta, c, type_c, ldc, 0, 1);
}
int cublasSgemmStridedBatched(Handle *handle, int turn_a, int turn_b, int m, int n, int k, float *alpha, void *a, int lda,
                              long stride_a, void *b, int ldb, long stride_b, float *beta, void *c, int ldc, long stride_c,
                              int count) {
    return cublasGemmStridedBatchedEx(handle, turn_a, turn_b, m, n, k, alpha, a, FP32, lda, stride_a, b, FP32, ldb,
                                      stride_b, beta, c, FP32, ldc, stride_c, count);
}
int cublasSgemm_v2(Handle *handle, int turn_a, int turn_b, int m, int n, int k, float *alpha, void *a, int lda, void *b,
                   int ldb, float *beta, void *c, int ldc) {
    return cublasGemmEx(handle, turn_a, turn_b, m, n, k, alpha, a, FP32, lda, b, FP32, ldb, beta, c, FP32, ldc);
}

// Code that nvcc has compiled launches its kernels through these.
void __cudaRegisterFunction(void *, void *kernel, char *, const char *name) { LOCKED; kernel_names()[kernel] = name; }
int __cudaGetKernel(void **out, void *kernel) { return put(out, kernel); }
int __cudaPushCallConfiguration(Dimensions grid, Dimensions block, size_t, void *stream) {
    return put(&configured, {grid, block, stream});
}
int __cudaPopCallConfiguration(Dimensions *grid, Dimensions *block, size_t *, void **stream) {
    *grid = configured.grid, *block = configured.block;
    return put(stream, configured.stream);
}
int __cudaLaunchKernel(void *kernel, Dimensions grid, Dimensions block, void **arguments, size_t, void *stream) {
    LOCKED;
    counter("launches")++;
    const char *name = kernel_names()[kernel];
    if (!is_valid(grid, block)) fprintf(stderr, "stand-in: a card would refuse this launch of %s\n", name), abort();
    if (capability() / 10 == 10) return SUCCESS;  // The wheel has no code for such a card.
    for (auto cast : CASTS)
        if (name && strstr(name, cast.name) && !counter("skip arithmetic")) {
            void *from = *(void **)arguments[0], *to = *(void **)arguments[1];
            int count = *(int *)arguments[3];
            check_on_device(from, bytes(cast.from, count)), check_on_device(to, bytes(cast.to, count));
            return enqueue(stream, [=] {
                for (int index = 0; index < count; index++) store(to, cast.to, index, load(from, cast.from, index));
            });
        }
    return enqueue(stream, nullptr);
}
}
