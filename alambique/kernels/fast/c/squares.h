// Multiply two strips, a tile of the result at a time.
#pragma once
#include "strips.h"

// This is assembly, because a compiler would reorder the sums and then run out of registers.
INLINE void add_pairs(ints *left, ints *right, ints a, ints b_left, ints b_right) {
#ifdef __AVX512VNNI__
    __asm__("vpdpwssd %3, %2, %0\n\tvpdpwssd %4, %2, %1" : "+&v"(*left), "+v"(*right) : "v"(a), "v"(b_left), "v"(b_right));
#else
    ints products;
    __asm__("vpmaddwd %4, %3, %2\n\tvpaddd %2, %0, %0\n\tvpmaddwd %5, %3, %3\n\tvpaddd %3, %1, %1"
            : "+v"(*left), "+v"(*right), "=&v"(products), "+&v"(a) : "v"(b_left), "v"(b_right));
#endif
}

#define ROWS(i) _Pragma("GCC unroll 8") for (int i = 0; i < rows; i++)

// Sums products of `rows` runs of a and WIDE runs of b. Pair p of a's run r is a[r · down + p · across].
// If it `fetches`, it also loads one cache line from `ahead` for each pair.
INLINE void sum_tile(const int rows, ints *left, ints *right, const int32_t *a, const long down, const long across,
                     const int32_t *b, long pairs, const int fetches, const int32_t *ahead) {
    ROWS(i) left[i] = right[i] = (ints){0};
    for (; pairs > 0; pairs--, a += across, b += WIDE) {
        if (fetches) __builtin_prefetch(ahead), ahead += 16;
        ints b_left = *(const stored *)b, b_right = *(const stored *)(b + LANES);
        ROWS(i) add_pairs(left + i, right + i, a[i * down] + (ints){0}, b_left, b_right);
    }
}

INLINE void put_scaled(float *c, ints sums, float a_step, const float *b_steps, int add) {
    vec scaled = __builtin_convertvector(sums, vec) * AT(b_steps) * a_step;
    __asm__("" : "+v"(scaled));  // Otherwise the compiler fuses the addition in some callers, which then round apart.
    if (add) scaled += AT(c);
    AT(c) = scaled;
}

INLINE void tile(const int rows, const int top, const int by_rows, float *c, long c_down, const strip *a,
                 const strip *b, long pairs, int add) {
    const long down = by_rows ? PAIRS : 1, across = by_rows ? 1 : WIDE;
    ints left[8], right[8];
    sum_tile(rows, left, right, a->pairs + top * down, down, across, b->pairs, pairs, 0, 0);
    ROWS(i) {
        put_scaled(c + (top + i) * c_down, left[i], a->step[top + i], b->step, add);
        put_scaled(c + (top + i) * c_down + LANES, right[i], a->step[top + i], b->step + LANES, add);
    }
}

INLINE void tiles(const int by_rows, float *c, long c_down, const strip *a, const strip *b, long pairs, int add) {
#if LANES == 16
    for (int top = 0; top < WIDE; top += 8) tile(8, top, by_rows, c, c_down, a, b, pairs, add);
#else
    for (int top = 0; top < 12; top += 6) tile(6, top, by_rows, c, c_down, a, b, pairs, add);
    tile(4, 12, by_rows, c, c_down, a, b, pairs, add);
#endif
}

// Writes the product of two strips to c [WIDE, WIDE], or adds it if `add`. `by_rows` says how `a` was packed.
static __attribute__((noinline)) void square(int by_rows, float *c, long c_down, const strip *a, const strip *b,
                                             long pairs, int add) {
    if (by_rows) tiles(1, c, c_down, a, b, pairs, add);
    else tiles(0, c, c_down, a, b, pairs, add);
}
