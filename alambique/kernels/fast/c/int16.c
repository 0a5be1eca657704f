// Matrix products in 16-bit integers, which x86 multiplies and adds in pairs: twice the work of an fp32 instruction.
#ifdef __AVX2__
#include "strassen.h"

#define BAND 512  // Columns of the result that are summed at a time.
#define WEIGHT_BAND 256  // Rows that a packed block of a frozen weight serves.

// From x [rows, depth], writes strips [ceil(rows / WIDE), ceil(depth / DEPTH)].
void int16_rows(long threads, const float *x, strip *strips, long rows, long depth, long as_columns) {
    long blocks = round_up(depth, DEPTH) / DEPTH;
#pragma omp parallel for num_threads(threads)
    for (long top = 0; top < rows; top += WIDE)
        for (long block = 0; block < blocks; block++)
            pack_rows(strips + top / WIDE * blocks + block, floats(x + top * depth + block * DEPTH), depth, rows - top,
                      least(DEPTH, depth - block * DEPTH), as_columns);
}

// From x [depth, columns], writes strips [columns / WIDE, ceil(depth / DEPTH)].
static void int16_columns(long threads, const float *x, strip *strips, long depth, long columns) {
    long blocks = round_up(depth, DEPTH) / DEPTH;
#pragma omp parallel for num_threads(threads) collapse(2)
    for (long block = 0; block < blocks; block++)
        for (long left = 0; left < columns; left += GROUP)
            pack_columns(strips + left / WIDE * blocks + block, blocks, floats(x + block * DEPTH * columns + left),
                         columns, least(DEPTH, depth - block * DEPTH), least(GROUP, columns - left));
}

// c [rows, columns] = a · b, where b is laid out as columns. Of a `symmetric` result, one half is copied from the other.
// `of_b` has the factors [depth / DEPTH, columns / 32] of b, or is null where Strassen's products would not pay.
typedef struct {
    const strip *a, *b;
    const factors *of_b;
    float *c;
    long by_rows, rows, columns, depth, symmetric;
} product;

// Writes the 32 rows from `top` and the BAND columns from `left`.
static void band(product p, long top, long left) {
    // Sums are kept here, because rows of c that are a power of two apart compete for the same cache lines.
    float sums[32][BAND + 16] __attribute__((aligned(64)));
    long blocks = round_up(p.depth, DEPTH) / DEPTH, tall = least(32, p.rows - top);
    long start = p.symmetric && top > left ? top - left : 0, width = least(BAND, p.columns - left);
    for (long block = 0; block < blocks && start < width; block++) {
        const strip *a = p.a + top / WIDE * blocks + block;
        long count = least(DEPTH, p.depth - block * DEPTH);
#if LANES == 8
        factors of_a __attribute__((aligned(64)));
        if (!p.of_b || tall < 32 || count < DEPTH) of_a.exact = 0;
        else if (p.by_rows) combine(&of_a, a, a + blocks, 1, 0);
        else combine(&of_a, a, a + blocks, 0, 0);
#endif
        for (long j = start; j < width; j += 32) {
            const strip *b = p.b + (left + j) / WIDE * blocks + block;
#if LANES == 8
            const factors *of_b = of_a.exact ? p.of_b + block * (p.columns / 32) + (left + j) / 32 : 0;
            if (of_b && of_b->exact) {
                const int32_t *of_next_block = a[1 + (j / 64 & 1) * blocks].pairs + (j / 32 & 1) * QUARTER;
                strassen(p.by_rows, sums[0] + j, BAND + 16, a, b, &of_a, of_b, blocks, block, of_next_block);
                continue;
            }
#endif
            for (long k = 0; k < 32; k += WIDE, b += blocks)
                for (long i = 0; i < tall; i += WIDE)
                    square(p.by_rows, sums[i] + j + k, BAND + 16, a + i / WIDE * blocks, b, (count + 1) / 2, block);
        }
    }
    for (long i = 0; i < tall; i++)
        for (long j = start; j < width; j += LANES) AT(p.c + (top + i) * p.columns + left + j) = AT(sums[i] + j);
    for (long j = start; p.symmetric && j < width; j++)
        for (long i = 0; i < 32; i++) p.c[(left + j) * p.columns + top + i] = sums[i][j];
}

static void all_bands(long threads, product p) {
    if (p.by_rows && !p.symmetric && p.rows >= 8 * WIDE * threads) {
        // A thread takes the rows that it packed, and that the next kernel gives it, so they stay in its own cache.
#pragma omp parallel num_threads(threads)
        for (long left = 0; left < p.columns; left += BAND)
#pragma omp for schedule(static) nowait
            for (long top = 0; top < p.rows; top += 32) band(p, top, left);
        return;
    }
#pragma omp parallel for num_threads(threads) schedule(dynamic) collapse(2)
    for (long left = 0; left < p.columns; left += BAND)
        for (long top = 0; top < p.rows; top += 32) band(p, top, left);
}

// Packs both sides into `scratch` and multiplies them.
static void multiply(long threads, const float *a, const float *b, float *c, strip *scratch, factors *of_b, long rows,
                     long columns, long depth, long a_by_rows, long b_by_rows, long symmetric) {
    long blocks = round_up(depth, DEPTH) / DEPTH;
    strip *right = scratch + round_up(rows, 32) / WIDE * blocks;
    if (a_by_rows) int16_rows(threads, a, scratch, rows, depth, 0);
    else int16_columns(threads, a, scratch, depth, rows);
    if (b_by_rows) int16_rows(threads, b, right, columns, depth, 1);
    else int16_columns(threads, b, right, depth, columns);
#if LANES == 8
    if (of_b)
#pragma omp parallel for num_threads(threads)
        for (long left = 0; left < columns; left += 32)
            for (long block = 0; block < depth / DEPTH; block++) {
                const strip *first = right + left / WIDE * blocks + block;
                combine(of_b + block * (columns / 32) + left / 32, first, first + blocks, 0, 1);
            }
#endif
    all_bands(threads, (product){scratch, right, of_b, c, a_by_rows, rows, columns, depth, symmetric});
}

// c [count, rows, columns] = a · b. Each of a's matrices is [rows, depth] if `a_by_rows`, and else its transpose, and
// each of b's is [depth, columns] unless `b_by_rows`. For each of `teams`, `scratch` holds both sides' strips, and
// `of_b`, unless it is null, b's factors.
void int16_multiply(long threads, const float *a, const float *b, float *c, strip *scratch, factors *of_b, long teams,
                    long count, long rows, long columns, long depth, long a_by_rows, long b_by_rows, long symmetric) {
    long strips = (round_up(rows, 32) + columns) / WIDE * (round_up(depth, DEPTH) / DEPTH);
#define MULTIPLY(n, threads, team)                                                                                  \
    multiply(threads, a + n * rows * depth, b + n * depth * columns, c + n * rows * columns, scratch + team * strips, \
             of_b ? of_b + team * (depth / DEPTH) * (columns / 32) : 0, rows, columns, depth, a_by_rows, b_by_rows,   \
             symmetric)
    // Inside any parallel region, even one of a single thread, OpenMP would start new threads for every loop.
    if (teams == 1)
        for (long n = 0; n < count; n++) MULTIPLY(n, threads, 0);
    else
#pragma omp parallel for num_threads(teams) schedule(dynamic)
        for (long n = 0; n < count; n++) MULTIPLY(n, 1, omp_get_thread_num());
}

INLINE void pack_weight(strip *strips, array w, long by_rows, long down, long count, long width) {
    if (!by_rows) pack_columns(strips, 1, w, down, count, width);
    else
        for (long j = 0; j < width; j += WIDE) pack_rows(strips + j / WIDE, from(w, j * down), down, WIDE, count, 0);
}

// c [rows, runs] = x · wᵀ, where x is laid out as columns, and w is [runs, depth] if `by_rows`, and else its transpose.
// The weight is packed a block at a time, so no packed copy of it is ever in memory.
void int16_by_weight(long threads, const strip *x, array w, long by_rows, float *c, long rows, long runs, long depth) {
    long blocks = round_up(depth, DEPTH) / DEPTH, down = by_rows ? depth : runs, size = w.bf16 ? 2 : 4;
#pragma omp parallel for num_threads(threads) schedule(dynamic) collapse(2)
    for (long left = 0; left < runs; left += GROUP)
        for (long top = 0; top < rows; top += WEIGHT_BAND) {
            float sums[GROUP][WEIGHT_BAND + 16] __attribute__((aligned(64)));
            strip packed[GROUP / WIDE] __attribute__((aligned(64)));
            long width = least(GROUP, runs - left), tall = least(WEIGHT_BAND, rows - top);
            long pieces = by_rows ? width : DEPTH, piece = size * (by_rows ? DEPTH : width);
            long at_once = 1 + pieces * WIDE * WIDE / (width * tall);
            for (long block = 0; block < blocks; block++) {
                long count = least(DEPTH, depth - block * DEPTH), fetched = block + 1 < blocks ? 0 : pieces;
                array own = from(w, by_rows ? left * down + block * DEPTH : block * DEPTH * down + left);
                // Each dtype gets its own copy of the packing code.
                if (w.bf16) pack_weight(packed, (array){own.data, 1}, by_rows, down, count, width);
                else pack_weight(packed, (array){own.data, 0}, by_rows, down, count, width);
                const char *next = from(own, by_rows ? DEPTH : DEPTH * down).data;
                for (long i = 0; i < tall; i += WIDE)
                    for (long j = 0; j < width; j += WIDE) {
                        // The next block lies in many short pieces, which the CPU would not fetch ahead by itself.
                        for (long stop = least(pieces, fetched + at_once); fetched < stop; fetched++)
                            for (long byte = 0; byte < piece; byte += 64)
                                __builtin_prefetch(next + fetched * down * size + byte, 0, 2);
                        square(by_rows, sums[j] + i, WEIGHT_BAND + 16, packed + j / WIDE,
                               x + (top + i) / WIDE * blocks + block, count / 2, block);
                    }
            }
            for (long i = 0; i < tall; i++)
                for (long j = 0; j < width; j++) c[(top + i) * runs + left + j] = sums[j][i];
        }
}

// As `product` with `a` laid out as rows, where b [depth, columns] is the integers that int8_pack stored.
// Those are [depth / 16, columns / 4, 16, 4] bytes whose zero is 64, and each strip is widened as it is needed.
// The result is [columns / 32, rows rounded up to 32, 32], so that a thread's sums lie together.
void int16_by_int8(long threads, const strip *a, const uint8_t *packed, float *c, long rows, long columns, long depth) {
    long blocks = round_up(depth, DEPTH) / DEPTH;
    const __m128i upper = _mm_setr_epi8(0, -1, 4, -1, 1, -1, 5, -1, 2, -1, 6, -1, 3, -1, 7, -1);
    const __m128i lower = _mm_setr_epi8(8, -1, 12, -1, 9, -1, 13, -1, 10, -1, 14, -1, 11, -1, 15, -1);
    const __m128i zero = _mm_set1_epi16(64);
#pragma omp parallel num_threads(threads)
    for (long block = 0; block < blocks; block++) {
        long count = least(DEPTH, depth - block * DEPTH);
        // A static schedule gives a thread the same columns of the result every time, so no thread need wait.
#pragma omp for schedule(static) nowait
        for (long left = 0; left < columns; left += WIDE) {
            strip b __attribute__((aligned(64)));
            EACH(j, WIDE) AT(b.step + j) = splat(1);
            for (long k = 0; k < count; k += 16)
                for (long j = 0; j < WIDE; j += 4) {
                    const __m128i *fours = (const __m128i *)(packed + (block * DEPTH + k) * columns + (left + j) * 16);
                    __builtin_prefetch(fours + WIDE, 0, 2);
                    for (int i = 0; i < 4; i++) {
                        __m128i bytes = _mm_loadu_si128(fours + i);
                        int32_t *to = b.pairs + (k / 2 + 2 * i) * WIDE + j;
                        _mm_store_si128((__m128i *)to, _mm_sub_epi16(_mm_shuffle_epi8(bytes, upper), zero));
                        _mm_store_si128((__m128i *)(to + WIDE), _mm_sub_epi16(_mm_shuffle_epi8(bytes, lower), zero));
                    }
                }
            float *sums = c + left / 32 * round_up(rows, 32) * 32 + left % 32;
            for (long top = 0; top < rows; top += WIDE)
                square(1, sums + top * 32, 32, a + top / WIDE * blocks + block, &b, count / 2, block);
        }
    }
}
#endif
