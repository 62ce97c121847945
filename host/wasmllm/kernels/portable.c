/* For any processor, and the reference for the others: it sums in 32 bits, and cannot overflow. */
#define LANES 4
#define TILE_ROWS 1
#include "operations.h"

INLINE floats multiply_add(floats a, floats b, floats c) { return a * b + c; }

INLINE floats maximum(floats a, floats b) {
    integers greater = a > b;
    return (floats)((greater & (integers)a) | (~greater & (integers)b));
}

/* Scaling by 2^112 moves the exponent's bias, and is right for subnormal halves too. */
INLINE floats load_halves(const uint16_t *source) {
    words half = {source[0], source[1], source[2], source[3]};
    return (floats)((half & 0x8000) << 16 | (half & 0x7fff) << 13) * 0x1p112f;
}

INLINE floats load_bytes(const int8_t *source) {
    return __builtin_convertvector((integers){source[0], source[1], source[2], source[3]}, floats);
}

INLINE integers load_byte_pairs(const int8_t *source) {
    words pairs;
    UNROLLED (int lane = 0; lane < LANES; lane++)
        pairs[lane] = (uint16_t)source[2 * lane] | (uint32_t)source[2 * lane + 1] << 16;
    return (integers)pairs;
}

INLINE integers add_pair_products(integers sums, integers pairs, int32_t pair) {
    integers low = (integers)((words)pairs << 16) >> 16;
    return (integers)((words)sums + (words)(low * (int16_t)pair) +
                      (words)((pairs >> 16) * (pair >> 16)));
}

INLINE integers block_offsets(floats first, floats second, int zero_point) {
    return -zero_point * to_integers(first + second);
}

INLINE void multiply_tile(struct tile tile, int rows, int bits) {
    (void)rows;
    float sums[PANEL] = {0};
    for (size_t block = 0; block < tile.blocks; block++) {
        prefetch_weights(&tile, block, bits);
        const struct block *input = tile.input + block;
        int32_t dots[PANEL] = {0};
        for (int quad = 0; quad < 8; quad++) {
            const uint8_t *line = weights_line(&tile, block, quad, bits);
            int shift = bits == 4 && quad % 2 ? 4 : 0, mask = (1 << bits) - 1;
            const int8_t *x = input->values + 4 * quad;
            for (int row = 0; row < PANEL; row++)
                for (int i = 0; i < 4; i++)
                    dots[row] += (int16_t)((line[4 * row + i] >> shift & mask) * x[i]);
        }
        for (int row = 0; row < PANEL; row++) {
            int32_t dot = (dots[row] + input->offset) * tile.steps[block * PANEL + row];
            sums[row] += (float)dot * input->scale;
        }
    }
    memcpy(tile.sums, sums, sizeof sums);
}

INLINE integers add_half_block(integers dots, const words weights[4],
                               const int8_t *activations, bool eight_bits) {
    (void)eight_bits;
    UNROLLED (int i = 0; i < 16; i++)
        dots += (integers)(weights[i / 4] >> i % 4 * 8 & 255) * activations[i];
    return dots;
}

const struct instruction_set portable = INSTRUCTION_SET("portable");
