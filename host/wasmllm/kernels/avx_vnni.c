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
                __m256i x = _mm256_set1_epi32(load_quad(&input[row * tile.blocks], quad));
                UNROLLED (int half = 0; half < 2; half++)
                    dots[row][half] = _mm256_dpbusd_avx_epi32(dots[row][half], w[half], x);
            }
        }
        UNROLLED (int half = 0; half < 2; half++) {
            floats steps = load_bytes(tile.steps + block * PANEL + 8 * half);
            UNROLLED (int row = 0; row < rows; row++) {
                floats dot = _mm256_cvtepi32_ps(dots[row][half]) * steps;
                floats scale = splat(input[row * tile.blocks].scale);
                sums[row][half] = multiply_add(dot, scale, sums[row][half]);
            }
        }
    }
    UNROLLED (int i = 0; i < 2 * rows; i++) store(tile.sums + i * LANES, sums[i / 2][i % 2]);
}
END_TARGET

const struct instruction_set avx_vnni = INSTRUCTION_SET("avx-vnni");
#endif
