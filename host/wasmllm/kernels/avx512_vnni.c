/* x86 with the 512-bit dot product: one register holds four weights of each row of a panel. */
#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "tasks.h"

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512vnni")
#define TILE_ROWS 8
#define WIDE_LANES 16
#include "x86.h"

INLINE int32_t block_offset(int first, int second, int zero_point) {
    return -zero_point * (first + second);
}

INLINE void multiply_tile(struct tile tile, int rows, int bits) {
    __m512 sums[TILE_ROWS];
    UNROLLED (int row = 0; row < rows; row++) sums[row] = _mm512_setzero_ps();
    for (size_t block = 0; block < tile.blocks; block++) {
        prefetch_weights(&tile, block, bits);
        const struct block *input = tile.input + block;
        __m512i dots[TILE_ROWS];
        UNROLLED (int row = 0; row < rows; row++)
            dots[row] = _mm512_set1_epi32(input[row * tile.blocks].offset);
        UNROLLED (int quad = 0; quad < 8; quad++) {
            __m512i w = _mm512_loadu_si512(weights_line(&tile, block, quad, bits));
            if (bits == 4)
                w = _mm512_and_si512(quad % 2 ? _mm512_srli_epi16(w, 4) : w, _mm512_set1_epi8(15));
            UNROLLED (int row = 0; row < rows; row++) {
                __m512i x = _mm512_set1_epi32(load_quad(input[row * tile.blocks].values, quad));
                dots[row] = _mm512_dpbusd_epi32(dots[row], w, x);
            }
        }
        __m128i bytes = _mm_loadu_si128((const __m128i *)(tile.steps + block * PANEL));
        __m512 steps = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(bytes));
        UNROLLED (int row = 0; row < rows; row++) {
            __m512 dot = _mm512_mul_ps(_mm512_cvtepi32_ps(dots[row]), steps);
            __m512 scale = _mm512_set1_ps(input[row * tile.blocks].scale);
            sums[row] = _mm512_fmadd_ps(dot, scale, sums[row]);
        }
    }
    UNROLLED (int row = 0; row < rows; row++) _mm512_storeu_ps(tile.sums + row * PANEL, sums[row]);
}

INLINE wide_integers add_half_block(wide_integers dots, const wide_words weights[4],
                                    const int8_t *activations, bool eight_bits) {
    (void)eight_bits;
    UNROLLED (int quad = 0; quad < 4; quad++) {
        __m512i x = _mm512_set1_epi32(load_quad(activations, quad));
        dots = (wide_integers)_mm512_dpbusd_epi32((__m512i)dots, (__m512i)weights[quad], x);
    }
    return dots;
}

INLINE wide_integers pair_products(wide_integers pairs, int32_t pair) {
    return (wide_integers)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi32(pair));
}

INLINE wide_floats wide_halves(const uint16_t *source) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)source));
}

INLINE wide_floats wide_multiply_add(wide_floats a, wide_floats b, wide_floats c) {
    return _mm512_fmadd_ps(a, b, c);
}
END_TARGET

const struct instruction_set avx512_vnni = INSTRUCTION_SET("avx512-vnni");
#endif
