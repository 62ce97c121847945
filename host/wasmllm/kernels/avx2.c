/* x86 without VNNI: products are summed in 16 bits, which the scales guarantee is enough. */
#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "tasks.h"

BEGIN_TARGET("avx2,fma,f16c")
#define TILE_ROWS 4
#include "x86.h"

/* Sums wrap on the way, and the offset with them; only the final sum has to fit. */
INLINE int32_t block_offset(int first, int second, int zero_point) {
    return (int32_t)((uint16_t)(-zero_point * first) | (uint32_t)(-zero_point * second) << 16);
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
                UNROLLED (int half = 0; half < 2; half++) {
                    __m256i products = _mm256_maddubs_epi16(w[half], x);
                    dots[row][half] = _mm256_add_epi16(dots[row][half], products);
                    IN_REGISTER(dots[row][half]);
                }
            }
        }
        UNROLLED (int half = 0; half < 2; half++) {
            /* Each row's step in both halves of its lane: widening applies it for nothing. */
            __m128i bytes = _mm_loadl_epi64((const __m128i *)(tile.steps + block * PANEL + 8 * half));
            __m256i steps = _mm256_cvtepi8_epi16(_mm_unpacklo_epi8(bytes, bytes));
            UNROLLED (int row = 0; row < rows; row++) {
                floats dot = _mm256_cvtepi32_ps(_mm256_madd_epi16(dots[row][half], steps));
                float *sums = tile.sums + row * PANEL + 8 * half;
                store(sums, multiply_add(dot, splat(input[row * tile.blocks].scale), load(sums)));
            }
        }
    }
}
END_TARGET

const struct instruction_set avx2 = INSTRUCTION_SET("avx2");
#endif
