// Round the factors of a product to 16-bit integers, and lay them out in the order that it reads them.
//
// Each run of DEPTH elements along the summed side is scaled to a length of NORM. By Cauchy-Schwarz no 32-bit sum can
// then overflow, and an element of typical size keeps 11 bits, against the 8 of bf16.
#pragma once
#include <immintrin.h>

#include "vectors.h"

#define DEPTH 256
#define PAIRS (DEPTH / 2)
#define WIDE (2 * LANES)
#define GROUP 128  // Runs that are packed at a time.
#define NORM 32000.0f
#define FLOOR 1e-30f  // This is added to a sum of squares, so that one that underflows cannot give too small a step.

// WIDE runs. Pair p of run r is pairs[p · WIDE + r] if they were columns, and pairs[r · PAIRS + p] if they were rows.
typedef struct { float step[WIDE]; int32_t pairs[PAIRS * WIDE]; } strip;
typedef mask ints;
typedef int32_t stored __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#if LANES == 16
INLINE ints nearest(vec x) { return (ints)_mm512_cvtps_epi32(x); }
INLINE vec root(vec x) { return _mm512_sqrt_ps(x); }
INLINE ints narrowed(ints a, ints b) {
    return (ints)_mm512_permutexvar_epi64((__m512i){0, 2, 4, 6, 1, 3, 5, 7}, _mm512_packs_epi32((__m512i)a, (__m512i)b));
}
#else
INLINE ints nearest(vec x) { return (ints)_mm256_cvtps_epi32(x); }
INLINE vec root(vec x) { return _mm256_sqrt_ps(x); }
INLINE ints narrowed(ints a, ints b) {
    return (ints)_mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)a, (__m256i)b), 0xd8);
}
#endif

// Packs `count` elements of each of the first `rows` rows of x, which are `down` apart. `count` is a multiple of 32.
// With `as_columns`, they are laid out as pack_columns would lay out the transpose.
INLINE void pack_rows(strip *own, array x, long down, long rows, long count, int as_columns) {
    float scales[WIDE];
    for (long row = 0; row < WIDE; row++) {
        array run = from(x, least(row, rows - 1) * down);
        vec even = {0}, odd = {0};
        for (long i = 0; i < count; i += WIDE) {
            vec first = load_whole(from(run, i)), second = load_whole(from(run, i + LANES));
            even += first * first, odd += second * second;
        }
        scales[row] = total(even + odd) + FLOOR;
    }
    EACH(j, WIDE) AT(scales + j) = 1 / (AT(own->step + j) = root(AT(scales + j)) / NORM);
    for (long row = 0; row < WIDE; row++) {
        array run = from(x, least(row, rows - 1) * down);
        int32_t apart[PAIRS], *pairs = as_columns ? apart : own->pairs + row * PAIRS;
        for (long i = 0; i < count; i += WIDE)
            *(stored *)(pairs + i / 2) = narrowed(nearest(load_whole(from(run, i)) * scales[row]),
                                                  nearest(load_whole(from(run, i + LANES)) * scales[row]));
        if (as_columns)
            for (long p = 0; p < count / 2; p++) own->pairs[p * WIDE + row] = apart[p];
    }
}

// Packs `count` elements of up to GROUP columns of x into strips that are `apart`. `width` is a multiple of 32.
INLINE void pack_columns(strip *first, long apart, array x, long down, long count, long width) {
    float scales[GROUP];
    EACH(j, width) AT(scales + j) = splat(FLOOR);
    for (long k = 0; k < count; k++)
        EACH(j, width) {
            vec value = load_whole(from(x, k * down + j));
            AT(scales + j) += value * value;
        }
    EACH(j, width) AT(scales + j) = 1 / (AT(first[j / WIDE * apart].step + j % WIDE) = root(AT(scales + j)) / NORM);
    for (long k = 0; k < count; k += 2, x = from(x, 2 * down))
        for (unsigned long j = 0; j < width; j += LANES) {
            words low = (words)nearest(load_whole(from(x, j)) * AT(scales + j)) & 0xffff, high = {0};
            if (k + 1 < count) high = (words)nearest(load_whole(from(x, down + j)) * AT(scales + j)) << 16;
            *(stored *)(first[j / WIDE * apart].pairs + k / 2 * WIDE + j % WIDE) = (ints)(low | high);
        }
}
