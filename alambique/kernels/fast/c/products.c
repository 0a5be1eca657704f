// The product that gives a linear layer's weight gradient. oneDNN would first transpose one side, on one thread.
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
