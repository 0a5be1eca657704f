// Matrix products in 16-bit integers, which x86 multiplies and adds in pairs: twice the work of an fp32 instruction.
//
// Each run of DEPTH elements along the summed side is scaled to a length of NORM. By Cauchy-Schwarz no 32-bit sum can
// then overflow, and an element of typical size keeps 11 bits, against the 8 of bf16.
#ifdef __AVX2__
#include <immintrin.h>

#include "vectors.h"

#define DEPTH 256
#define PAIRS (DEPTH / 2)
#define WIDE (2 * LANES)
#define BAND 256  // Columns of the result that are summed at a time.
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

// This is assembly, because a compiler would reorder the sums and then run out of registers.
INLINE void add_pairs(ints *left, ints *right, ints a, ints b_left, ints b_right) {
#ifdef __AVX512VNNI__
    __asm__("vpdpwssd %3, %2, %0\n\tvpdpwssd %4, %2, %1" : "+&v"(*left), "+v"(*right) : "v"(a), "v"(b_left), "v"(b_right));
#else
    ints products;
    __asm__("vpmaddwd %4, %3, %2\n\tvpmaddwd %5, %3, %3\n\tvpaddd %2, %0, %0\n\tvpaddd %3, %1, %1"
            : "+v"(*left), "+v"(*right), "=&v"(products), "+&v"(a) : "v"(b_left), "v"(b_right));
#endif
}

#define ROWS(i) _Pragma("GCC unroll 8") for (int i = 0; i < rows; i++)

INLINE void tile(const int rows, const int top, const int by_rows, float *c, long c_down, const strip *a,
                 const strip *b, long pairs, int add) {
    const long down = by_rows ? PAIRS : 1, across = by_rows ? 1 : WIDE;
    const int32_t *from_a = a->pairs + top * down;
    ints left[8], right[8];
    ROWS(i) left[i] = right[i] = (ints){0};
    for (const stored *from_b = (const stored *)b->pairs; pairs > 0; pairs--, from_a += across, from_b += 2) {
        ints b_left = from_b[0], b_right = from_b[1];
        ROWS(i) add_pairs(left + i, right + i, from_a[i * down] + (ints){0}, b_left, b_right);
    }
    ROWS(i) {
        float *at = c + (top + i) * c_down;
        vec low = __builtin_convertvector(left[i], vec) * AT(b->step) * a->step[top + i];
        vec high = __builtin_convertvector(right[i], vec) * AT(b->step + LANES) * a->step[top + i];
        if (add) low += AT(at), high += AT(at + LANES);
        AT(at) = low, AT(at + LANES) = high;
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

// Writes the WIDE rows from `top` and the BAND columns from `left` of what `product` gives.
static void band(const strip *a, long by_rows, const strip *b, float *c, long rows, long columns, long depth,
                 long symmetric, long top, long left) {
    // Sums are kept here, because rows of c that are a power of two apart compete for the same cache lines.
    float sums[WIDE][BAND + 16] __attribute__((aligned(64)));
    long blocks = round_up(depth, DEPTH) / DEPTH;
    long start = symmetric && top > left ? top - left : 0, width = least(BAND, columns - left);
    for (long block = 0; block < blocks; block++)
        for (long j = start; j < width; j += WIDE)
            square(by_rows, sums[0] + j, BAND + 16, a + top / WIDE * blocks + block,
                   b + (left + j) / WIDE * blocks + block, (least(DEPTH, depth - block * DEPTH) + 1) / 2, block);
    for (long i = 0; i < least(WIDE, rows - top); i++)
        for (long j = start; j < width; j += LANES) AT(c + (top + i) * columns + left + j) = AT(sums[i] + j);
    for (long j = start; symmetric && j < width; j++)
        for (long i = 0; i < WIDE; i++) c[(left + j) * columns + top + i] = sums[i][j];
}

// c [rows, columns] = a · b, where b is laid out as columns. Of a `symmetric` result, one half is copied from the other.
static void product(long threads, const strip *a, long by_rows, const strip *b, float *c, long rows, long columns,
                    long depth, long symmetric) {
    if (by_rows && !symmetric && rows >= 8 * WIDE * threads) {
        // A thread takes the rows that it packed, and that the next kernel gives it, so they stay in its own cache.
#pragma omp parallel num_threads(threads)
        for (long left = 0; left < columns; left += BAND)
#pragma omp for schedule(static) nowait
            for (long top = 0; top < rows; top += WIDE) band(a, by_rows, b, c, rows, columns, depth, 0, top, left);
        return;
    }
#pragma omp parallel for num_threads(threads) schedule(dynamic) collapse(2)
    for (long left = 0; left < columns; left += BAND)
        for (long top = 0; top < rows; top += WIDE) band(a, by_rows, b, c, rows, columns, depth, symmetric, top, left);
}

// Packs both factors into `scratch` and multiplies them.
static void multiply(long threads, const float *a, const float *b, float *c, strip *scratch, long rows, long columns,
                     long depth, long a_by_rows, long b_by_rows, long symmetric) {
    strip *right = scratch + round_up(rows, 32) / WIDE * (round_up(depth, DEPTH) / DEPTH);
    if (a_by_rows) int16_rows(threads, a, scratch, rows, depth, 0);
    else int16_columns(threads, a, scratch, depth, rows);
    if (b_by_rows) int16_rows(threads, b, right, columns, depth, 1);
    else int16_columns(threads, b, right, depth, columns);
    product(threads, scratch, a_by_rows, right, c, rows, columns, depth, symmetric);
}

// c [count, rows, columns] = a · b. Each of a's matrices is [rows, depth] if `a_by_rows`, and else its transpose, and
// each of b's is [depth, columns] unless `b_by_rows`. `scratch` holds both factors' strips, for each of `teams`.
void int16_multiply(long threads, const float *a, const float *b, float *c, strip *scratch, long teams, long count,
                    long rows, long columns, long depth, long a_by_rows, long b_by_rows, long symmetric) {
    long strips = (round_up(rows, 32) + columns) / WIDE * (round_up(depth, DEPTH) / DEPTH);
#define MULTIPLY(n, threads, team)                                                                                  \
    multiply(threads, a + n * rows * depth, b + n * depth * columns, c + n * rows * columns, scratch + team * strips, \
             rows, columns, depth, a_by_rows, b_by_rows, symmetric)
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
        for (long top = 0; top < rows; top += BAND) {
            float sums[GROUP][BAND + 16] __attribute__((aligned(64)));
            strip packed[GROUP / WIDE] __attribute__((aligned(64)));
            long width = least(GROUP, runs - left), tall = least(BAND, rows - top);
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
                        square(by_rows, sums[j] + i, BAND + 16, packed + j / WIDE, x + (top + i) / WIDE * blocks + block,
                               count / 2, block);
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
