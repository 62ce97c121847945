/* An adapter's term, up * (down * x), for each row that has one.
 *
 * `down` runs as a pass before its multiplication, on the same blocks. `up` runs inside it, before
 * the activation, so that its weights arrive from memory while the matrix is being multiplied.
 */
#pragma once

#include "vector.h"

enum {
    STRIP_SCALE_BYTES = 2 * PANEL,
    DOWN_STRIP_BYTES = STRIP_SCALE_BYTES + BLOCK * PANEL,
    DOWN_AHEAD_BYTES = 2048,
};

/* How many rows from `row` on, and before `end`, can share each load of a weight. */
INLINE int run_length(const struct task *task, int row, int end) {
    const struct row *rows = task->rows + row;
    int count = MIN(LOW_RANK_TILE, end - row);
    for (int i = 1; i < count; i++)
        if (rows[i].adapter != rows[0].adapter) return 1;
    return count == LOW_RANK_TILE ? count : 1;
}

/* Adds a strip times `count` inputs to a panel of sums, for each of a constant number of rows. */
INLINE void add_strip(const uint8_t *strip, int count, const float *inputs, size_t stride,
                      floats (*sums)[PANEL_VECTORS], int rows) {
    const int8_t *weights = (const int8_t *)strip + STRIP_SCALE_BYTES;
    floats dots[LOW_RANK_TILE][PANEL_VECTORS] = {0};
    _Pragma("GCC unroll 4") for (int input = 0; input < count; input++) {
        UNROLLED (int i = 0; i < PANEL_VECTORS; i++) {
            floats weight = load_bytes(weights + input * PANEL + i * LANES);
            UNROLLED (int row = 0; row < rows; row++) {
                floats x = splat(inputs[row * stride + input]);
                dots[row][i] = multiply_add(weight, x, dots[row][i]);
            }
        }
    }
    UNROLLED (int i = 0; i < PANEL_VECTORS; i++) {
        floats scales = load_halves((const uint16_t *)strip + i * LANES);
        UNROLLED (int row = 0; row < rows; row++)
            sums[row][i] = multiply_add(dots[row][i], scales, sums[row][i]);
    }
}

INLINE void reduce_tile(const struct task *task, const struct low_rank *term, int panel, int first,
                        int rows) {
    const struct multiply *multiply = task->arguments;
    size_t blocks = multiply->matrix.blocks;
    const uint8_t *strip = (const uint8_t *)term->down + panel * blocks * DOWN_STRIP_BYTES;
    floats sums[LOW_RANK_TILE][PANEL_VECTORS] = {0};
    for (size_t block = 0; block < blocks; block++, strip += DOWN_STRIP_BYTES) {
        prefetch_bytes((uintptr_t)strip + DOWN_AHEAD_BYTES, DOWN_STRIP_BYTES);
        float inputs[LOW_RANK_TILE * BLOCK];
        UNROLLED (int row = 0; row < rows; row++) {
            const struct block *input = multiply->input + (first + row) * blocks + block;
            UNROLLED (int i = 0; i < BLOCK; i += LANES)
                store(inputs + row * BLOCK + i, load_bytes(input->values + i) * input->scale);
        }
        add_strip(strip, BLOCK, inputs, BLOCK, sums, rows);
    }
    UNROLLED (int row = 0; row < rows; row++) {
        float *reduced = task->reduced + (size_t)(first + row) * task->rank + panel * PANEL;
        UNROLLED (int i = 0; i < PANEL_VECTORS; i++)
            store(reduced + i * LANES, sums[row][i] * term->scale);
    }
}

/* Before a multiplication. A unit is one panel of one row's `reduced`. */
static void reduce_units(const void *argument, int begin, int end) {
    const struct task *task = argument;
    for (int unit = begin, rows; unit < end; unit += rows) {
        int panel = unit / task->row_count, row = unit % task->row_count;
        const struct low_rank *term = term_of(task, row);
        rows = run_length(task, row, MIN(task->row_count, row + end - unit));
        if (!term || panel * PANEL >= term->rank) continue;
        if (rows == 1) reduce_tile(task, term, panel, row, 1);
        else reduce_tile(task, term, panel, row, LOW_RANK_TILE);
    }
}

INLINE void expand_tile(const struct low_rank *term, int panel, const float *reduced, size_t stride,
                        float *panel_sums, int rows) {
    const struct band band = term->bands[panel];
    if (!band.count) return;
    const uint8_t *strip = term->up + band.offset;
    int bytes = STRIP_SCALE_BYTES + band.count * PANEL;
    prefetch_bytes((uintptr_t)strip + 2 * bytes, bytes);
    prefetch_bytes((uintptr_t)(term->bands + panel) + 2 * LINE, 1);
    floats sums[LOW_RANK_TILE][PANEL_VECTORS];
    memcpy(sums, panel_sums, rows * sizeof sums[0]);
    add_strip(strip, band.count, reduced + band.first, stride, sums, rows);
    memcpy(panel_sums, sums, rows * sizeof sums[0]);
}

/* Within a multiplication: to one panel's sums, [row][PANEL]. */
static void add_low_rank(const struct task *task, int panel, int first_row, int rows, float *sums) {
    for (int row = first_row, count; row < first_row + rows; row += count, sums += count * PANEL) {
        const struct low_rank *term = term_of(task, row);
        const float *reduced = task->reduced + (size_t)row * task->rank;
        count = run_length(task, row, first_row + rows);
        if (!term) continue;
        if (count == 1) expand_tile(term, panel, reduced, task->rank, sums, 1);
        else expand_tile(term, panel, reduced, task->rank, sums, LOW_RANK_TILE);
    }
}

/* After a lookup, whose `down` is a table too. */
static void adapt_gathered_rows(const void *argument, int begin, int end) {
    const struct task *task = argument;
    const struct gather *gather = task->arguments;
    for (int row = begin; row < end; row++) {
        const struct low_rank *term = term_of(task, row);
        if (!term) continue;
        size_t key = task->rows[row].keys[gather->key];
        const float *reduced = (const float *)term->down + key * term->rank;
        float *output = gather->output + (size_t)row * gather->width;
        for (int panel = 0; panel < gather->width / PANEL; panel++)
            expand_tile(term, panel, reduced, 0, output + panel * PANEL, 1);
    }
}
