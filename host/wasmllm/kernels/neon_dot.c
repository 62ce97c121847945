/* 64-bit Arm with the dot product extension. */
#ifdef __aarch64__
#include <arm_neon.h>
#include <math.h>
#include <string.h>

#include "tasks.h"

#ifdef __clang__
BEGIN_TARGET("dotprod")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
#define LANES 4
#define TILE_ROWS 4
#define SIGNED_WEIGHTS 1
#include "operations.h"

INLINE floats multiply_add(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
INLINE floats maximum(floats a, floats b) { return vmaxq_f32(a, b); }

INLINE floats load_halves(const uint16_t *source) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source)));
}

INLINE floats load_bytes(const int8_t *source) {
    int32_t word;
    memcpy(&word, source, sizeof word);
    int16x8_t wide = vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(word)));
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(wide)));
}

INLINE integers load_byte_pairs(const int8_t *source) {
    return (integers)vmovl_s8(vld1_s8(source));
}

INLINE integers add_pair_products(integers sums, integers pairs, int32_t pair) {
    int16x4_t factors = vreinterpret_s16_s32(vdup_n_s32(pair));
    sums = vmlal_lane_s16(sums, vmovn_s32(pairs), factors, 0);
    return vmlal_lane_s16(sums, vshrn_n_s32(pairs, 16), factors, 1);
}

/* The instruction multiplies signed bytes. Flipping the top bit makes 8-bit weights so. */
INLINE integers block_offsets(floats first, floats second, int zero_point) {
    return (zero_point == 128 ? 0 : -zero_point) * to_integers(first + second);
}

INLINE int8x16_t load_weights(const uint8_t *part, int quad, int bits) {
    uint8x16_t w = vld1q_u8(part);
    if (bits == 8) return vreinterpretq_s8_u8(w ^ 128);
    return vreinterpretq_s8_u8(quad % 2 ? w >> 4 : w & 15);
}

INLINE void multiply_tile(struct tile tile, int rows, int bits) {
    memset(tile.sums, 0, rows * PANEL * sizeof(float));
    for (size_t block = 0; block < tile.blocks; block++) {
        prefetch_weights(&tile, block, bits);
        const struct block *input = tile.input + block;
        int8x16_t x[TILE_ROWS][2];
        UNROLLED (int row = 0; row < rows; row++) {
            x[row][0] = vld1q_s8(input[row * tile.blocks].values);
            x[row][1] = vld1q_s8(input[row * tile.blocks].values + 16);
        }
        UNROLLED (int part = 0; part < PANEL; part += LANES) {
            int8x16_t w[8];
            UNROLLED (int quad = 0; quad < 8; quad++)
                w[quad] =
                    load_weights(weights_line(&tile, block, quad, bits) + 4 * part, quad, bits);
            floats steps = load_bytes(tile.steps + block * PANEL + part);
            UNROLLED (int row = 0; row < rows; row++) {
                int32x4_t dot = vdupq_n_s32(bits == 8 ? 0 : input[row * tile.blocks].offset);
                UNROLLED (int half = 0; half < 2; half++) {
                    dot = vdotq_laneq_s32(dot, w[4 * half], x[row][half], 0);
                    dot = vdotq_laneq_s32(dot, w[4 * half + 1], x[row][half], 1);
                    dot = vdotq_laneq_s32(dot, w[4 * half + 2], x[row][half], 2);
                    dot = vdotq_laneq_s32(dot, w[4 * half + 3], x[row][half], 3);
                }
                float *sums = tile.sums + row * PANEL + part;
                floats scale = splat(input[row * tile.blocks].scale);
                store(sums, multiply_add(vcvtq_f32_s32(dot) * steps, scale, load(sums)));
            }
        }
    }
}

INLINE integers add_half_block(integers dots, const words weights[4],
                               const int8_t *activations, bool eight_bits) {
    (void)eight_bits;
    int8x16_t x = vld1q_s8(activations);
    int32x4_t dot = vdotq_laneq_s32((int32x4_t)dots, (int8x16_t)weights[0], x, 0);
    dot = vdotq_laneq_s32(dot, (int8x16_t)weights[1], x, 1);
    dot = vdotq_laneq_s32(dot, (int8x16_t)weights[2], x, 2);
    return (integers)vdotq_laneq_s32(dot, (int8x16_t)weights[3], x, 3);
}
END_TARGET

const struct instruction_set neon_dot = INSTRUCTION_SET("neon-dot");
#endif
