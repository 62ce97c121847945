/* Blocks of weights and activations as small integers. Two things set the format apart.
 *
 * Both sides of a product are first rotated by a Hadamard matrix. That leaves the product as it
 * was, and spreads an outlier over its block, where it costs the other values less precision.
 *
 * With NARROW_SUMS, scales bound the length of each half of a block, and not only its largest
 * value. By the Cauchy-Schwarz inequality a half's dot product then fits 16 bits, so AVX2 sums it
 * without widening, in about half the instructions.
 *
 * Byte 4 * j + i of a block holds value 8 * i + j: the halves are the byte pairs of each word.
 */
#pragma once

#include "vector.h"

#define MAX_WEIGHT_LENGTH 181.0f
#define MAX_ACTIVATION_LENGTH 181.0f
#define ROUNDING_LENGTH 2.01f /* The most that rounding adds to the length of 16 values. */

#ifndef NARROW_SUMS
#define NARROW_SUMS 0
#endif

enum { HALF_VECTORS = BLOCK_VECTORS / 2, QUARTER = BLOCK_VECTORS / 4 };

/* In each lane, the `offset` of a block whose halves have these sums. */
INLINE integers block_offsets(floats first, floats second, int zero_point);

INLINE int zero_point(int bits) { return 1 << (bits - 1); }

INLINE size_t plane_bytes(const struct matrix *matrix) {
    return (size_t)matrix->rows * matrix->blocks * BLOCK * matrix->bits / 8 / PLANES;
}

/* Where a line of a matrix's values is; `block` counts on from one panel into the next. */
INLINE size_t line_offset(size_t plane_bytes, size_t block, int line, int bits) {
    int lines = bits / PLANES;
    return line / lines * plane_bytes + (block * lines + line % lines) * LINE;
}

/* Not normalised: a product of two rotated blocks is BLOCK times too large. */
INLINE void rotate(floats x[BLOCK_VECTORS]) {
    UNROLLED (int i = 0; i < BLOCK_VECTORS; i++) {
        x[i] = multiply_add(x[i], (floats){EACH_LANE(SIGN, 1)}, SWAP(x[i], 1));
        x[i] = multiply_add(x[i], (floats){EACH_LANE(SIGN, 2)}, SWAP(x[i], 2));
        if (LANES > 4) x[i] = multiply_add(x[i], (floats){EACH_LANE(SIGN, 4)}, SWAP(x[i], 4));
        if (LANES > 8) x[i] = multiply_add(x[i], (floats){EACH_LANE(SIGN, 8)}, SWAP(x[i], 8));
    }
    UNROLLED (int distance = 1; distance < BLOCK_VECTORS; distance *= 2) {
        UNROLLED (int i = 0; i < BLOCK_VECTORS; i++) {
            if (i & distance) continue;
            floats a = x[i], b = x[i + distance];
            x[i] = a + b;
            x[i + distance] = a - b;
        }
    }
}

INLINE void load_block(floats x[BLOCK_VECTORS], const float *source) {
    UNROLLED (int i = 0; i < BLOCK_VECTORS; i++) x[i] = load(source + i * LANES);
}

INLINE floats magnitudes(const floats x[BLOCK_VECTORS]) {
    floats largest = absolute(x[0]);
    UNROLLED (int i = 1; i < BLOCK_VECTORS; i++) largest = maximum(largest, absolute(x[i]));
    return largest;
}

INLINE floats squares(const floats half[HALF_VECTORS]) {
    floats sums = {0};
    UNROLLED (int i = 0; i < HALF_VECTORS; i++) sums = multiply_add(half[i], half[i], sums);
    return sums;
}

INLINE float longer_half(const floats x[BLOCK_VECTORS]) {
    float a = sum_of(squares(x)), b = sum_of(squares(x + HALF_VECTORS));
    return sqrtf(MAX(a, b));
}

/* Whole numbers to bytes, in the block's order. */
INLINE void store_block_bytes(void *target, const floats x[BLOCK_VECTORS]) {
    if (LANES == 16) {
        words even = ((words)(x[0] + ROUNDER) & 255) | ((words)(x[1] + ROUNDER) & 255) << 16;
        even |= SWAP(even, 8) << 8;
        memcpy(target, &even, BLOCK);
    }
    UNROLLED (int i = 0; i < QUARTER; i++) {
        words packed = {0};
        UNROLLED (int byte = 0; byte < 4; byte++)
            packed |= ((words)(x[byte * QUARTER + i] + ROUNDER) & 255) << 8 * byte;
        memcpy((char *)target + i * sizeof packed, &packed, sizeof packed);
    }
}

/* Up to LANES blocks, which have been rotated. What rounding loses is left in them. */
INLINE void quantize_activations(struct block *const blocks[], floats x[][BLOCK_VECTORS], int count,
                                 int weight_bits) {
    floats largest[LANES], halves[2][LANES];
    for (int at = 0; at < LANES; at++) {
        const floats *y = x[MIN(at, count - 1)];
        largest[at] = magnitudes(y);
        if (!NARROW_SUMS) continue;
        /* AVX2 adds the products of two neighbours with saturation, so their sum is bounded too. */
        UNROLLED (int i = 0; i < QUARTER; i++) {
            floats pairs[2] = {y[i] + y[i + QUARTER], y[i + 2 * QUARTER] + y[i + 3 * QUARTER]};
            largest[at] = maximum(largest[at], maximum(absolute(pairs[0]), absolute(pairs[1])));
        }
        halves[0][at] = squares(y), halves[1][at] = squares(y + HALF_VECTORS);
    }
    /* What is not finite has spread over its block, and stays in its scale. */
    floats scales = maxima_of(largest) * (1.0f / 127) + 1e-20f;
    if (NARROW_SUMS) {
        floats lengths = square_roots(maximum(sums_of(halves[0]), sums_of(halves[1])));
        scales = maximum(scales, lengths * (1.0f / (MAX_ACTIVATION_LENGTH - ROUNDING_LENGTH)));
    }

    floats inverses = 1.0f / scales;
    for (int at = 0; at < count; at++) {
        floats rounded[BLOCK_VECTORS], sums[2] = {0};
        UNROLLED (int i = 0; i < BLOCK_VECTORS; i++) {
            rounded[i] = nearest(x[at][i] * inverses[at]);
            sums[i / HALF_VECTORS] += rounded[i];
            x[at][i] = multiply_add(rounded[i], splat(-scales[at]), x[at][i]);
        }
        halves[0][at] = NARROW_SUMS ? sums[0] : sums[0] + sums[1];
        if (NARROW_SUMS) halves[1][at] = sums[1];
        store_block_bytes(blocks[at]->values, rounded);
    }
    for (int at = count; at < LANES; at++) halves[0][at] = splat(0);
    integers finite = scales < INFINITY; /* If not, the scale spoils the result anyway. */
    floats second = NARROW_SUMS ? where(finite, sums_of(halves[1])) : splat(0);
    integers offsets =
        block_offsets(where(finite, sums_of(halves[0])), second, zero_point(weight_bits));
    for (int at = 0; at < count; at++)
        blocks[at]->scale = scales[at], blocks[at]->offset = offsets[at];
}

/* For kept weights, which cannot be rotated: in order, with each half's sum in `offset`. */
INLINE void quantize_plainly(struct block *block, floats x[BLOCK_VECTORS]) {
    block->scale = maximum_of(magnitudes(x)) * (1.0f / 127) + 1e-20f;
    floats inverse = splat(1.0f / block->scale), halves[2] = {0};
    uint32_t values[BLOCK];
    UNROLLED (int i = 0; i < BLOCK_VECTORS; i++) {
        floats shifted = x[i] * inverse + ROUNDER, rounded = shifted - ROUNDER;
        memcpy(values + i * LANES, &shifted, sizeof shifted);
        halves[i / HALF_VECTORS] += rounded;
        x[i] = multiply_add(rounded, splat(-block->scale), x[i]);
    }
    for (int i = 0; i < BLOCK; i++) block->values[i] = (int8_t)values[i];
    float first = sum_of(halves[0]), second = sum_of(halves[1]);
    if (isfinite(first + second))
        block->offset = (int32_t)((uint16_t)(int)first | (uint32_t)(int)second << 16);
    else block->offset = 0, block->scale = NAN;
}

/* No two vectors of this length have a product beyond 32 bits, even after rounding. */
#define MAX_LENGTH 32767.0f

/* With zeros past a vector's end, which only a head may have within PAGE values. */
INLINE floats load_padded(const float *source, int at, int size) {
    if (at + LANES <= size) return load(source + at);
    float padded[LANES] = {0};
    for (int i = at; i < size; i++) padded[i - at] = source[i];
    return load(padded);
}

/* For up to LANES vectors. With 16 bits a scale bounds the length, and with 8 the largest value. */
INLINE floats vector_scales(const float *const sources[], int count, int size, int bits) {
    floats sizes[LANES];
    for (int at = 0; at < LANES; at++) {
        floats found = {0};
        for (int i = 0; at < count && i < size; i += LANES) {
            floats x = load_padded(sources[at], i, size);
            found = bits == 8 ? maximum(found, absolute(x)) : multiply_add(x, x, found);
        }
        sizes[at] = found;
    }
    floats scales = bits == 8 ? maxima_of(sizes) / 127 : square_roots(sums_of(sizes)) / MAX_LENGTH;
    return scales + 1e-15f;
}

/* As whole numbers, and zeros up to a multiple of PAGE. */
INLINE void quantize_vector(int16_t *target, const float *source, int size, float inverse_scale) {
    for (int i = 0; i < DIVIDE_UP(size, PAGE) * PAGE; i += LANES)
        store_shorts(target + i, load_padded(source, i, size) * inverse_scale);
}
