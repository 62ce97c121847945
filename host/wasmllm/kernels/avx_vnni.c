/* x86 with the 256-bit dot product, as on Intel's desktop and laptop processors. */
#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "tasks.h"

BEGIN_TARGET("avx2,fma,f16c,avxvnni")
#define TILE_ROWS 4
#include "x86.h"

INLINE int32_t block_offset(int first, int second, int zero_point) {
    return -zero_point * (first + second);
}

INLINE void multiply_tile(struct tile tile, int rows, int bits) {
    memset(tile.sums, 0, rows * PANEL * sizeof(float));
    for (int block = 0; block < tile.blocks; block++) {
        prefetch_weights(&tile, block);
        const uint8_t *weights = tile.values + block * bits * LINE;
        const struct block *input = tile.input + block;
        __m256i dots[TILE_ROWS][2];
        UNROLLED (int row = 0; row < rows; row++)
            dots[row][0] = dots[row][1] = _mm256_set1_epi32(input[row * tile.blocks].offset);
        UNROLLED (int quad = 0; quad < 8; quad++) {
            __m256i w[2] = {load_weights(weights, quad, 0, bits),
                            load_weights(weights, quad, 1, bits)};
            UNROLLED (int row = 0; row < rows; row++) {
                __m256i x = _mm256_set1_epi32(load_quad(&input[row * tile.blocks], quad));
                UNROLLED (int half = 0; half < 2; half++)
                    dots[row][half] = _mm256_dpbusd_avx_epi32(dots[row][half], w[half], x);
            }
        }
        UNROLLED (int half = 0; half < 2; half++) {
            floats steps = load_bytes(tile.steps + block * PANEL + 8 * half);
            UNROLLED (int row = 0; row < rows; row++) {
                floats dot = _mm256_cvtepi32_ps(dots[row][half]) * steps;
                float *sums = tile.sums + row * PANEL + 8 * half;
                store(sums, multiply_add(dot, splat(input[row * tile.blocks].scale), load(sums)));
            }
        }
    }
}
END_TARGET

const struct instruction_set avx_vnni = INSTRUCTION_SET("avx-vnni");
#endif
