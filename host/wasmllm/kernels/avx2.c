/* x86 without VNNI: products are summed in 16 bits, which the scales guarantee is enough. */
#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "tasks.h"

BEGIN_TARGET("avx2,fma,f16c")
#define TILE_ROWS 4
#define STREAM_LOCALITY 0 /* Weights that are read once then leave the larger caches alone. */
#include "x86.h"

/* Sums wrap on the way, and the offset with them; only the final sum has to fit. */
INLINE int32_t block_offset(int first, int second, int zero_point) {
    return (int32_t)((uint16_t)(-zero_point * first) | (uint32_t)(-zero_point * second) << 16);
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
                UNROLLED (int half = 0; half < 2; half++) {
                    __m256i products = _mm256_maddubs_epi16(w[half], x);
                    dots[row][half] = _mm256_add_epi16(dots[row][half], products);
                    IN_REGISTER(dots[row][half]);
                }
            }
        }
        UNROLLED (int half = 0; half < 2; half++) {
            /* Each row's step in both halves of its lane: widening applies it for nothing. */
            __m128i bytes =
                _mm_loadl_epi64((const __m128i *)(tile.steps + block * PANEL + 8 * half));
            __m256i steps = _mm256_cvtepi8_epi16(_mm_unpacklo_epi8(bytes, bytes));
            UNROLLED (int row = 0; row < rows; row++) {
                floats dot = _mm256_cvtepi32_ps(_mm256_madd_epi16(dots[row][half], steps));
                floats scale = splat(input[row * tile.blocks].scale);
                sums[row][half] = multiply_add(dot, scale, sums[row][half]);
            }
        }
    }
    UNROLLED (int i = 0; i < 2 * rows; i++) store(tile.sums + i * LANES, sums[i / 2][i % 2]);
}
END_TARGET

const struct instruction_set avx2 = INSTRUCTION_SET("avx2");
#endif
