/* x86 without VNNI: products are summed in 16 bits, which the scales guarantee is enough. */
#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "tasks.h"

BEGIN_TARGET("avx2,fma,f16c")
#define STREAM_LOCALITY 0 /* Weights that are read once then leave the larger caches alone. */
#include "x86_tile.h"

/* Sums wrap on the way, and the offset with them; only the final sum has to fit. */
INLINE int32_t block_offset(int first, int second, int zero_point) {
    return (int32_t)((uint16_t)(-zero_point * first) | (uint32_t)(-zero_point * second) << 16);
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
END_TARGET

const struct instruction_set avx2 = INSTRUCTION_SET("avx2");
#endif
