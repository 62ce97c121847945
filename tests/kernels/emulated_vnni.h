/* Put before the VNNI tiles, this makes them run on AVX2, with SIMDe for what that lacks.
 * QEMU emulates neither kind of VNNI.
 */
#include <immintrin.h>
#include <simde/x86/avx512/cvt.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/set1.h>

#include "tasks.h"

#undef BEGIN_TARGET
#undef END_TARGET
#define BEGIN_TARGET(features)
#define END_TARGET

/* SIMDe 0.7 lacks these conversions. */
static inline simde__m512i bytes_to_integers(__m128i source) {
    simde__m512i_private target;
    for (int i = 0; i < 16; i++) target.i32[i] = simde__m128i_to_private(source).i8[i];
    return simde__m512i_from_private(target);
}

static inline simde__m512 halves_to_floats(__m256i source) {
    simde__m512_private target;
    for (int i = 0; i < 16; i++) target.f32[i] = _cvtsh_ss(simde__m256i_to_private(source).u16[i]);
    return simde__m512_from_private(target);
}

#define __m512 simde__m512
#define __m512i simde__m512i
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#define _mm512_cvtepi8_epi16 simde_mm512_cvtepi8_epi16
#define _mm512_cvtepi8_epi32 bytes_to_integers
#define _mm512_cvtph_ps halves_to_floats
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#define _mm512_dpwssd_epi32 simde_mm512_dpwssd_epi32
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_max_ps simde_mm512_max_ps
#define _mm512_set1_epi32 simde_mm512_set1_epi32
