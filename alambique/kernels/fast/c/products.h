// A small matrix product that keeps a tile of the result in registers.
#pragma once
#include "vectors.h"

#define ALIGNED __attribute__((aligned(64)))
#define TALL (LANES == 16 ? 8 : 6)  // rows of a tile, which is two vectors wide

// Element (i, j) is data[i · down + j · across].
typedef struct { const float *data; long down, across; } matrix;

INLINE void tile(const int rows, float *c, long c_down, matrix a, const float *b, long b_down, long k, int add) {
    vec left[TALL], right[TALL];
#pragma GCC unroll 8
    for (int i = 0; i < rows; i++) {
        left[i] = add ? AT(c + i * c_down) : splat(0);
        right[i] = add ? AT(c + i * c_down + LANES) : splat(0);
    }
    for (long j = 0; j < k; j++, b += b_down, a.data += a.across) {
        vec b_left = AT(b), b_right = AT(b + LANES);
#pragma GCC unroll 8
        for (int i = 0; i < rows; i++) {
            left[i] += a.data[i * a.down] * b_left;
            right[i] += a.data[i * a.down] * b_right;
        }
    }
#pragma GCC unroll 8
    for (int i = 0; i < rows; i++) AT(c + i * c_down) = left[i], AT(c + i * c_down + LANES) = right[i];
}

// c [m, n] = a [m, k] · b [k, n], added to c if `add`. Rows of c are `c_down` apart; m and n are multiples of 32.
static __attribute__((noinline)) void multiply(float *c, long c_down, matrix a, const float *b,
                                               long m, long n, long k, int add) {
    for (long i = 0, rows; i < m; i += rows) {
        rows = TALL == 6 && (m - i == 8 || m - i == 4) ? 4 : TALL;
        matrix part = {a.data + i * a.down, a.down, a.across};
        for (long j = 0; j < n; j += 2 * LANES)
            if (rows == TALL) tile(TALL, c + i * c_down + j, c_down, part, b + j, n, k, add);
            else tile(4, c + i * c_down + j, c_down, part, b + j, n, k, add);
    }
}
