// Two fp32 products that oneDNN is slow at. For a weight's gradient it would first transpose one side, on one thread,
// and for a bf16 weight it would need a widened copy.
#include "products.h"

#define DEPTH 128  // rows summed in one visit to the result
#define PANEL 256  // columns of x kept packed at a time

// Copies 32 columns side by side: rows a power of two apart would all compete for the same lines of the cache.
INLINE void pack(float *packed, const float *source, long down, long rows) {
    for (long row = 0; row < rows; row++)
#pragma GCC unroll 8
        EACH(i, 32) AT(packed + row * 32 + i) = AT(source + row * down + i);
}

// d_weight [out, in] = d_out [rows, out]ᵀ · x [rows, in]; `out` and `in` are multiples of 32.
void weight_gradient(long threads, const float *d_out, const float *x, float *d_weight, long rows, long out, long in) {
#pragma omp parallel num_threads(threads)
    for (long left = 0; left < in; left += PANEL)
        for (long first = 0; first < rows; first += DEPTH) {
            float a[DEPTH * 32] ALIGNED, b[DEPTH * PANEL] ALIGNED;
            long width = least(PANEL, in - left), depth = least(DEPTH, rows - first);
            for (long j = 0; j < width; j += 32) pack(b + j * DEPTH, x + first * in + left + j, in, depth);
            // A static schedule gives a thread the same rows of the result every time, so no thread need wait.
#pragma omp for schedule(static) nowait
            for (long i = 0; i < out; i += 32) {
                pack(a, d_out + first * out + i, out, depth);
                for (long j = 0; j < width; j += 32)
                    multiply(d_weight + i * in + left + j, in, (matrix){a, 1, 32}, b + j * DEPTH, 32, 32, depth,
                             first > 0);
            }
        }
}

// y [rows, out] = x [rows, in] · wᵀ, for a bf16 w [out, in] that is widened in registers. `in` is a multiple of 32.
void few_rows(long threads, const float *x, const uint16_t *w, float *y, long rows, long out, long in) {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (long first = 0; first < out; first += 4)
        for (long row = 0; row < rows; row++) {
            vec sums[4] = {0};
            const uint16_t *own[4];
            for (int i = 0; i < 4; i++) own[i] = w + least(first + i, out - 1) * in;
            EACH(k, in) {
                __builtin_prefetch(own[3] + in + 4 * k), __builtin_prefetch(own[3] + in + 4 * k + 2 * LANES);
#pragma GCC unroll 4
                for (int i = 0; i < 4; i++) sums[i] += AT(x + row * in + k) * load_whole((array){(char *)(own[i] + k), 1});
            }
            for (int i = 0; i < least(4, out - first); i++) y[row * out + first + i] = total(sums[i]);
        }
}
