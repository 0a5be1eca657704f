// Cross-entropy and KL to a teacher, with their gradient, while a row of logits is in the cache.
#include "vectors.h"

typedef struct { float *weights, sum, log_sum; } softmax;  // the probabilities are weights / sum

INLINE float element(array a, long i) {
    if (!a.bf16) return ((float *)a.data)[i];
    union { uint32_t bits; float value; } x = {(uint32_t)((uint16_t *)a.data)[i] << 16};
    return x.value;
}

// The softmax of scale · logits [width]. `weights` gets whole vectors, with zeros past the width.
static softmax exponentiate(array logits, long width, float scale, float *weights) {
    vec tops = splat(-INFINITY), sum = {0};
    EACH(i, width) {
        vec x = load(logits, i, width) * scale;
        if (i + LANES > width) x = pick(lane_numbers() < (float)(width - i), x, splat(-INFINITY));
        tops = larger(tops, AT(weights + i) = x);
    }
    float top = tops[0];
    for (int lane = 1; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
    EACH(i, width) sum += AT(weights + i) = decay(AT(weights + i) - top);
    return (softmax){weights, total(sum), top + logf(total(sum))};
}

// For logits [rows, width] and labels [rows], writes losses [2, rows]: cross-entropy, and KL over the first `shared`
// columns. The teacher is logits [rows, teacher_width], or tokens [rows, k] (whose KL lacks the entropy), or absent.
// d_logits, if present, gets the gradient of ce_weight · ce + kl_weight · temperature² · kl.
// scratch is [threads, 3, width rounded up to a multiple of 32].
void softmax_loss(long threads, array logits, const int64_t *labels, array teacher, const int64_t *tokens,
                  float *losses, array d_logits, float *scratch, long rows, long width, long teacher_width, long k,
                  long shared, double ce_weight, double kl_weight, double temperature) {
    long room = round_up(width, 32);
    float cool = 1 / temperature, pull = kl_weight * temperature;
#pragma omp parallel for num_threads(threads)
    for (long row = 0; row < rows; row++) {
        float *own = scratch + omp_get_thread_num() * 3 * room;
        array z = from(logits, row * width);
        softmax p = exponentiate(z, width, 1, own), q = p, t = p;
        losses[row] = p.log_sum - element(z, labels[row]);
        losses[rows + row] = 0;
        if ((teacher.data || tokens) && (temperature != 1 || shared != width))
            q = exponentiate(z, shared, cool, own + room);
        if (teacher.data) {
            array y = from(teacher, row * teacher_width);
            t = exponentiate(y, shared, cool, own + 2 * room);
            vec sum = {0};
            EACH(i, shared) {
                vec log_ratio = (load(y, i, shared) - load(z, i, shared)) * cool + (q.log_sum - t.log_sum);
                sum += pick(AT(t.weights + i) == 0, splat(0), AT(t.weights + i) * log_ratio);
            }
            losses[rows + row] = total(sum) / t.sum;
        } else if (tokens) {
            float sum = 0;
            for (long i = 0; i < k; i++) sum += element(z, tokens[row * k + i]);
            losses[rows + row] = q.log_sum - sum / k * cool;
        }

        // The gradient replaces p's weights, so that the targets are subtracted before any rounding to bf16.
        float of_p = ce_weight / p.sum, of_q = teacher.data || tokens ? pull / q.sum : 0;
        float of_t = teacher.data ? pull / t.sum : 0;
        vec poison = {0};  // softmax forgives a logit of -inf, but in a model's output it means divergence
        EACH(i, width) {
            vec d = AT(own + i) * of_p;
            if (i < shared) d += AT(q.weights + i) * of_q - AT(t.weights + i) * of_t;
            AT(own + i) = d;
            poison += load(z, i, width) * 0;
        }
        losses[row] += total(poison);
        if (!d_logits.data) continue;
        own[labels[row]] -= ce_weight;
        for (long i = 0; tokens && i < k; i++) own[tokens[row * k + i]] -= pull / k;
        EACH(i, width) store(from(d_logits, row * width), i, width, AT(own + i));
    }
}
