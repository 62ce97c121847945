/* x86 with the 256-bit dot product, as on Intel's desktop and laptop processors. */
#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "tasks.h"

BEGIN_TARGET("avx2,fma,f16c,avxvnni")
#include "x86.h"

INLINE integers add_pair_products(integers sums, integers pairs, int32_t pair) {
    __m256i factors = _mm256_set1_epi32(pair);
    return (integers)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)pairs, factors);
}

INLINE integers block_offsets(floats first, floats second, int zero_point) {
    return -zero_point * to_integers(first + second);
}

INLINE __m256i add_products(__m256i dots, __m256i weights, __m256i activations) {
    return _mm256_dpbusd_avx_epi32(dots, weights, activations);
}

INLINE floats times_steps(__m256i dots, __m128i steps) {
    return _mm256_cvtepi32_ps(dots) * _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(steps));
}

INLINE integers add_half_block(integers dots, const words weights[4],
                               const int8_t *activations, bool eight_bits) {
    (void)eight_bits;
    UNROLLED (int quad = 0; quad < 4; quad++) {
        __m256i x = _mm256_set1_epi32(load_word(activations, quad));
        dots = (integers)add_products((__m256i)dots, (__m256i)weights[quad], x);
    }
    return dots;
}
END_TARGET

const struct instruction_set avx_vnni = INSTRUCTION_SET("avx-vnni");
#endif
