/* x86 with the 512-bit dot product: one register holds four weights of each row of a panel. */
#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "tasks.h"

BEGIN_TARGET("prfchw,avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
#define LANES 16
#define TILE_ROWS 6
#define TILE_PANELS 2
#define TILE_QUERIES 8
#define TILE_STRIPS 2
/* How weights are fetched was tuned on Zen 5 for AMD, and on Ice Lake for the rest. */
#define FETCHES_NEAR __builtin_cpu_is("amd")
#define STREAMS_PAST_CACHES __builtin_cpu_is("amd")
#define STREAM_AHEAD_BYTES (__builtin_cpu_is("amd") ? 1024 : 256)
#include "operations.h"

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE floats maximum(floats a, floats b) { return _mm512_max_ps(a, b); }

INLINE floats load_halves(const uint16_t *source) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)source));
}

INLINE floats load_bytes(const int8_t *source) {
    return to_floats((integers)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)source)));
}

INLINE integers load_byte_pairs(const int8_t *source) {
    return (integers)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)source));
}

INLINE integers add_pair_products(integers sums, integers pairs, int32_t pair) {
    return (integers)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)pairs, _mm512_set1_epi32(pair));
}

INLINE integers add_quad_products(integers sums, words weights, int32_t quad) {
    return (integers)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, _mm512_set1_epi32(quad));
}

/* A dot product that starts from the bits of ROUNDER ends as those of ROUNDER plus itself. So it
 * needs no conversion, and the multiplication by its step takes ROUNDER away again. */
INLINE integers block_offsets(floats first, floats second, int zero_point) {
    return (integers)(ROUNDER - (float)zero_point * (first + second));
}

INLINE void multiply_tile(struct tile tile, int rows, int bits) {
    floats sums[TILE_ROWS][TILE_PANELS] = {0};
    for (size_t block = 0; block < tile.blocks; block++) {
        prefetch_weights(&tile, block, bits);
        const struct block *input = tile.input + block;
        integers dots[TILE_ROWS][TILE_PANELS];
        UNROLLED (int row = 0; row < rows; row++)
            dots[row][0] = dots[row][1] = (integers){0} + input[row * tile.blocks].offset;
        UNROLLED (int quad = 0; quad < 8; quad++) {
            words w[TILE_PANELS];
            UNROLLED (int panel = 0; panel < TILE_PANELS; panel++) {
                const uint8_t *line = weights_line(&tile, panel * tile.blocks + block, quad, bits);
                memcpy(w + panel, line, LINE);
                if (bits == 4) w[panel] = w[panel] >> quad % 2 * 4 & 0x0f0f0f0f;
            }
            UNROLLED (int row = 0; row < rows; row++) {
                int32_t x = load_word(input[row * tile.blocks].values, quad);
                UNROLLED (int panel = 0; panel < TILE_PANELS; panel++)
                    dots[row][panel] = add_quad_products(dots[row][panel], w[panel], x);
            }
        }
        UNROLLED (int panel = 0; panel < TILE_PANELS; panel++) {
            floats steps = load_bytes(tile.steps + (panel * tile.blocks + block) * PANEL);
            UNROLLED (int row = 0; row < rows; row++) {
                floats dot = multiply_add((floats)dots[row][panel], steps, steps * -ROUNDER);
                floats scale = splat(input[row * tile.blocks].scale);
                sums[row][panel] = multiply_add(dot, scale, sums[row][panel]);
            }
        }
    }
    UNROLLED (int row = 0; row < rows; row++)
        UNROLLED (int panel = 0; panel < TILE_PANELS; panel++)
            store(tile.sums + (panel * ROW_GROUP + row) * PANEL, sums[row][panel]);
}

INLINE integers add_half_block(integers dots, const words weights[4], const int8_t *activations,
                               bool eight_bits) {
    (void)eight_bits;
    UNROLLED (int quad = 0; quad < 4; quad++)
        dots = add_quad_products(dots, weights[quad], load_word(activations, quad));
    return dots;
}
END_TARGET

const struct instruction_set avx512_vnni = INSTRUCTION_SET("avx512-vnni");
#endif
