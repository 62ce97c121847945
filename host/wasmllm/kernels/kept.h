/* Weights that arrived quantised, multiplied as they are. kernels.h describes their panels.
 *
 * One tile serves every instruction set. It unpacks a block into bytes, in registers, and every
 * row of activations then passes over those.
 */
#pragma once

#include "quantize.h"

/* Whether the instruction set needs 8-bit weights to be signed. Narrower ones never are. */
#ifndef SIGNED_WEIGHTS
#define SIGNED_WEIGHTS 0
#endif

enum { KEPT_AHEAD_BYTES = 384 };

/* `dots` plus, in each lane, the product of its 16 weights with 16 activations. */
INLINE integers add_half_block(integers dots, const words weights[4],
                               const int8_t *activations, bool eight_bits);

/* A block of LANES rows. In half h, a weight is value * steps[h] + counts[h] * unit. */
struct unpacked {
    words values[8];
    floats steps[2], unit;
    integers counts; /* Two 16-bit numbers in each lane. */
};

/* What a tile is compiled for. */
enum kept_shape { WHOLE_BLOCKS, HALF_BLOCKS, WHOLE_BYTES };

INLINE enum kept_shape shape_of(const struct kept_panel *panel) {
    if (panel->bits == 8) return WHOLE_BYTES;
    return panel->scaling >= TWO_STEPS ? HALF_BLOCKS : WHOLE_BLOCKS;
}

INLINE words load_field(const uint8_t *lines, size_t plane_bytes, int quad, int bits) {
    words line;
    memcpy(&line, lines + quad * bits / 8 * plane_bytes, sizeof line);
    return line >> quad * bits % 8 & 0x01010101u * ((1 << bits) - 1);
}

INLINE void load_values(words values[8], const uint8_t *lines, size_t plane_bytes, int low,
                        int high) {
    UNROLLED (int quad = 0; quad < 8; quad++) {
        values[quad] = load_field(lines, plane_bytes, quad, low);
        if (high)
            values[quad] |= load_field(lines + low * plane_bytes, plane_bytes, quad, high) << low;
        if (low == 8 && SIGNED_WEIGHTS) values[quad] ^= 0x80808080u;
    }
}

INLINE void unpack(struct unpacked *w, const struct kept_panel *panel, size_t block, int row,
                   enum kept_shape shape) {
    const uint8_t *lines = panel->values + block * LINE + 4 * row;
    int bits = shape == WHOLE_BYTES ? 8 : panel->bits;
    if (shape == WHOLE_BYTES) load_values(w->values, lines, panel->plane_bytes, 8, 0);
    else if (bits == 4) load_values(w->values, lines, panel->plane_bytes, 4, 0);
    else if (shape == WHOLE_BLOCKS) load_values(w->values, lines, panel->plane_bytes, 4, 1);
    else if (bits == 6) load_values(w->values, lines, panel->plane_bytes, 4, 2);
    else if (bits == 3) load_values(w->values, lines, panel->plane_bytes, 2, 1);
    else load_values(w->values, lines, panel->plane_bytes, 2, 0);

    const uint16_t *steps = panel->steps + block * PANEL + row;
    if (shape == WHOLE_BYTES || (shape == WHOLE_BLOCKS && panel->scaling <= HALF_AND_MINIMUM)) {
        w->steps[0] = w->steps[1] = w->unit = load_halves(steps);
        int count = bits == 8 && SIGNED_WEIGHTS ? 0 : -zero_point(bits);
        if (shape == WHOLE_BLOCKS && panel->scaling == HALF_AND_MINIMUM) {
            w->unit = load_halves(panel->factors + block * PANEL + row);
            count = 1;
        }
        w->counts = (integers)((words){0} + (uint16_t)count * 0x10001u);
        return;
    }

    const uint16_t *factors = panel->factors + block / SUPER_BLOCK * 2 * PANEL + row;
    floats factor = load_halves(factors);
    w->unit = -load_halves(factors + PANEL);
    words both = load_shorts(steps);
    integers first = (integers)(both << 24) >> 24;
    integers second = (integers)(both << 16) >> 24;
    if (shape == WHOLE_BLOCKS) {
        w->counts = (integers)(both >> 8 | both >> 8 << 16);
        second = first;
    } else if (panel->scaling == TWO_STEPS) {
        w->counts = (integers)(((words)first & 0xffff) | (words)second << 16);
        w->unit = factor * (float)-zero_point(bits);
    } else {
        w->counts = (integers)((both >> 4 & 15) | both >> 12 << 16);
        first &= 15, second &= 15;
    }
    w->steps[0] = to_floats(first) * factor;
    w->steps[1] = to_floats(second) * factor;
}

/* Fetches planes `first` up to `last`, this many bytes further on. */
struct lookahead {
    size_t bytes;
    int first, last;
};

INLINE void multiply_kept_tile(const struct kept_panel panel, const struct block *input,
                               size_t blocks, float *result, struct lookahead ahead, int rows,
                               enum kept_shape shape) {
    floats sums[TILE_ROWS][PANEL_VECTORS];
    UNROLLED (int i = 0; i < rows * PANEL_VECTORS; i++)
        sums[i / PANEL_VECTORS][i % PANEL_VECTORS] = splat(0);
    for (size_t block = 0; block < blocks; block++) {
        uintptr_t later = (uintptr_t)panel.values + block * LINE + ahead.bytes;
        for (int plane = ahead.first; plane < ahead.last; plane++)
            __builtin_prefetch((const void *)(later + plane * panel.plane_bytes));
        __builtin_prefetch((const void *)((uintptr_t)panel.steps + (blocks + block) * 2 * PANEL));
        UNROLLED (int part = 0; part < PANEL_VECTORS; part++) {
            struct unpacked w;
            unpack(&w, &panel, block, part * LANES, shape);
            UNROLLED (int row = 0; row < rows; row++) {
                const struct block *x = input + row * blocks + block;
                integers counted = add_pair_products((integers){0}, w.counts, x->offset);
                floats sum = to_floats(counted) * w.unit;
                integers dots = {0};
                UNROLLED (int half = 0; half < 2; half++) {
                    dots = add_half_block(dots, w.values + 4 * half, x->values + 16 * half,
                                          shape == WHOLE_BYTES);
                    if (half || shape == HALF_BLOCKS) {
                        sum = multiply_add(to_floats(dots), w.steps[half], sum);
                        dots = (integers){0};
                    }
                }
                sums[row][part] = multiply_add(sum, splat(x->scale), sums[row][part]);
            }
        }
    }
    UNROLLED (int i = 0; i < rows * PANEL_VECTORS; i++) {
        floats sum = sums[i / PANEL_VECTORS][i % PANEL_VECTORS];
        memcpy(result + i * LANES, &sum, sizeof sum);
    }
}

static void multiply_kept_panel(const struct kept_panel *panel, size_t blocks,
                                const struct block *input, int rows, float *sums) {
    int tiles = DIVIDE_UP(rows, TILE_ROWS);
    enum kept_shape shape = shape_of(panel);
    /* A lone tile streams its own weights. Several share out the fetching of the next panel. */
    struct lookahead ahead = {tiles == 1 ? KEPT_AHEAD_BYTES : blocks * LINE, 0, 0};
    for (; tiles; tiles--) {
        int count = DIVIDE_UP(rows, tiles);
        ahead.first = ahead.last;
        ahead.last += DIVIDE_UP(panel->bits - ahead.first, tiles);
#define TILE(rows, shape) multiply_kept_tile(*panel, input, blocks, sums, ahead, rows, shape)
#define CASE(size)                                                 \
    if (size <= TILE_ROWS && count == size) {                      \
        if (shape == WHOLE_BLOCKS) TILE(size, WHOLE_BLOCKS);       \
        else if (shape == HALF_BLOCKS) TILE(size, HALF_BLOCKS);    \
        else TILE(size, WHOLE_BYTES);                              \
    }
        EACH_COUNT(CASE);
#undef CASE
#undef TILE
        input += count * blocks, sums += count * PANEL, rows -= count;
    }
}

/* A row of embeddings. A model whose output layer is its table of tokens holds that only once. */
static void gather_kept_row(const struct gather *gather, int index, float *output) {
    const struct kept_panel *panel = (const struct kept_panel *)gather->table + index / PANEL;
    int lane = index % LANES;
    for (int block = 0; block < gather->width / BLOCK; block++) {
        struct unpacked w;
        unpack(&w, panel, block, index % PANEL - lane, shape_of(panel));
        for (int i = 0; i < BLOCK; i++, output++) {
            uint8_t byte = (uint8_t)(w.values[i / 4][lane] >> i % 4 * 8);
            float value = SIGNED_WEIGHTS ? (int8_t)byte : byte;
            float count = (int16_t)(w.counts[lane] >> i / 16 * 16);
            value = (value * w.steps[i / 16][lane] + count * w.unit[lane]) * gather->scale;
            *output = gather->accumulate ? *output + value : value;
        }
    }
}
