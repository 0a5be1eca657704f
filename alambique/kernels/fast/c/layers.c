// RMSNorm, SwiGLU, and the norm and rotation of attention heads: each is one pass where torch makes five or more.
#include "vectors.h"

#define GROUP 32  // rows that share one partial sum of a norm weight's gradient

INLINE float inverse_rms(array x, long width, float eps) {
    vec squares = {0};
    EACH(i, width) squares += load(x, i, width) * load(x, i, width);
    return 1 / sqrtf(total(squares) / width + eps);
}

// sum = x + update, if there is an update; out = weight · sum / rms(sum). All are [rows, width].
void norm_forward(long threads, array x, array update, array weight, array sum, array out,
                  long rows, long width, double eps) {
#pragma omp parallel for num_threads(threads)
    for (long row = 0; row < rows; row++) {
        long at = row * width, end = at + width;
        if (update.data) EACH(i, width) store(sum, at + i, end, load(x, at + i, end) + load(update, at + i, end));
        float scale = inverse_rms(from(sum, at), width, eps);
        EACH(i, width) store(out, at + i, end, load(sum, at + i, end) * scale * load(weight, i, width));
    }
}

// From the gradient of one row's norm: adds to `d_weight`, and writes the row's own gradient, plus `d_other`.
INLINE void norm_gradient(array x, array weight, array d_out, array d_other, array d_x, array d_weight,
                          long width, float eps) {
    float scale = inverse_rms(x, width, eps);
    vec along = {0};
    EACH(i, width) {
        vec product = load(d_out, i, width) * load(x, i, width) * scale;
        store(d_weight, i, width, load(d_weight, i, width) + product);
        along += product * load(weight, i, width);
    }
    float shrink = total(along) / width * scale;
    EACH(i, width) {
        vec d = (load(d_out, i, width) * load(weight, i, width) - load(x, i, width) * shrink) * scale;
        if (d_other.data) d += load(d_other, i, width);
        store(d_x, i, width, d);
    }
}

// d_weight is [ceil(rows / GROUP), width] and starts at zero. d_update is a copy of d_x in the update's dtype.
void norm_backward(long threads, array sum, array weight, array d_sum, array d_out, array d_x, array d_update,
                   array d_weight, long rows, long width, double eps) {
#pragma omp parallel for num_threads(threads)
    for (long first = 0; first < rows; first += GROUP)
        for (long row = first; row < least(first + GROUP, rows); row++) {
            long at = row * width, end = at + width;
            norm_gradient(from(sum, at), weight, from(d_out, at), d_sum.data ? from(d_sum, at) : d_sum, from(d_x, at),
                          from(d_weight, first / GROUP * width), width, eps);
            if (d_update.data) EACH(i, width) store(d_update, at + i, end, load(d_x, at + i, end));
        }
}

INLINE vec sigmoid(vec x) {
    vec small = decay((vec)((words)x | 0x80000000));  // e^-|x| cannot overflow
    return pick(x < 0, small, splat(1)) / (1 + small);
}

// Finds a row's ups. They follow its gates in `gate` [rows, 2 · width], unless `up` is given apart.
INLINE array ups_of(array gate, array up, long row, long width) {
    return up.data ? from(up, row * width) : from(gate, (2 * row + 1) * width);
}

INLINE array gates_of(array gate, array up, long row, long width) { return from(gate, (up.data ? 1 : 2) * row * width); }

// out [rows, width] = silu(gate) · up.
void swiglu_forward(long threads, array all_gates, array all_ups, array out, long rows, long width) {
#pragma omp parallel for num_threads(threads)
    for (long row = 0; row < rows; row++) {
        array gates = gates_of(all_gates, all_ups, row, width), ups = ups_of(all_gates, all_ups, row, width);
        array outs = from(out, row * width);
        EACH(i, width) {
            vec gate = load(gates, i, width);
            store(outs, i, width, gate * sigmoid(gate) * load(ups, i, width));
        }
    }
}

void swiglu_backward(long threads, array all_gates, array all_ups, array d_out, array d_gate, array d_up, long rows,
                     long width) {
#pragma omp parallel for num_threads(threads)
    for (long row = 0; row < rows; row++) {
        array gates = gates_of(all_gates, all_ups, row, width), ups = ups_of(all_gates, all_ups, row, width);
        array d_outs = from(d_out, row * width);
        array d_gates = gates_of(d_gate, d_up, row, width), d_ups = ups_of(d_gate, d_up, row, width);
        EACH(i, width) {
            vec gate = load(gates, i, width), open = sigmoid(gate), d = load(d_outs, i, width) * open;
            store(d_gates, i, width, d * load(ups, i, width) * (1 + gate * (1 - open)));
            store(d_ups, i, width, d * gate);
        }
    }
}

// Splits qkv [batch, length, heads + 2 · kv_heads, size] into fp32 split [batch, heads + 2 · kv_heads, span, padded],
// with queries and keys normed (if there are `norms` [2, size]) and rotated by cosines and sines [length, size].
// The padding of `split` is left as it was.
void rotate_forward(long threads, array qkv, array norms, const float *cosines, const float *sines, float *split,
                    long batch, long length, long heads, long kv_heads, long size, long span, long padded, double eps) {
    long all = heads + 2 * kv_heads, half = size / 2;
#pragma omp parallel for num_threads(threads)
    for (long row = 0; row < batch * length; row++) {
        long b = row / length, t = row % length;
        array cos = floats(cosines + t * size), sin = floats(sines + t * size);
        for (long h = 0; h < all; h++) {
            array x = from(qkv, (row * all + h) * size), out = floats(split + ((b * all + h) * span + t) * padded);
            if (h >= heads + kv_heads) {
                EACH(i, size) store(out, i, size, load(x, i, size));
                continue;
            }
            float scale = norms.data ? inverse_rms(x, size, eps) : 1;
            long own = h < heads ? 0 : size;
            EACH(i, half) {
                vec low = load(x, i, half), high = load(x, half + i, size);
                if (norms.data) {
                    low *= scale * load(norms, own + i, own + half);
                    high *= scale * load(norms, own + half + i, own + size);
                }
                store(out, i, half, low * load(cos, i, half) - high * load(sin, i, half));
                store(out, half + i, size, high * load(cos, half + i, size) + low * load(sin, half + i, size));
            }
        }
    }
}

// d_split [batch, heads, 3, span, padded] holds each query head's gradients for its query, key and value; this sums
// them over heads that share a key. d_norms is [ceil(batch · length / GROUP), 2, size] and starts at zero.
void rotate_backward(long threads, array qkv, array norms, const float *cosines, const float *sines,
                     const float *d_split, array d_qkv, array d_norms, long batch, long length,
                     long heads, long kv_heads, long size, long span, long padded, double eps) {
    long all = heads + 2 * kv_heads, half = size / 2, sharing = heads / kv_heads, plane = span * padded;
#pragma omp parallel for num_threads(threads)
    for (long first = 0; first < batch * length; first += GROUP)
        for (long h = 0; h < all; h++) {
            long part = h < heads ? 0 : 1 + (h - heads) / kv_heads;  // query, key or value
            long head = part ? (h - heads) % kv_heads * sharing : h, count = part ? sharing : 1;
            float buffer[padded];
            for (long row = first; row < least(first + GROUP, batch * length); row++) {
                long b = row / length, t = row % length, at = (row * all + h) * size;
                const float *source = d_split + ((b * heads + head) * 3 + part) * plane + t * padded;
                array d = floats(buffer), cos = floats(cosines + t * size), sin = floats(sines + t * size);
                EACH(i, size) {
                    vec sum = AT(source + i);
                    for (long other = 1; other < count; other++) sum += AT(source + other * 3 * plane + i);
                    AT(buffer + i) = sum;
                }
                if (part < 2) EACH(i, half) {
                    vec low = load(d, i, half), high = load(d, half + i, size);
                    store(d, i, half, low * load(cos, i, half) + high * load(sin, half + i, size));
                    store(d, half + i, size, high * load(cos, half + i, size) - low * load(sin, i, half));
                }
                if (part < 2 && norms.data)
                    norm_gradient(from(qkv, at), from(norms, part * size), d, floats(0), from(d_qkv, at),
                                  from(d_norms, (first / GROUP * 2 + part) * size), size, eps);
                else EACH(i, size) store(d_qkv, at + i, at + size, AT(buffer + i));
            }
        }
}
