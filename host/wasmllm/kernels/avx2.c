/* x86 without VNNI: products are summed in 16 bits, which the scales guarantee is enough. */
#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "tasks.h"

BEGIN_TARGET("avx2,fma,f16c")
#define STREAMS_PAST_CACHES true
#define SIGNED_WEIGHTS 1
#define NARROW_SUMS 1
#include "x86.h"

INLINE integers add_pair_products(integers sums, integers pairs, int32_t pair) {
    __m256i products = _mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi32(pair));
    return (integers)_mm256_add_epi32((__m256i)sums, products);
}

/* Sums wrap on the way, and the offset with them; only the final sum has to fit. */
INLINE integers block_offsets(floats first, floats second, int zero_point) {
    words low = (words)to_integers(first * -(float)zero_point);
    return (integers)((low & 0xffff) | (words)to_integers(second * -(float)zero_point) << 16);
}

INLINE __m256i add_products(__m256i dots, __m256i weights, __m256i activations) {
    dots = _mm256_add_epi16(dots, _mm256_maddubs_epi16(weights, activations));
    /* Keeps the compiler from regrouping the additions, which would run out of registers. */
    __asm__("" : "+x"(dots));
    return dots;
}

/* With a row's step in both halves of its lane, widening applies it for nothing. */
INLINE floats times_steps(__m256i dots, __m128i steps) {
    __m256i pairs = _mm256_cvtepi8_epi16(_mm_unpacklo_epi8(steps, steps));
    return _mm256_cvtepi32_ps(_mm256_madd_epi16(dots, pairs));
}

INLINE integers add_half_block(integers dots, const words weights[4],
                               const int8_t *activations, bool eight_bits) {
    /* 16 bits hold four products with weights of up to 6 bits, and two with a byte's magnitude. */
    __m256i sum = _mm256_setzero_si256();
    UNROLLED (int quad = 0; quad < 4; quad++) {
        __m256i w = (__m256i)weights[quad], x = _mm256_set1_epi32(load_word(activations, quad));
        if (eight_bits) x = _mm256_sign_epi8(x, w), w = _mm256_abs_epi8(w);
        sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16(w, x));
        if (eight_bits || quad % 2) {
            dots += (integers)_mm256_madd_epi16(sum, _mm256_set1_epi16(1));
            sum = _mm256_setzero_si256();
        }
    }
    return dots;
}
END_TARGET

const struct instruction_set avx2 = INSTRUCTION_SET("avx2");
#endif
