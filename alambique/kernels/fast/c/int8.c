// 8-bit products on AVX2 and AVX-512 VNNI. kernels/frozen/int8_kernel.py explains why 16-bit sums cannot overflow.
#ifdef __AVX2__
#include <immintrin.h>

#include "vectors.h"

#define BLOCK 64       // elements that are turned, and summed in 16 bits, together
#define TALL 6         // rows of a tile
#define WIDE 16        // outputs of a tile
#define WIDEST 32      // outputs are padded to two tiles
#define BAND 16        // tiles of rows that stay in the cache while all the weights pass
#define INPUT_RANGE 127
#define INPUT_NORM 213
#define WEIGHT_RANGE 64  // also the zero of the weights, which are the unsigned factor
#define WEIGHT_NORM 148

// One block of a tile's rows.
typedef struct { int32_t values[TALL][BLOCK / 4], start[TALL]; float scale[TALL]; } inputs;
// One block of a tile's weights, as fours of bytes.
typedef struct { int32_t values[BLOCK / 4][WIDE]; } weights;

#define EIGHT(i) _Pragma("GCC unroll 8") for (int i = 0; i < 8; i++)

// The Walsh-Hadamard transform, 8 times an orthogonal one, of the block at `first` of a row padded with zeros.
INLINE void turn(__m256 v[8], const float *row, long first, long width) {
    float padded[BLOCK];
    const float *source = row + first;
    if (first + BLOCK > width) source = memcpy(memset(padded, 0, sizeof padded), source, 4 * (width - first));
    EIGHT(i) {
        __m256 x = _mm256_loadu_ps(source + 8 * i);
        x = x * (__m256){1, -1, 1, -1, 1, -1, 1, -1} + _mm256_permute_ps(x, 0xb1);
        x = x * (__m256){1, 1, -1, -1, 1, 1, -1, -1} + _mm256_permute_ps(x, 0x4e);
        v[i] = x * (__m256){1, 1, 1, 1, -1, -1, -1, -1} + _mm256_permute2f128_ps(x, x, 1);
    }
#pragma GCC unroll 3
    for (int apart = 1; apart < 8; apart *= 2)
        EIGHT(i) if (!(i & apart)) {
            __m256 sum = v[i] + v[i + apart];
            v[i + apart] = v[i] - v[i + apart], v[i] = sum;
        }
}

// The least step that keeps every element within `range`, and each half's length within `norm`. NaN passes through.
// A half is the first, or the last, two of every four elements: those that meet in one 16-bit sum.
INLINE float step_for(const __m256 v[8], float range, float norm) {
    __m256 tops = {0}, squares = {0};
    EIGHT(i) tops = _mm256_max_ps(tops, _mm256_andnot_ps(_mm256_set1_ps(-0.0f), v[i]));
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(tops), _mm256_extractf128_ps(tops, 1));
    four = _mm_max_ps(four, _mm_movehl_ps(four, four));
    float top = _mm_max_ps(_mm_max_ps(four, _mm_movehdup_ps(four)), _mm_set1_ps(1e-30f))[0], shrink = 1 / top;
    EIGHT(i) squares += (v[i] * shrink) * (v[i] * shrink);  // shrunk first, or they could overflow or vanish
    four = _mm256_castps256_ps128(squares) + _mm256_extractf128_ps(squares, 1);
    four += _mm_movehdup_ps(four);
    float by_norm = _mm_sqrt_ss(_mm_max_ps(four, _mm_movehl_ps(four, four)))[0] / norm;
    return top * (by_norm < 1 / range ? 1 / range : by_norm) + (four[0] + four[2]) * 0;
}

// 32 signed bytes, in an order that both factors share and that keeps each four together.
INLINE __m256i rounded(const __m256 v[4], float per_step) {
    __m256i a = _mm256_cvtps_epi32(v[0] * per_step), b = _mm256_cvtps_epi32(v[1] * per_step);
    __m256i c = _mm256_cvtps_epi32(v[2] * per_step), d = _mm256_cvtps_epi32(v[3] * per_step);
    return _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
}

// What a block's sum starts from, to cancel the weights' zero: one 32-bit number with VNNI, else two of 16 bits.
INLINE int32_t start_for(__m256i low, __m256i high) {
    __m256i zero = _mm256_set1_epi8(WEIGHT_RANGE);
#ifdef __AVX512VNNI__
    __m256i excess = _mm256_dpbusd_epi32(_mm256_dpbusd_epi32((__m256i){0}, zero, low), zero, high);
    return -_mm512_reduce_add_epi32(_mm512_zextsi256_si512(excess));
#else
    __m256i excess = _mm256_add_epi16(_mm256_maddubs_epi16(zero, low), _mm256_maddubs_epi16(zero, high));
    __m128i four = _mm_add_epi16(_mm256_castsi256_si128(excess), _mm256_extracti128_si256(excess, 1));
    four = _mm_add_epi16(four, _mm_shuffle_epi32(four, 0x4e));
    return _mm_cvtsi128_si32(_mm_sub_epi16((__m128i){0}, _mm_add_epi16(four, _mm_shuffle_epi32(four, 0xb1))));
#endif
}

// From weight [out, in], writes packed [ceil(out / WIDE), ceil(in / BLOCK)] and scales [out].
void int8_pack(long threads, const float *weight, weights *packed, float *scales, long out, long in) {
    long blocks = round_up(in, BLOCK) / BLOCK;
#pragma omp parallel for num_threads(threads)
    for (long row = 0; row < out; row++) {
        __m256 v[8];
        float step = 0;
        for (long block = 0; block < blocks; block++) {
            turn(v, weight + row * in, block * BLOCK, in);
            float needed = step_for(v, WEIGHT_RANGE, WEIGHT_NORM);
            if (needed > step || needed != needed) step = needed;
        }
        scales[row] = step / BLOCK;  // undoes the growth of both factors as they are turned
        for (long block = 0; block < blocks; block++) {
            int32_t fours[BLOCK / 4];
            turn(v, weight + row * in, block * BLOCK, in);
            for (int i = 0; i < 2; i++) {
                __m256i bytes = _mm256_add_epi8(rounded(v + 4 * i, 1 / step), _mm256_set1_epi8(WEIGHT_RANGE));
                _mm256_storeu_si256((__m256i *)fours + i, bytes);
            }
            for (int i = 0; i < BLOCK / 4; i++) packed[row / WIDE * blocks + block].values[i][row % WIDE] = fours[i];
        }
    }
}

// From x [rows, in], whose rows are `down` apart, writes tiles [ceil(rows / TALL), ceil(in / BLOCK)].
void int8_round(long threads, const float *x, long down, inputs *tiles, long rows, long in) {
    long blocks = round_up(in, BLOCK) / BLOCK;
    if (rows % TALL) memset(tiles + rows / TALL * blocks, 0, blocks * sizeof *tiles);
#pragma omp parallel for num_threads(threads)
    for (long row = 0; row < rows; row++)
        for (long block = 0; block < blocks; block++) {
            inputs *own = tiles + row / TALL * blocks + block;
            __m256 v[8];
            turn(v, x + row * down, block * BLOCK, in);
            float step = own->scale[row % TALL] = step_for(v, INPUT_RANGE, INPUT_NORM);
            __m256i low = rounded(v, 1 / step), high = rounded(v + 4, 1 / step);
            _mm256_storeu_si256((__m256i *)own->values[row % TALL], low);
            _mm256_storeu_si256((__m256i *)own->values[row % TALL] + 1, high);
            own->start[row % TALL] = start_for(low, high);
        }
}

#define TILE(i) _Pragma("GCC unroll 6") for (int i = 0; i < TALL; i++)

#ifdef __AVX512VNNI__
typedef vec sums;

// Two tiles of weights at once. The sums are the same integers as below, with no need to widen them.
static __attribute__((noinline)) void tile(sums totals[TALL][2], const inputs *x, const weights *w, long blocks) {
    sums kept[TALL][2] = {0};
    for (const inputs *end = x + blocks; x < end; x++, w++) {
        __m512i left[TALL], right[TALL];
        TILE(i) left[i] = right[i] = _mm512_set1_epi32(x->start[i]);
#pragma GCC unroll 16
        for (int k = 0; k < BLOCK / 4; k++) {
            __m512i w_left = _mm512_loadu_si512(w->values[k]), w_right = _mm512_loadu_si512(w[blocks].values[k]);
            TILE(i) {
                __m512i four = _mm512_set1_epi32(x->values[i][k]);
                __asm__("vpdpbusd %4, %2, %0\n\tvpdpbusd %4, %3, %1"
                        : "+&v"(left[i]), "+v"(right[i]) : "v"(w_left), "v"(w_right), "v"(four));
            }
        }
        TILE(i) {
            kept[i][0] += _mm512_cvtepi32_ps(left[i]) * x->scale[i];
            kept[i][1] += _mm512_cvtepi32_ps(right[i]) * x->scale[i];
        }
    }
    TILE(i) totals[i][0] = kept[i][0], totals[i][1] = kept[i][1];
}
#else
typedef float sums __attribute__((vector_size(32), aligned(4), may_alias));

// In assembly, because a compiler would reorder the sums and then run out of registers.
INLINE __m256i add_pairs(__m256i sum, __m256i weight, __m256i input) {
    __m256i pairs;
    __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+x"(sum), "=&x"(pairs) : "x"(weight), "x"(input));
    return sum;
}

static __attribute__((noinline)) void tile(sums totals[TALL][2], const inputs *x, const weights *w, long blocks) {
    TILE(i) totals[i][0] = totals[i][1] = (sums){0};
    for (const inputs *end = x + blocks; x < end; x++, w++) {
        __m256i left[TALL], right[TALL];
        TILE(i) left[i] = right[i] = _mm256_set1_epi32(x->start[i]);
#pragma GCC unroll 16
        for (int k = 0; k < BLOCK / 4; k++) {
            __m256i w_left = _mm256_loadu_si256((const __m256i *)w->values[k]);
            __m256i w_right = _mm256_loadu_si256((const __m256i *)w->values[k] + 1);
            TILE(i) {
                // As a float, which Zen 3 broadcasts a little faster.
                __m256i four = (__m256i)_mm256_broadcast_ss((const float *)&x->values[i][k]);
                left[i] = add_pairs(left[i], w_left, four), right[i] = add_pairs(right[i], w_right, four);
            }
        }
        TILE(i) {
            totals[i][0] += _mm256_cvtepi32_ps(_mm256_madd_epi16(left[i], _mm256_set1_epi16(1))) * x->scale[i];
            totals[i][1] += _mm256_cvtepi32_ps(_mm256_madd_epi16(right[i], _mm256_set1_epi16(1))) * x->scale[i];
        }
    }
}
#endif

#define HALF (long)(sizeof(sums) / 4)  // of the outputs that `tile` gives

// Adds low [tall, rank] times up [rank, 2 HALF], whose rows are `across` apart, to the tile.
INLINE void add_adapter(sums totals[TALL][2], const float *low, const float *up, long across, long tall, long rank) {
    sums left[TALL], right[TALL];
    const float *rows[TALL];
    TILE(i) left[i] = totals[i][0], right[i] = totals[i][1], rows[i] = low + least(i, tall - 1) * rank;
    for (long k = 0; k < rank; k++, up += across)
        TILE(i) left[i] += rows[i][k] * ((const sums *)up)[0], right[i] += rows[i][k] * ((const sums *)up)[1];
    TILE(i) totals[i][0] = left[i], totals[i][1] = right[i];
}

// Writes the product plus low [rows, rank] times up [rank, padded] to y [rows, out], or adds them if `add`.
// The rows of y are `down` apart. `scales` and the rows of `up` are padded to a multiple of WIDEST.
void int8_product(long threads, const inputs *tiles, const weights *packed, const float *scales, const float *low,
                  const float *up, float *y, long down, long rows, long out, long in, long rank, long add) {
    long blocks = round_up(in, BLOCK) / BLOCK;
#pragma omp parallel num_threads(threads)
    for (long band = 0; band < rows; band += BAND * TALL)
#pragma omp for schedule(static) nowait
        for (long left = 0; left < out; left += 2 * HALF)
            for (long top = band; top < least(band + BAND * TALL, rows); top += TALL) {
                sums totals[TALL][2];
                long tall = least(TALL, rows - top), wide = least(2 * HALF, out - left);
                float *at = y + top * down + left;
                for (long i = 0; i < tall; i++)
                    for (long j = wide - 1; j >= 0; j -= 16) __builtin_prefetch(at + i * down + j, 1);
                tile(totals, tiles + top / TALL * blocks, packed + left / WIDE * blocks, blocks);
                TILE(i) for (int j = 0; j < 2; j++) totals[i][j] *= ((const sums *)(scales + left))[j];
                if (rank) add_adapter(totals, low + top * rank, up + left, round_up(out, WIDEST), tall, rank);
                for (long i = 0; i < tall; i++, at += down)
                    if (wide < 2 * HALF)
                        for (long j = 0; j < wide; j++) at[j] = totals[i][j / HALF][j % HALF] + (add ? at[j] : 0);
                    else
                        for (int j = 0; j < 2; j++) {
                            if (add) totals[i][j] += ((sums *)at)[j];
                            ((sums *)at)[j] = totals[i][j];
                        }
            }
}
#endif
