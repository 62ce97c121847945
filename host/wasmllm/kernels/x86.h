/* The primitives that the x86 instruction sets share. */
#pragma once

#define LANES 8
#include "operations.h"

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE floats maximum(floats a, floats b) { return _mm256_max_ps(a, b); }

INLINE floats load_halves(const uint16_t *source) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)source));
}

INLINE floats load_bytes(const int8_t *source) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)source)));
}

INLINE void store_halves(uint16_t *target, floats value) {
    _mm_storeu_si128((__m128i *)target, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

INLINE int32_t load_quad(const int8_t *values, int quad) {
    int32_t word;
    memcpy(&word, values + 4 * quad, sizeof word);
    return word;
}
