// Causal grouped-query attention in the manner of FlashAttention-2 (Dao, arXiv 2307.08691): scores exist only in
// blocks that fit the first-level cache, and the masked half is never computed.
//
// A block of scores is [keys, QUERIES]. With a query in each lane, softmax needs no sums across lanes.
// `split` [batch, heads + 2 · kv_heads, span, padded] comes from rotate_forward. Its last two sizes are `length` and
// `size` rounded up to multiples of 32, with zeros in the padding.
#include "products.h"

#define QUERIES 32
#define KEYS 96
#define ACROSS (QUERIES / LANES)

// out [size, QUERIES] = scale · the transpose of rows [QUERIES, size]
static void transpose(float *restrict out, const float *restrict rows, long size, float scale) {
    for (long d = 0; d < size; d++)
        for (long q = 0; q < QUERIES; q++) out[d * QUERIES + q] = rows[q * size + d] * scale;
}

// Scores of `count` keys from `start` against the queries from `first`, with -inf where the key comes later.
static void score(float *scores, const float *keys, const float *queries, long start, long count, long first,
                  long padded) {
    multiply(scores, QUERIES, (matrix){keys + start * padded, padded, 1}, queries, count, QUERIES, padded, 0);
    if (start + count <= first) return;
    float *diagonal = scores + (first - start) * QUERIES;
    for (long key = 0; key < QUERIES; key++) EACH(q, QUERIES) {
        float *at = diagonal + key * QUERIES + q;
        AT(at) = pick(lane_numbers() < (float)(key - q), splat(-INFINITY), AT(at));
    }
}

// out is [batch, length, heads, size]; log_sums [batch, heads, span] keeps each softmax's normaliser for the way back.
void attention_forward(long threads, const float *split, array out, float *log_sums, long batch, long length,
                       long heads, long kv_heads, long size, long span, long padded, double scale) {
    long plane = span * padded;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (long task = 0; task < batch * heads; task++) {
        long b = task / heads, h = task % heads;
        const float *row = split + b * (heads + 2 * kv_heads) * plane;
        const float *keys = row + (heads + h / (heads / kv_heads)) * plane, *values = keys + kv_heads * plane;
        float queries[padded * QUERIES] ALIGNED, mixed[padded * QUERIES] ALIGNED, scores[KEYS * QUERIES] ALIGNED;
        for (long first = 0; first < length; first += QUERIES) {
            transpose(queries, row + h * plane + first * padded, padded, scale);
            memset(mixed, 0, sizeof mixed);
            vec top[ACROSS], sum[ACROSS];
            for (int v = 0; v < ACROSS; v++) top[v] = splat(-INFINITY), sum[v] = splat(0);
            for (long start = 0; start < first + QUERIES; start += KEYS) {
                long count = least(KEYS, first + QUERIES - start);
                score(scores, keys, queries, start, count, first, padded);
                for (int v = 0; v < ACROSS; v++) {
                    float *column = scores + v * LANES;
                    vec high = top[v], added = {0};
                    for (long key = 0; key < count; key += 4) {  // in fours, to shorten the chain of comparisons
                        float *at = column + key * QUERIES;
                        high = larger(high, larger(larger(AT(at), AT(at + QUERIES)),
                                                   larger(AT(at + 2 * QUERIES), AT(at + 3 * QUERIES))));
                    }
                    for (long key = 0; key < count; key++)
                        added += AT(column + key * QUERIES) = decay(AT(column + key * QUERIES) - high);
                    vec fade = decay(top[v] - high);
                    for (long d = 0; d < padded; d++) AT(mixed + d * QUERIES + v * LANES) *= fade;
                    top[v] = high, sum[v] = sum[v] * fade + added;
                }
                matrix value_columns = {values + start * padded, 1, padded};
                multiply(mixed, QUERIES, value_columns, scores, padded, QUERIES, count, 1);
            }
            float *results = queries;  // no longer needed as queries
            for (long q = 0; q < QUERIES; q++) {
                float whole = sum[q / LANES][q % LANES];
                log_sums[task * span + first + q] = top[q / LANES][q % LANES] + logf(whole);
                for (long d = 0; d < padded; d++) results[q * padded + d] = mixed[d * QUERIES + q];
            }
            for (long q = 0; q < least(QUERIES, length - first); q++) {
                array result = from(out, ((b * length + first + q) * heads + h) * size);
                EACH(d, size) store(result, d, size, AT(results + q * padded + d) / sum[q / LANES][q % LANES]);
            }
        }
    }
}

// d_split [batch, heads, 3, span, padded] gets each query head's own gradients for its queries, keys and values, so
// that no two threads add to the same key.
void attention_backward(long threads, const float *split, array out, const float *log_sums, array d_out,
                        float *d_split, long batch, long length, long heads, long kv_heads, long size, long span,
                        long padded, double scale) {
    long plane = span * padded, block = padded * QUERIES;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (long task = 0; task < batch * heads; task++) {
        long b = task / heads, h = task % heads;
        const float *row = split + b * (heads + 2 * kv_heads) * plane;
        const float *keys = row + (heads + h / (heads / kv_heads)) * plane, *values = keys + kv_heads * plane;
        float *d_queries = d_split + task * 3 * plane, *d_keys = d_queries + plane, *d_values = d_keys + plane;
        float queries[block] ALIGNED, d_rows[block] ALIGNED, d_mixed[block] ALIGNED, expected[QUERIES] ALIGNED;
        float weights[KEYS * QUERIES] ALIGNED, d_scores[KEYS * QUERIES] ALIGNED;
        memset(d_queries, 0, 3 * plane * sizeof(float));
        for (long first = 0; first < length; first += QUERIES) {
            const float *query_rows = row + h * plane + first * padded;
            memset(d_rows, 0, sizeof d_rows);
            memset(expected, 0, sizeof expected);
            for (long q = 0; q < least(QUERIES, length - first); q++) {
                long at = ((b * length + first + q) * heads + h) * size;
                vec product = {0};
                EACH(d, size) {
                    AT(d_rows + q * padded + d) = load(d_out, at + d, at + size);
                    product += AT(d_rows + q * padded + d) * load(out, at + d, at + size);
                }
                expected[q] = total(product);
            }
            transpose(queries, query_rows, padded, scale);
            transpose(d_mixed, d_rows, padded, 1);
            for (long start = 0; start < first + QUERIES; start += KEYS) {
                long count = least(KEYS, first + QUERIES - start), at = start * padded;
                score(weights, keys, queries, start, count, first, padded);
                multiply(d_scores, QUERIES, (matrix){values + at, padded, 1}, d_mixed, count, QUERIES, padded, 0);
                EACH(q, QUERIES) {
                    vec log_sum = AT(log_sums + task * span + first + q), mean = AT(expected + q);
                    for (long i = q; i < count * QUERIES; i += QUERIES) {
                        vec weight = AT(weights + i) = decay(AT(weights + i) - log_sum);
                        AT(d_scores + i) = weight * (AT(d_scores + i) - mean) * (float)scale;
                    }
                }
                multiply(d_values + at, padded, (matrix){weights, QUERIES, 1}, d_rows, count, padded, QUERIES, 1);
                multiply(d_keys + at, padded, (matrix){d_scores, QUERIES, 1}, query_rows, count, padded, QUERIES, 1);
                matrix by_query = {d_scores, 1, QUERIES};
                multiply(d_queries + first * padded, padded, by_query, keys + at, QUERIES, padded, count, 1);
            }
        }
    }
}
