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
typedef uint16_t shorts __attribute__((vector_size(2 * LANES)));

enum { BLOCK_VECTORS = BLOCK / LANES, PANEL_VECTORS = PANEL / LANES };

/* A matrix's panels come in pairs, which make one block of the output. */
enum { PAIR = BLOCK / PANEL };

INLINE floats multiply_add(floats a, floats b, floats c);
INLINE floats maximum(floats a, floats b);
INLINE floats load_halves(const uint16_t *source);
INLINE floats load_bytes(const int8_t *source);

/* 2 * LANES signed bytes, as a pair of 16-bit numbers in each lane. */
INLINE integers load_byte_pairs(const int8_t *source);

/* `sums` plus, in each lane, the product of its two 16-bit numbers with those of `pair`. */
INLINE integers add_pair_products(integers sums, integers pairs, int32_t pair);

#define FOUR_LANES(f, x, n) f(n, x), f(n + 1, x), f(n + 2, x), f(n + 3, x)
#define EIGHT_LANES(f, x, n) FOUR_LANES(f, x, n), FOUR_LANES(f, x, n + 4)
#if LANES == 16
#define EACH_LANE(f, x) EIGHT_LANES(f, x, 0), EIGHT_LANES(f, x, 8)
#elif LANES == 8
#define EACH_LANE(f, x) EIGHT_LANES(f, x, 0)
#else
#define EACH_LANE(f, x) FOUR_LANES(f, x, 0)
#endif
#define SAME(lane, x) (x)
#define PARTNER(lane, distance) (((lane) ^ (distance)) % LANES)
#define SIGN(lane, distance) ((lane) & (distance) ? -1.0f : 1.0f)

#ifdef __clang__
#define SHUFFLE(a, b, source, x) __builtin_shufflevector(a, b, EACH_LANE(source, x))
#else
#define SHUFFLE(a, b, source, x) __builtin_shuffle(a, b, (integers){EACH_LANE(source, x)})
#endif

/* Exchanges the lanes that lie a constant power of two apart. */
#define SWAP(v, distance) SHUFFLE(v, v, PARTNER, distance)

INLINE floats splat(float value) { return (floats){EACH_LANE(SAME, value)}; }

INLINE floats load(const float *source) {
    floats value;
    memcpy(&value, source, sizeof value);
    return value;
}

INLINE void store(float *target, floats value) { memcpy(target, &value, sizeof value); }

INLINE int32_t load_word(const void *source, int index) {
    int32_t word;
    memcpy(&word, (const char *)source + index * sizeof word, sizeof word);
    return word;
}

INLINE void prefetch_bytes(uintptr_t address, int count) {
    for (int i = 0; i < count; i += LINE) __builtin_prefetch((const void *)(address + i));
}

INLINE floats to_floats(integers x) { return __builtin_convertvector(x, floats); }
INLINE integers to_integers(floats x) { return __builtin_convertvector(x, integers); }
INLINE floats where(integers mask, floats x) { return (floats)((integers)x & mask); }
INLINE floats absolute(floats x) { return (floats)((integers)x & INT32_MAX); }
INLINE floats clamp(floats x, float low, float high) {
    return -maximum(-maximum(x, splat(low)), splat(-high));
}

INLINE float sum_of(floats x) {
    if (LANES > 8) x += SWAP(x, 8);
    if (LANES > 4) x += SWAP(x, 4);
    x += SWAP(x, 2);
    return (x + SWAP(x, 1))[0];
}

INLINE float maximum_of(floats x) {
    if (LANES > 8) x = maximum(x, SWAP(x, 8));
    if (LANES > 4) x = maximum(x, SWAP(x, 4));
    x = maximum(x, SWAP(x, 2));
    return maximum(x, SWAP(x, 1))[0];
}

#define OWN(lane, distance) (lane) + ((lane) & (distance) ? LANES : 0)
#define OTHER(lane, distance) PARTNER(lane, distance) + ((lane) & (distance) ? LANES : 0)

/* Lane i is the sum or the maximum of x[i], with the bits that `sum_of` or `maximum_of` gives.
 * Those wait for every step, where this has others to do. It spoils `x`. */
INLINE floats fold_each(floats x[LANES], bool sum) {
#define FOLD(distance)                                                     \
    UNROLLED (int i = 0; i < (distance < LANES ? distance : 0); i++) {     \
        floats own = SHUFFLE(x[i], x[i + distance], OWN, distance);        \
        floats other = SHUFFLE(x[i], x[i + distance], OTHER, distance);    \
        x[i] = sum ? own + other : maximum(own, other);                    \
    }
    FOLD(8) FOLD(4) FOLD(2) FOLD(1)
#undef FOLD
    return x[0];
}

INLINE floats sums_of(floats x[LANES]) { return fold_each(x, true); }
INLINE floats maxima_of(floats x[LANES]) { return fold_each(x, false); }

INLINE floats square_roots(floats x) {
    UNROLLED (int lane = 0; lane < LANES; lane++) x[lane] = sqrtf(x[lane]);
    return x;
}

/* Adding this rounds a small float to an integer, and leaves that integer in the low bits. */
#define ROUNDER 0x1.8p23f

INLINE floats nearest(floats x) { return x + ROUNDER - ROUNDER; }

/* Their bits, in the low half of each lane. */
INLINE words load_shorts(const void *source) {
    shorts bits;
    memcpy(&bits, source, sizeof bits);
    return __builtin_convertvector(bits, words);
}

INLINE void store_shorts(int16_t *target, floats value) {
    shorts rounded = __builtin_convertvector((words)(value + ROUNDER), shorts);
    memcpy(target, &rounded, sizeof rounded);
}

#define LOG2_E 1.44269504f

/* For x within 126 of 0. The relative error is below 4e-6, and the result is exactly 1 at 0. */
INLINE floats power_of_two(floats x) {
    floats whole = x + ROUNDER, rest = x - (whole - ROUNDER);
    floats series = multiply_add(rest, splat(0.00958285f), splat(0.0559064f));
    series = multiply_add(series, rest, splat(0.240241f));
    series = multiply_add(series, rest, splat(0.693124f));
    series = multiply_add(series, rest, splat(1.0f));
    return (floats)((words)series + ((words)whole << 23));
}

/* For x up to 0. What is negligible becomes exactly 0, and so never a slow subnormal number. */
INLINE floats decay(floats x) { return where(x > -60.0f, power_of_two(x)); }

INLINE floats logistic(floats x) {
    return 1.0f / (1.0f + power_of_two(clamp(x * -LOG2_E, -60.0f, 60.0f)));
}

/* x times the normal distribution function. The series is a minimax fit to the logarithm of its
 * tail, good to 6e-7 in the result. It falls without end, so it needs no bound. */
INLINE floats gelu(floats x) {
    floats size = absolute(x), square = x * x;
    floats high = multiply_add(size, splat(-0.00048811726f), splat(0.0071988055f));
    floats middle = multiply_add(size, splat(-0.052146803f), splat(-0.45959571f));
    floats low = multiply_add(size, splat(-1.1510006f), splat(-1.0f));
    floats series = multiply_add(multiply_add(high, square, middle), square, low);
    return multiply_add(-size, decay(series), maximum(x, splat(0)));
}

INLINE floats activated(floats x, enum activation activation) {
    if (activation == SILU) return x * logistic(x);
    if (activation == GELU) return gelu(x);
    if (activation == GELU_TANH) return x * logistic(x * (1.59576912f + 0.0713548163f * x * x));
    if (activation == RELU) return maximum(splat(0), x); /* This order keeps a NaN. */
    return 2.0f * logistic(2.0f * x) - 1.0f;
}

/* A loop for each, so that its constants stay in registers. */
static void activate(float *values, int count, enum activation activation) {
#define CASE(kind)                                                      \
    for (int i = 0; activation == kind && i < count; i += LANES)        \
        store(values + i, activated(load(values + i), kind));
    CASE(SILU) CASE(GELU) CASE(GELU_TANH) CASE(RELU) CASE(TANH)
#undef CASE
}
