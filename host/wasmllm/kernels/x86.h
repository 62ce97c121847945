/* The primitives that the x86 instruction sets share. */
#pragma once

#define LANES 8
#include "operations.h"

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE floats maximum(floats a, floats b) { return _mm256_max_ps(a, b); }

INLINE floats load_halves(const uint16_t *source) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)source));
}

INLINE __m256i widen_bytes(const int8_t *source) {
    return _mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)source));
}

INLINE floats load_bytes(const int8_t *source) { return _mm256_cvtepi32_ps(widen_bytes(source)); }

INLINE void store_halves(uint16_t *target, floats value) {
    _mm_storeu_si128((__m128i *)target, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

INLINE int32_t load_quad(const struct block *block, int quad) {
    int32_t word;
    memcpy(&word, block->values + 4 * quad, sizeof word);
    return word;
}

/* Four weights of each of the eight rows in one half of a panel. */
INLINE __m256i load_weights(const uint8_t *half, int quad, int bits) {
    __m256i bytes = _mm256_loadu_si256((const __m256i *)half);
    if (bits == 8) return bytes;
    return _mm256_and_si256(quad % 2 ? _mm256_srli_epi16(bytes, 4) : bytes, _mm256_set1_epi8(15));
}

/* Keeps the compiler from regrouping a chain of additions, which would run out of registers. */
#define IN_REGISTER(value) __asm__("" : "+x"(value))
