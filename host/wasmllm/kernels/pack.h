/* Quantises weights: each block gets the step, of several tried, that loses least. */
#pragma once

#include "quantize.h"

enum { MAX_STEP = 127 };

/* The step at which nothing is clipped. With 4 bits it is signed to give the extreme value -8. */
INLINE float plain_step(const floats x[BLOCK_VECTORS], int bits) {
    float largest = maximum_of(magnitudes(x));
    if (bits == 8) {
        float by_length = longer_half(x) / (MAX_WEIGHT_LENGTH - ROUNDING_LENGTH);
        return NARROW_SUMS ? MAX(largest / 127, by_length) : largest / 127;
    }
    floats highest = x[0];
    UNROLLED (int i = 1; i < BLOCK_VECTORS; i++) highest = maximum(highest, x[i]);
    return largest / (maximum_of(highest) == largest ? -8 : 8);
}

/* Returns the squared error. */
INLINE float round_block(floats rounded[BLOCK_VECTORS], const floats x[BLOCK_VECTORS], float step,
                         int bits) {
    floats inverse = splat(1.0f / step), errors = {0};
    UNROLLED (int i = 0; i < BLOCK_VECTORS; i++) {
        rounded[i] = nearest(clamp(x[i] * inverse, -zero_point(bits), zero_point(bits) - 1));
        floats error = multiply_add(rounded[i], splat(-step), x[i]);
        errors = multiply_add(error, error, errors);
    }
    return sum_of(errors);
}

INLINE int best_step(const floats x[BLOCK_VECTORS], float scale, int bits) {
    float plain = plain_step(x, bits) / scale, least = INFINITY;
    int sign = plain < 0 ? -1 : 1, safe = MIN((int)fabsf(plain) + 1, MAX_STEP), best = safe;
    /* With 8 bits, luck in rounding is all there is to gain. With 4, clipping may pay. */
    int first = bits == 8 ? safe - 1 : safe * 13 / 16, last = bits == 8 ? safe + 3 : safe * 9 / 8;
    int stride = bits == 8 ? 1 : safe / 48 + 1;
    for (int step = MAX(first, 1); step <= MIN(last, MAX_STEP); step += stride) {
        floats rounded[BLOCK_VECTORS];
        float error = round_block(rounded, x, sign * step * scale, bits);
        bool is_bounded = NARROW_SUMS && bits == 8 && step < safe;
        if (is_bounded && longer_half(rounded) > MAX_WEIGHT_LENGTH) continue;
        best = error < least ? step : best;
        least = MIN(error, least);
    }
    return sign * best;
}

INLINE bool pack_row(const struct matrix *matrix, int row, const float *weights, int bits) {
    floats x[BLOCK_VECTORS], rounded[BLOCK_VECTORS];
    float widest = 1e-20f;
    for (int block = 0; block < matrix->blocks; block++) {
        load_block(x, weights + block * BLOCK);
        rotate(x);
        if (!isfinite(longer_half(x))) return false;
        widest = fmaxf(widest, fabsf(plain_step(x, bits)));
    }
    float scale = widest / (MAX_STEP - 3);
    matrix->scales[row] = scale / BLOCK;

    for (int block = 0; block < matrix->blocks; block++) {
        load_block(x, weights + block * BLOCK);
        rotate(x);
        int step = best_step(x, scale, bits);
        round_block(rounded, x, step * scale, bits);
        UNROLLED (int i = 0; i < BLOCK_VECTORS; i++) rounded[i] += (float)zero_point(bits);
        uint32_t quads[8];
        store_block_bytes(quads, rounded);

        size_t index = (size_t)(row / PANEL) * matrix->blocks + block;
        matrix->steps[index * PANEL + row % PANEL] = (int8_t)step;
        uint8_t *target = matrix->values + row % PANEL * 4;
        UNROLLED (int j = 0; j < bits; j++) {
            uint32_t word = bits == 8 ? quads[j] : quads[2 * j] | quads[2 * j + 1] << 4;
            memcpy(target + line_offset(plane_bytes(matrix), index, j, bits), &word, 4);
        }
    }
    return true;
}

static void pack_rows(const void *task, int begin, int end) {
    const struct packing *packing = task;
    const struct matrix *matrix = packing->matrix;
    for (int row = begin; row < end; row++) {
        const float *weights = packing->weights + (size_t)row * matrix->blocks * BLOCK;
        bool finite = matrix->bits == 8 ? pack_row(matrix, row, weights, 8)
                                        : pack_row(matrix, row, weights, 4);
        if (!finite) *packing->finite = false;
    }
}
