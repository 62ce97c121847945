/* The x86 instruction sets with 256-bit registers: two of them hold a line of a panel. */
#pragma once

#define TILE_ROWS 4
#define LANES 8
#include "operations.h"

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE floats maximum(floats a, floats b) { return _mm256_max_ps(a, b); }

INLINE floats load_halves(const uint16_t *source) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)source));
}

INLINE floats load_bytes(const int8_t *source) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)source)));
}

INLINE integers load_byte_pairs(const int8_t *source) {
    return (integers)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)source));
}

INLINE __m256i add_products(__m256i dots, __m256i weights, __m256i activations);
INLINE floats times_steps(__m256i dots, __m128i steps);

/* Four weights of each of the eight rows in one half of a panel. */
INLINE __m256i load_weights(const uint8_t *half, int quad, int bits) {
    __m256i bytes = _mm256_loadu_si256((const __m256i *)half);
    if (bits == 8) return bytes;
    return _mm256_and_si256(quad % 2 ? _mm256_srli_epi16(bytes, 4) : bytes, _mm256_set1_epi8(15));
}

INLINE void multiply_tile(struct tile tile, int rows, int bits) {
    floats sums[TILE_ROWS][2];
    UNROLLED (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = splat(0);
    for (size_t block = 0; block < tile.blocks; block++) {
        prefetch_weights(&tile, block, bits);
        const struct block *input = tile.input + block;
        __m256i dots[TILE_ROWS][2];
        UNROLLED (int row = 0; row < rows; row++)
            dots[row][0] = dots[row][1] = _mm256_set1_epi32(input[row * tile.blocks].offset);
        UNROLLED (int quad = 0; quad < 8; quad++) {
            const uint8_t *line = weights_line(&tile, block, quad, bits);
            __m256i w[2] = {load_weights(line, quad, bits), load_weights(line + 32, quad, bits)};
            UNROLLED (int row = 0; row < rows; row++) {
                __m256i x = _mm256_set1_epi32(load_word(input[row * tile.blocks].values, quad));
                UNROLLED (int half = 0; half < 2; half++)
                    dots[row][half] = add_products(dots[row][half], w[half], x);
            }
        }
        UNROLLED (int half = 0; half < 2; half++) {
            __m128i steps =
                _mm_loadl_epi64((const __m128i *)(tile.steps + block * PANEL + 8 * half));
            UNROLLED (int row = 0; row < rows; row++) {
                floats dot = times_steps(dots[row][half], steps);
                floats scale = splat(input[row * tile.blocks].scale);
                sums[row][half] = multiply_add(dot, scale, sums[row][half]);
            }
        }
    }
    UNROLLED (int i = 0; i < 2 * rows; i++) store(tile.sums + i * LANES, sums[i / 2][i % 2]);
}
