/* x86 with the 256-bit dot product, as on Intel's desktop and laptop processors. */
#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "tasks.h"

BEGIN_TARGET("avx2,fma,f16c,avxvnni")
#include "x86_tile.h"

INLINE int32_t block_offset(int first, int second, int zero_point) {
    return -zero_point * (first + second);
}

INLINE __m256i add_products(__m256i dots, __m256i weights, __m256i activations) {
    return _mm256_dpbusd_avx_epi32(dots, weights, activations);
}

INLINE floats times_steps(__m256i dots, __m128i steps) {
    return _mm256_cvtepi32_ps(dots) * _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(steps));
}

INLINE wide_integers add_half_block(wide_integers dots, const wide_words weights[4],
                                    const int8_t *activations, bool eight_bits) {
    (void)eight_bits;
    UNROLLED (int quad = 0; quad < 4; quad++) {
        __m256i x = _mm256_set1_epi32(load_quad(activations, quad));
        dots = (wide_integers)add_products((__m256i)dots, (__m256i)weights[quad], x);
    }
    return dots;
}
END_TARGET

const struct instruction_set avx_vnni = INSTRUCTION_SET("avx-vnni");
#endif
