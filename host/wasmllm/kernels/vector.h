/* Vectors of LANES floats. An instruction set defines LANES and the primitives declared here. */
#pragma once

#include <math.h>
#include <string.h>

#include "tasks.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16") for

/* Repeats a statement for each size of a tile, so that each is compiled with a constant. */
#define EACH_COUNT(statement)                                                                  \
    statement(1) statement(2) statement(3) statement(4) statement(5) statement(6) statement(7) \
        statement(8)

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

enum { BLOCK_VECTORS = BLOCK / LANES };

INLINE floats multiply_add(floats a, floats b, floats c);
INLINE floats maximum(floats a, floats b);
INLINE floats load_halves(const uint16_t *source);
INLINE floats load_bytes(const int8_t *source);
INLINE void store_halves(uint16_t *target, floats value);

#if LANES == 8
#define EACH_LANE(f, x) f(0, x), f(1, x), f(2, x), f(3, x), f(4, x), f(5, x), f(6, x), f(7, x)
#else
#define EACH_LANE(f, x) f(0, x), f(1, x), f(2, x), f(3, x)
#endif
#define SAME(lane, x) (x)
#define PARTNER(lane, distance) (((lane) ^ (distance)) % LANES)
#define SIGN(lane, distance) ((lane) & (distance) ? -1.0f : 1.0f)

/* Exchanges the lanes that lie a constant power of two apart. */
#ifdef __clang__
#define SWAP(v, distance) __builtin_shufflevector(v, v, EACH_LANE(PARTNER, distance))
#else
#define SWAP(v, distance) __builtin_shuffle(v, (integers){EACH_LANE(PARTNER, distance)})
#endif

INLINE floats splat(float value) { return (floats){EACH_LANE(SAME, value)}; }

INLINE floats load(const float *source) {
    floats value;
    memcpy(&value, source, sizeof value);
    return value;
}

INLINE void store(float *target, floats value) { memcpy(target, &value, sizeof value); }

INLINE floats absolute(floats x) { return (floats)((integers)x & INT32_MAX); }
INLINE floats clamp(floats x, float low, float high) {
    return -maximum(-maximum(x, splat(low)), splat(-high));
}

INLINE float sum_of(floats x) {
    if (LANES == 8) x += SWAP(x, 4);
    x += SWAP(x, 2);
    return (x + SWAP(x, 1))[0];
}

INLINE float maximum_of(floats x) {
    if (LANES == 8) x = maximum(x, SWAP(x, 4));
    x = maximum(x, SWAP(x, 2));
    return maximum(x, SWAP(x, 1))[0];
}

/* Adding this rounds a small float to an integer, and leaves that integer in the low bits. */
#define ROUNDER 0x1.8p23f

INLINE floats nearest(floats x) { return x + ROUNDER - ROUNDER; }

/* Relative error below 3e-6. Exactly 1 at 0, and exactly 0 far below it. */
INLINE floats exponential(floats x) {
    x = clamp(x, -88.0f, 88.0f);
    floats power = multiply_add(x, splat(1.44269504f), splat(ROUNDER));
    floats rest = multiply_add(power - ROUNDER, splat(-0.693147181f), x);
    floats series = multiply_add(rest, splat(0.00828929f), splat(0.0418978f));
    series = multiply_add(series, rest, splat(0.166676f));
    series = multiply_add(series, rest, splat(0.499991f));
    series = multiply_add(series, rest, splat(1.0f));
    series = multiply_add(series, rest, splat(1.0f));
    return series * (floats)(((words)power + 127) << 23);
}

INLINE floats logistic(floats x) { return 1.0f / (1.0f + exponential(-x)); }

/* x times the normal distribution function, by formula 7.1.26 of Abramowitz and Stegun. */
INLINE floats gelu(floats x) {
    floats t = 1.0f / multiply_add(absolute(x), splat(0.3275911f * 0.70710678f), splat(1.0f));
    floats series = multiply_add(t, splat(1.061405429f), splat(-1.453152027f));
    series = multiply_add(series, t, splat(1.421413741f));
    series = multiply_add(series, t, splat(-0.284496736f));
    series = multiply_add(series, t, splat(0.254829592f));
    floats tail = series * t * exponential(x * x * -0.5f);
    return multiply_add(absolute(x) * -0.5f, tail, maximum(x, splat(0)));
}

static void activate(float *values, int count, enum activation activation) {
    for (int i = 0; i < count; i += LANES) {
        floats x = load(values + i);
        if (activation == SILU) x *= logistic(x);
        if (activation == GELU) x = gelu(x);
        if (activation == GELU_TANH) x *= logistic(x * (1.59576912f + 0.0713548163f * x * x));
        if (activation == RELU) x = maximum(x, splat(0));
        if (activation == TANH) x = 2.0f * logistic(2.0f * x) - 1.0f;
        store(values + i, x);
    }
}
