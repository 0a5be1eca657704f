// Vectors as wide as the CPU has, in GCC's and Clang's portable notation. All arithmetic is fp32.
//
// Every kernel gives each output to one thread and adds in a fixed order, so results do not depend on the threads.
#pragma once
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

#define INLINE static inline __attribute__((always_inline))
#define AT(pointer) (*(vec *)(pointer))

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t mask __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

// A contiguous tensor of fp32 or bf16. `data` is null for an absent one.
typedef struct { char *data; long bf16; } array;

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long round_up(long a, long unit) { return (a + unit - 1) / unit * unit; }
INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec pick(mask which, vec yes, vec no) { return (vec)((which & (mask)yes) | (~which & (mask)no)); }
INLINE vec larger(vec a, vec b) { return pick(a > b, a, b); }
INLINE array floats(const float *data) { return (array){(char *)data, 0}; }
INLINE array from(array a, long i) { return (array){a.data + i * (a.bf16 ? 2 : 4), a.bf16}; }

INLINE vec lane_numbers(void) {
    static const float numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return AT(numbers);
}

INLINE float total(vec v) {
    typedef float four __attribute__((vector_size(16)));
    union { vec whole; four parts[LANES / 4]; } split = {v};
    four sum = split.parts[0];
    for (int i = 1; i < LANES / 4; i++) sum += split.parts[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE vec load_whole(array a) {
    if (!a.bf16) return AT(a.data);
#if defined(__AVX512F__) && !defined(__clang__)  // GCC 12 would widen each half of the vector apart
    words wide;
    __asm__("vpmovzxwd %1, %0" : "=v"(wide) : "m"(*(halves *)a.data));
#else
    words wide = __builtin_convertvector(*(halves *)a.data, words);
#endif
    return (vec)(wide << 16);
}

INLINE void store_whole(array a, vec v) {
    if (!a.bf16) {
        AT(a.data) = v;
        return;
    }
    words nearest_even = (words)v + 0x7fff + ((words)v >> 16 & 1);
    *(halves *)a.data = __builtin_convertvector((words)pick(v == v, (vec)nearest_even, splat(NAN)) >> 16, halves);
}

static __attribute__((noinline, cold)) vec load_part(array a, long count) {
    float padded[LANES] = {0};
    memcpy(padded, a.data, count * (a.bf16 ? 2 : 4));
    return load_whole((array){(char *)padded, a.bf16});
}

static __attribute__((noinline, cold)) void store_part(array a, long count, vec v) {
    float padded[LANES];
    store_whole((array){(char *)padded, a.bf16}, v);
    memcpy(a.data, padded, count * (a.bf16 ? 2 : 4));
}

// The vector at `i` of a row that ends at `end`. Lanes past the end read as zero and are not written.
INLINE vec load(array a, long i, long end) {
    return i + LANES <= end ? load_whole(from(a, i)) : load_part(from(a, i), end - i);
}

INLINE void store(array a, long i, long end, vec v) {
    if (i + LANES <= end) store_whole(from(a, i), v);
    else store_part(from(a, i), end - i, v);
}

#define EACH(i, end) for (long i = 0; i < (end); i += LANES)

// e^x for x <= 0. Below e^-60 it gives zero, which keeps slow denormal numbers out of later products.
INLINE vec decay(vec x) {
    const float rounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    vec shifted = x * 1.44269504f + rounder;
    vec r = x - (shifted - rounder) * 0.693147181f;
    vec series = ((((r * 8.29031e-3f + 4.18979e-2f) * r + 0.16667636f) * r + 0.4999915f) * r + 0.9999997f) * r + 1.0f;
    return pick(x < -60.0f, splat(0), series * (vec)(((words)shifted << 23) + 0x3f800000));
}
