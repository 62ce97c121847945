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

/* The `offset` of a block whose halves have the sums of these lanes. */
INLINE int32_t block_offset(floats first, floats second, int zero_point);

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

INLINE float longer_half(const floats x[BLOCK_VECTORS]) {
    floats first = {0}, second = {0};
    UNROLLED (int i = 0; i < HALF_VECTORS; i++) {
        first = multiply_add(x[i], x[i], first);
        second = multiply_add(x[i + HALF_VECTORS], x[i + HALF_VECTORS], second);
    }
    float a = sum_of(first), b = sum_of(second);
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

/* `x` has been rotated. What rounding loses is left in it. */
INLINE void quantize_activations(struct block *block, floats x[BLOCK_VECTORS], int weight_bits) {
    /* AVX2 adds the products of two neighbours with saturation, so their sum is bounded too. */
    floats largest = magnitudes(x);
    UNROLLED (int i = 0; i < (NARROW_SUMS ? QUARTER : 0); i++) {
        largest = maximum(largest, absolute(x[i] + x[i + QUARTER]));
        largest = maximum(largest, absolute(x[i + 2 * QUARTER] + x[i + 3 * QUARTER]));
    }
    float by_size = maximum_of(largest) * (1.0f / 127) + 1e-20f;
    float by_length = longer_half(x) * (1.0f / (MAX_ACTIVATION_LENGTH - ROUNDING_LENGTH));
    /* What is not finite has spread over the block, and stays in its scale. */
    block->scale = NARROW_SUMS ? MAX(by_size, by_length) : by_size;

    floats inverse = splat(1.0f / block->scale), rounded[BLOCK_VECTORS], halves[2] = {0};
    UNROLLED (int i = 0; i < BLOCK_VECTORS; i++) {
        rounded[i] = nearest(x[i] * inverse);
        halves[i / HALF_VECTORS] += rounded[i];
        x[i] = multiply_add(rounded[i], splat(-block->scale), x[i]);
    }
    store_block_bytes(block->values, rounded);
    bool finite = block->scale < INFINITY; /* If not, the scale spoils the result anyway. */
    block->offset = finite ? block_offset(halves[0], halves[1], zero_point(weight_bits)) : 0;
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

/* As whole numbers, and zeros up to a multiple of PAGE, which only a head may lack. Returns their
 * scale: with 16 bits that bounds the length, and with 8 the largest value. */
INLINE float quantize_vector(int16_t *target, const float *source, int size, int bits) {
    int padded = DIVIDE_UP(size, PAGE) * PAGE;
    float copy[MAX_HEAD_SIZE];
    if (size < padded) {
        memset(copy + padded - PAGE, 0, PAGE * sizeof(float));
        source = memcpy(copy, source, size * sizeof(float));
    }
    floats sizes = {0};
    for (int i = 0; i < padded; i += LANES) {
        floats x = load(source + i);
        sizes = bits == 8 ? maximum(sizes, absolute(x)) : multiply_add(x, x, sizes);
    }
    float scale = bits == 8 ? maximum_of(sizes) / 127 : sqrtf(sum_of(sizes)) / MAX_LENGTH;
    scale += 1e-15f;
    float inverse = 1.0f / scale;
    for (int i = 0; i < padded; i += LANES) store_shorts(target + i, load(source + i) * inverse);
    return scale;
}

/* Writes block `column` of a row of an operation's output. */
INLINE void emit(const struct task *task, const struct output *output, int row, int column,
                 floats x[BLOCK_VECTORS]) {
    if (output->floats) {
        float *target = output->floats + (size_t)row * output->width + column * BLOCK;
        int count = output->width - column * BLOCK;
        float last[BLOCK], *whole = count < BLOCK ? last : target;
        UNROLLED (int i = 0; i < BLOCK_VECTORS; i++) store(whole + i * LANES, x[i]);
        if (count < BLOCK) memcpy(target, last, count * sizeof(float));
    }
    if (output->blocks) {
        size_t index = (size_t)row * (output->width / BLOCK) + column;
        if (output->balance) {
            UNROLLED (int i = 0; i < BLOCK_VECTORS; i++)
                x[i] *= load(output->balance + column * BLOCK + i * LANES);
            rotate(x);
        }
        int terms = output->remainders && task->rows[row].is_short ? 2 : 1;
        for (int i = 0; i < terms; i++) {
            struct block *block = (i ? output->remainders : output->blocks) + index;
            if (output->balance) quantize_activations(block, x, output->bits);
            else quantize_plainly(block, x);
        }
    }
}
