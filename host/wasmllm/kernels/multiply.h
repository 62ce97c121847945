/* Rows of activations times a matrix, with bias, activation, gate and residual fused in. */
#pragma once

#include "kept.h"
#include "low_rank.h"
#include "output.h"

/* In each plane. Too far gets in the way of the processor's own prefetcher. */
#ifndef STREAM_AHEAD_BYTES
#define STREAM_AHEAD_BYTES 256
#endif

/* Whether weights that are read once leave the larger caches to what runs between steps. */
#ifndef STREAMS_PAST_CACHES
#define STREAMS_PAST_CACHES false
#endif

/* Whether the next panels go into the nearest cache, though the present ones fill it. */
#ifndef FETCHES_NEAR
#define FETCHES_NEAR false
#endif

#ifndef TILE_PANELS
#define TILE_PANELS 1
#endif

typedef float panel_sums[ROW_GROUP * PANEL];

/* TILE_PANELS neighbouring panels, and up to TILE_ROWS rows of activations. */
struct tile {
    const uint8_t *values;
    const int8_t *steps;
    const struct block *input; /* [row][blocks] */
    float *sums;               /* [panel][ROW_GROUP][PANEL], not yet times the matrix's scales */
    size_t plane_bytes, blocks;
    /* Weights that are needed later, to be fetched in step with these, from `planes` planes. */
    uintptr_t ahead;
    int planes;
};

/* The instruction set's inner loop. `rows` and `bits` are constants. */
INLINE void multiply_tile(struct tile tile, int rows, int bits);

/* The line that holds weights 4 * quad to 4 * quad + 3 of a block. */
INLINE const uint8_t *weights_line(const struct tile *tile, size_t block, int quad, int bits) {
    return tile->values + line_offset(tile->plane_bytes, block, quad * bits / 8, bits);
}

INLINE void prefetch_weights(const struct tile *tile, size_t block, int bits) {
#define FETCH(most, locality)                                                              \
    UNROLLED (int line = 0; line < (most); line++) {                                       \
        uintptr_t address = tile->ahead + line_offset(tile->plane_bytes, at, line, bits);  \
        if (line < tile->planes * bits / PLANES)                                           \
            __builtin_prefetch((const void *)address, 0, locality);                        \
    }
    UNROLLED (int panel = 0; panel < TILE_PANELS; panel++) {
        size_t at = panel * tile->blocks + block;
        if (tile->planes == PLANES && STREAMS_PAST_CACHES) {
            FETCH(bits, 0)
        } else if (tile->planes == PLANES) {
            FETCH(bits, 3)
        } else if (tile->planes && FETCHES_NEAR) {
            at = block * TILE_PANELS + panel; /* One run in each plane, not one in each panel. */
            FETCH(bits / 2, 3)
        } else if (tile->planes) {
            FETCH(bits / 2, 1)
        }
    }
#undef FETCH
}

static void multiply_any_tile(const struct tile *tile, int rows, int bits) {
#define CASE(count)                                    \
    if (count <= TILE_ROWS && rows == count) {         \
        if (bits == 8) multiply_tile(*tile, count, 8); \
        else multiply_tile(*tile, count, 4);           \
    }
    EACH_COUNT(CASE);
#undef CASE
}

static void multiply_panels(const struct matrix *matrix, int panel, const struct block *input,
                            int rows, float *sums, struct destination destination) {
    int tiles = DIVIDE_UP(rows, TILE_ROWS);
    size_t blocks = matrix->blocks, panel_bytes = line_offset(0, blocks, 0, matrix->bits);
    struct tile tile = {
        .values = matrix->values + panel * panel_bytes,
        .steps = matrix->steps + panel * blocks * PANEL,
        .plane_bytes = plane_bytes(matrix),
        .blocks = blocks,
    };
    /* A lone tile streams its own weights. Several share out the fetching of the next panel. */
    size_t distance = tiles == 1 ? STREAM_AHEAD_BYTES : TILE_PANELS * panel_bytes;
    tile.ahead = (uintptr_t)tile.values + distance;
    size_t step_bytes = TILE_PANELS * blocks * PANEL;
    prefetch_bytes((uintptr_t)tile.steps + step_bytes, step_bytes);
    for (int row = 0, planes = PLANES; tiles; tiles--) {
        int count = DIVIDE_UP(rows - row, tiles);
        tile.input = input + row * blocks;
        tile.sums = sums + row * PANEL;
        tile.planes = DIVIDE_UP(planes, tiles);
        prefetch_rows(destination, row, count);
        multiply_any_tile(&tile, count, matrix->bits);
        tile.ahead += tile.planes * tile.plane_bytes;
        planes -= tile.planes;
        row += count;
    }
}

static void multiply_pair(const struct matrix *matrix, int first, const struct block *input,
                          int rows, panel_sums sums[PAIR], struct destination destination) {
    for (int i = 0; i < PAIR; i++) {
        if (matrix->kept)
            multiply_kept_panel(matrix->kept + first + i, matrix->blocks, input, rows, sums[i]);
        else if (i % TILE_PANELS == 0)
            multiply_panels(matrix, first + i, input, rows, (float *)(sums + i), destination);
    }
}

static void add_remainders(const struct task *task, int panel, int first_row, int rows,
                           panel_sums sums[PAIR]) {
    const struct multiply *multiply = task->arguments;
    const struct matrix *lost = multiply->matrix.remainder;
    for (int row = 0, count; row < rows; row += count + 1) {
        const struct row *run = task->rows + first_row + row;
        for (count = 0; row + count < rows && run[count].is_short;) count++;
        if (!count) continue;
        _Alignas(LINE) panel_sums more[PAIR];
        const struct destination none = {0};
        size_t first = (size_t)(first_row + row) * multiply->matrix.blocks;
        multiply_pair(&multiply->matrix, panel, multiply->remainders + first, count, more, none);
        for (int part = 0; part < PAIR; part++)
            for (int i = 0; i < count * PANEL; i += LANES) {
                float *sum = sums[part] + row * PANEL + i;
                store(sum, load(sum) + load(more[part] + i));
            }
        if (!lost) continue;
        multiply_pair(lost, panel, multiply->input + first, count, more, none);
        for (int part = 0; part < PAIR; part++)
            for (int i = 0; i < count * PANEL; i += LANES) {
                floats scales = load(lost->scales + (panel + part) * PANEL + i % PANEL);
                float *sum = sums[part] + row * PANEL + i;
                store(sum, multiply_add(load(more[part] + i), scales, load(sum)));
            }
    }
}

INLINE void scale_panel(const struct multiply *multiply, int panel, float *sums, int rows) {
    UNROLLED (int i = 0; i < PANEL; i += LANES) {
        const struct matrix *matrix = &multiply->matrix;
        floats scales = matrix->kept ? splat(1) : load(matrix->scales + panel * PANEL + i);
        floats bias = multiply->bias ? load(multiply->bias + panel * PANEL + i) : splat(0);
        for (float *sum = sums + i; sum < sums + rows * PANEL; sum += PANEL)
            store(sum, multiply_add(load(sum), scales, bias));
    }
}

INLINE void finish_columns(struct outlet *outlet, const struct task *task, int first_row, int rows,
                           int column, panel_sums *sums) {
    const struct multiply *multiply = task->arguments;
    const struct output output = multiply->output;
    for (int row = 0; row < rows; row++) {
        size_t first = (size_t)(first_row + row) * output.width + column * BLOCK;
        floats x[BLOCK_VECTORS];
        UNROLLED (int i = 0; i < BLOCK_VECTORS; i++) {
            int panel = i * LANES / PANEL, at = row * PANEL + i * LANES % PANEL;
            x[i] = load(&sums[panel][at]);
            if (multiply->gated) x[i] *= load(&sums[PAIR + panel][at]);
            if (multiply->accumulate) x[i] += load(output.floats + first + i * LANES);
        }
        emit(outlet, task, &output, first_row + row, column, x);
    }
}

/* A unit is one block of output columns for one group of rows. */
static void multiply_units(const void *argument, int begin, int end) {
    const struct task *task = argument;
    const struct multiply *multiply = task->arguments;
    const struct matrix *matrix = &multiply->matrix;
    int columns = DIVIDE_UP(multiply->output.width, BLOCK);
    int panels = (multiply->gated ? 2 : 1) * PAIR;
    int group = DIVIDE_UP(task->row_count, DIVIDE_UP(task->row_count, ROW_GROUP) * TILE_ROWS);
    group *= TILE_ROWS;
    _Alignas(LINE) panel_sums sums[2 * PAIR];
    struct outlet outlet;
    open_outlet(&outlet);

    for (int unit = begin; unit < end; unit++) {
        int column = unit % columns, first_row = unit / columns * group;
        int rows = MIN(group, task->row_count - first_row);
        const struct block *input = multiply->input + (size_t)first_row * matrix->blocks;
        struct destination destination = destination_of(&multiply->output, first_row, column);
        for (int i = 0; i < panels; i += PAIR) {
            multiply_pair(matrix, column * panels + i, input, rows, sums + i, destination);
            if (multiply->remainders)
                add_remainders(task, column * panels + i, first_row, rows, sums + i);
        }
        for (int i = 0; i < panels; i++) scale_panel(multiply, column * panels + i, sums[i], rows);
        for (int i = 0; task->rank && i < panels; i += PAIR)
            add_low_rank(task, (column * panels + i) / PAIR, first_row, rows, (float *)(sums + i));
        for (int i = 0; multiply->activation && i < PAIR; i++)
            activate(sums[i], rows * PANEL, multiply->activation);
        finish_columns(&outlet, task, first_row, rows, column, sums);
    }
    flush(&outlet);
}
