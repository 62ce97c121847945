/* Rows of activations times a matrix, with bias, activation, gate and residual fused in. */
#pragma once

#include "quantize.h"

enum { LINE = 64, PREFETCH_BYTES = 2048 };

/* One panel and up to TILE_ROWS rows of activations. */
struct tile {
    const uint8_t *values;
    const int8_t *steps;
    const struct block *input; /* [row][blocks] */
    float *sums;               /* [row][PANEL], not yet times the matrix's scales */
    int blocks;
    /* Weights that are needed later; each block fetches `lines` cache lines of them. */
    uintptr_t ahead;
    int lines;
};

/* The instruction set's inner loop. `rows` and `bits` are constants. */
INLINE void multiply_tile(struct tile tile, int rows, int bits);

INLINE void prefetch_weights(const struct tile *tile, int block) {
    for (int line = 0; line < tile->lines; line++)
        __builtin_prefetch((const void *)(tile->ahead + (block * tile->lines + line) * LINE));
}

static void multiply_any_tile(const struct tile *tile, int rows, int bits) {
#define CASE(count)                                       \
    if (count <= TILE_ROWS && rows == count) {            \
        if (bits == 8) multiply_tile(*tile, count, 8);    \
        else multiply_tile(*tile, count, 4);              \
    }
    CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8)
#undef CASE
}

static void multiply_panel(const struct matrix *matrix, int panel, const struct block *input,
                           int rows, float *sums) {
    int blocks = matrix->blocks, tiles = DIVIDE_UP(rows, TILE_ROWS);
    size_t panel_bytes = (size_t)blocks * matrix->bits * LINE;
    struct tile tile = {
        .values = matrix->values + panel * panel_bytes,
        .steps = matrix->steps + (size_t)panel * blocks * PANEL,
        .blocks = blocks,
    };
    /* A lone tile streams its own weights. Several share out the fetching of the next panel. */
    tile.ahead = (uintptr_t)tile.values + (tiles == 1 ? PREFETCH_BYTES : panel_bytes);
    for (int offset = 0; offset < blocks * PANEL; offset += LINE)
        __builtin_prefetch((const void *)((uintptr_t)tile.steps + blocks * PANEL + offset));
    for (int row = 0, lines = matrix->bits; tiles; tiles--) {
        int count = DIVIDE_UP(rows - row, tiles);
        tile.input = input + (size_t)row * blocks;
        tile.sums = sums + row * PANEL;
        tile.lines = DIVIDE_UP(lines, tiles);
        multiply_any_tile(&tile, count, matrix->bits);
        tile.ahead += (size_t)tile.lines * blocks * LINE;
        lines -= tile.lines;
        row += count;
    }
}

INLINE void scale_panel(const struct multiply *multiply, int panel, float *sums, int rows) {
    UNROLLED (int i = 0; i < PANEL; i += LANES) {
        floats scales = load(multiply->matrix.scales + panel * PANEL + i);
        floats bias = multiply->bias ? load(multiply->bias + panel * PANEL + i) : splat(0);
        for (float *sum = sums + i; sum < sums + rows * PANEL; sum += PANEL)
            store(sum, multiply_add(load(sum), scales, bias));
    }
}

INLINE void finish_columns(const struct multiply *multiply, int first_row, int rows, int column,
                           float (*sums)[ROW_GROUP * PANEL]) {
    const struct output output = multiply->output;
    for (int row = 0; row < rows; row++) {
        size_t first = (size_t)(first_row + row) * output.width + column * BLOCK;
        floats x[BLOCK_VECTORS];
        UNROLLED (int i = 0; i < BLOCK_VECTORS; i++) {
            int panel = i * LANES / PANEL, at = row * PANEL + i * LANES % PANEL;
            x[i] = load(&sums[panel][at]);
            if (multiply->gated) x[i] *= load(&sums[BLOCK / PANEL + panel][at]);
            if (multiply->accumulate) x[i] += load(output.floats + first + i * LANES);
        }
        emit(&output, first_row + row, column, x);
    }
}

/* A unit is one block of output columns for one group of rows. */
static void multiply_units(const void *argument, int begin, int end) {
    const struct task *task = argument;
    const struct multiply *multiply = task->arguments;
    const struct matrix *matrix = &multiply->matrix;
    int columns = DIVIDE_UP(multiply->output.width, BLOCK);
    int panels = (multiply->gated ? 2 : 1) * BLOCK / PANEL;
    int group = DIVIDE_UP(task->row_count, DIVIDE_UP(task->row_count, ROW_GROUP) * TILE_ROWS);
    group *= TILE_ROWS;
    _Alignas(LINE) float sums[2 * BLOCK / PANEL][ROW_GROUP * PANEL];

    for (int unit = begin; unit < end; unit++) {
        int column = unit % columns, first_row = unit / columns * group;
        int rows = MIN(group, task->row_count - first_row);
        const struct block *input = multiply->input + (size_t)first_row * matrix->blocks;
        for (int i = 0; i < panels; i++) {
            multiply_panel(matrix, column * panels + i, input, rows, sums[i]);
            scale_panel(multiply, column * panels + i, sums[i], rows);
            if (multiply->activation && i < BLOCK / PANEL)
                activate(sums[i], rows * PANEL, multiply->activation);
        }
        finish_columns(multiply, first_row, rows, column, sums);
    }
}
