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
#define NORM 32000.0f
#define FLOOR 1e-30f  // This is added to a sum of squares, so that one that underflows cannot give too small a step.

// WIDE runs. Pair p of run r is pairs[p · WIDE + r] if they were columns, and pairs[r · PAIRS + p] if they were rows.
typedef struct { float step[WIDE]; int32_t pairs[PAIRS * WIDE]; } strip;
typedef mask ints;
typedef int32_t stored __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#if LANES == 16
INLINE ints nearest(vec x) { return (ints)_mm512_cvtps_epi32(x); }
INLINE vec root(vec x) { return _mm512_sqrt_ps(x); }
#else
INLINE ints nearest(vec x) { return (ints)_mm256_cvtps_epi32(x); }
INLINE vec root(vec x) { return _mm256_sqrt_ps(x); }
#endif

// From x [rows, depth], writes strips [ceil(rows / WIDE), ceil(depth / DEPTH)]. `depth` is a multiple of 32.
// With `as_columns`, they are laid out as int16_columns would lay out the transpose.
void int16_rows(long threads, const float *x, strip *strips, long rows, long depth, long as_columns) {
    long blocks = round_up(depth, DEPTH) / DEPTH;
#pragma omp parallel for num_threads(threads)
    for (long row = 0; row < round_up(rows, WIDE); row++)
        for (long block = 0; block < blocks; block++) {
            strip *own = strips + row / WIDE * blocks + block;
            const float *run = x + least(row, rows - 1) * depth + block * DEPTH;
            long count = least(DEPTH, depth - block * DEPTH);
            vec even = {0}, odd = {0};
            for (long i = 0; i < count; i += WIDE)
                even += AT(run + i) * AT(run + i), odd += AT(run + i + LANES) * AT(run + i + LANES);
            float step = own->step[row % WIDE] = root(splat(total(even + odd) + FLOOR))[0] / NORM, per_step = 1 / step;
            int32_t apart[PAIRS], *pairs = as_columns ? apart : own->pairs + row % WIDE * PAIRS;
            for (long i = 0; i < count; i += 16) {
                __m256i low = _mm256_cvtps_epi32(_mm256_loadu_ps(run + i) * per_step);
                __m256i high = _mm256_cvtps_epi32(_mm256_loadu_ps(run + i + 8) * per_step);
                _mm256_storeu_si256((__m256i *)(pairs + i / 2),
                                    _mm256_permute4x64_epi64(_mm256_packs_epi32(low, high), 0xd8));
            }
            if (as_columns)
                for (long p = 0; p < count / 2; p++) own->pairs[p * WIDE + row % WIDE] = apart[p];
        }
}

// From x [depth, columns], writes strips [columns / WIDE, ceil(depth / DEPTH)]. `columns` is a multiple of 32.
void int16_columns(long threads, const float *x, strip *strips, long depth, long columns) {
    long blocks = round_up(depth, DEPTH) / DEPTH, band = 128;  // A band is read along its rows, which can be prefetched.
#pragma omp parallel for num_threads(threads) collapse(2)
    for (long block = 0; block < blocks; block++)
        for (long left = 0; left < columns; left += band) {
            long count = least(DEPTH, depth - block * DEPTH), width = least(band, columns - left);
            const float *top = x + block * DEPTH * columns + left;
            strip *first = strips + left / WIDE * blocks + block;
            float scales[band];
            EACH(j, width) AT(scales + j) = splat(FLOOR);
            for (const float *row = top; row < top + count * columns; row += columns)
                EACH(j, width) AT(scales + j) += AT(row + j) * AT(row + j);
            EACH(j, width) {
                vec step = AT(first[j / WIDE * blocks].step + j % WIDE) = root(AT(scales + j)) / NORM;
                AT(scales + j) = 1 / step;
            }
            for (long k = 0; k < count; k += 2, top += 2 * columns)
                for (unsigned long j = 0; j < width; j += LANES) {
                    words low = (words)nearest(AT(top + j) * AT(scales + j)) & 0xffff, high = {0};
                    if (k + 1 < count) high = (words)nearest(AT(top + columns + j) * AT(scales + j)) << 16;
                    *(stored *)(first[j / WIDE * blocks].pairs + k / 2 * WIDE + j % WIDE) = (ints)(low | high);
                }
        }
}

// This is assembly, because a compiler would reorder the sums and then run out of registers.
INLINE ints add_pairs(ints sum, ints a, ints b) {
#ifdef __AVX512VNNI__
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
    ints products;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
#endif
    return sum;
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
        ROWS(i) {
            ints pair = from_a[i * down] + (ints){0};
            left[i] = add_pairs(left[i], pair, b_left), right[i] = add_pairs(right[i], pair, b_right);
        }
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

// c [rows, columns] = a · b, where b is laid out as columns.
void int16_product(long threads, const strip *a, long by_rows, const strip *b, float *c, long rows, long columns,
                   long depth) {
    long blocks = round_up(depth, DEPTH) / DEPTH;
#pragma omp parallel for num_threads(threads) schedule(dynamic) collapse(2)
    for (long left = 0; left < columns; left += BAND)
        for (long top = 0; top < rows; top += WIDE) {
            // Sums are kept here, because rows of c that are a power of two apart compete for the same cache lines.
            float sums[WIDE][BAND + 16] __attribute__((aligned(64)));
            long width = least(BAND, columns - left);
            for (long block = 0; block < blocks; block++)
                for (long j = 0; j < width; j += WIDE)
                    square(by_rows, sums[0] + j, BAND + 16, a + top / WIDE * blocks + block,
                           b + (left + j) / WIDE * blocks + block, (least(DEPTH, depth - block * DEPTH) + 1) / 2, block);
            for (long i = 0; i < least(WIDE, rows - top); i++)
                memcpy(c + (top + i) * columns + left, sums[i], width * sizeof(float));
        }
}

// As int16_product with `a` laid out as rows, where b [depth, columns] is the integers that int8_pack stored.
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
