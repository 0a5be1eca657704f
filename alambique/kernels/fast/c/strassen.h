// Multiply 32 runs by 32 with seven products of quarters in place of eight (Strassen, 1969), in AVX2.
//
// Integers add exactly, and 32-bit sums that wrap on the way end right, so the result is that of four `square`s.
// Only a sum of two quarters can go wrong, by leaving 16 bits. That is noticed, and the caller then takes the squares.
#pragma once
#include "squares.h"

#define HALF (PAIRS / 2)
#define QUARTER (HALF * WIDE)

// One side's factors of the seven products. They are laid out as the strips were, with HALF pairs to a run.
typedef struct { int32_t pairs[7][QUARTER], exact, padding[31]; } factors;

#if LANES == 8
typedef int16_t shorts __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE shorts plus(shorts a, shorts b, shorts *lost) {
    shorts sum = (shorts)_mm256_adds_epi16((__m256i)a, (__m256i)b);
    *lost |= sum - a - b;
    return sum;
}

// Combines the quarters of two whole strips: p and q are the first one's halves, and r and s the second one's.
INLINE void combine(factors *to, const strip *first, const strip *second, const int by_rows, const int on_the_right) {
    shorts lost = {0};
    EACH(i, QUARTER) {
        long early = by_rows ? i + (i & -HALF) : i, late = early + (by_rows ? HALF : QUARTER);
        shorts p = *(shorts *)(first->pairs + early), q = *(shorts *)(first->pairs + late);
        shorts r = *(shorts *)(second->pairs + early), s = *(shorts *)(second->pairs + late);
#define FACTOR(n, left, right) *(shorts *)(to->pairs[n] + i) = on_the_right ? right : left
        FACTOR(0, plus(p, s, &lost), plus(p, s, &lost));
        FACTOR(1, plus(r, s, &lost), p);
        FACTOR(2, p, plus(r, -s, &lost));
        FACTOR(3, s, plus(q, -p, &lost));
        FACTOR(4, plus(p, q, &lost), s);
        FACTOR(5, plus(r, -p, &lost), plus(p, r, &lost));
        FACTOR(6, plus(q, -s, &lost), plus(q, s, &lost));
    }
    to->exact = _mm256_testz_si256((__m256i)lost, (__m256i)lost);
}

INLINE void quarter_tile(const int rows, const int top, const int by_rows, words (*c)[2], const int32_t *a,
                         const int32_t *b, const int32_t *ahead) {
    const long down = by_rows ? HALF : 1, across = by_rows ? 1 : WIDE;
    ints left[8], right[8];
    sum_tile(rows, left, right, a + top * down, down, across, b, HALF, 1, ahead);
    ROWS(i) AT(c[top + i]) = (vec)left[i], AT(c[top + i] + 1) = (vec)right[i];
}

// Both sides' factors together overflow the first cache, so each product fetches those of the next one.
INLINE void seven_products(const int by_rows, words (*m)[WIDE][2], const factors *a, const factors *b,
                           const int32_t *later) {
    for (int n = 0; n < 7; n++) {
        quarter_tile(6, 0, by_rows, m[n], a->pairs[n], b->pairs[n], n < 6 ? b->pairs[n + 1] : b[1].pairs[0]);
        quarter_tile(6, 6, by_rows, m[n], a->pairs[n], b->pairs[n], a->pairs[(n + 1) % 7]);
        quarter_tile(4, 12, by_rows, m[n], a->pairs[n], b->pairs[n], later);
    }
}

// As `square` for c [32, 32], from strips a and b and their factors. Each side's next 16 runs are `blocks` further on.
// The quarter at `later` is fetched meanwhile.
static __attribute__((noinline)) void strassen(int by_rows, float *c, long c_down, const strip *a, const strip *b,
                                               const factors *of_a, const factors *of_b, long blocks, int add,
                                               const int32_t *later) {
    words m[7][WIDE][2];
    if (by_rows) seven_products(1, m, of_a, of_b, later);
    else seven_products(0, m, of_a, of_b, later);
    for (int i = 0; i < WIDE; i++)
        for (int j = 0; j < 2; j++) {
#define M(n) m[n][i][j]
#define CORNER(y, x, sums)                                                                              \
    put_scaled(c + (y * WIDE + i) * c_down + x * WIDE + j * LANES, (ints)(sums), a[y * blocks].step[i], \
               b[x * blocks].step + j * LANES, add)
            CORNER(0, 0, M(0) + M(3) - M(4) + M(6));
            CORNER(0, 1, M(2) + M(4));
            CORNER(1, 0, M(1) + M(3));
            CORNER(1, 1, M(0) - M(1) + M(2) + M(5));
        }
}
#endif
