/* An adapter's term, up * (down * x), for each row that has one.
 *
 * `down` runs as a pass before its multiplication, on the same blocks. Its result is narrowed to
 * 16 bits, so both halves are products of pairs. `up` runs inside the multiplication, before the
 * activation.
 */
#pragma once

#include "quantize.h"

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

/* Once narrowed, it begins with its 16-bit numbers and ends in their scale. */
INLINE float *reduced_row(const struct task *task, int row) {
    return task->reduced + (size_t)row * task->rank;
}

/* Adds a strip times `count` 16-bit inputs to [row][PANEL] sums, for a constant number of rows. */
INLINE void add_strip(const uint8_t *strip, int count, const char *inputs, size_t stride,
                      const float scales[], float *sums, int rows) {
    const int8_t *weights = (const int8_t *)strip + STRIP_SCALE_BYTES;
    integers dots[LOW_RANK_TILE][PANEL_VECTORS] = {0};
    _Pragma("GCC unroll 4") for (int pair = 0; pair < count / 2; pair++) {
        UNROLLED (int i = 0; i < PANEL_VECTORS; i++) {
            integers line = load_byte_pairs(weights + 2 * (pair * PANEL + i * LANES));
            UNROLLED (int row = 0; row < rows; row++) {
                int32_t x = load_word(inputs + row * stride, pair);
                dots[row][i] = add_pair_products(dots[row][i], line, x);
            }
        }
    }
    UNROLLED (int i = 0; i < PANEL_VECTORS; i++) {
        floats steps = load_halves((const uint16_t *)strip + i * LANES);
        UNROLLED (int row = 0; row < rows; row++) {
            float *sum = sums + row * PANEL + i * LANES;
            store(sum, multiply_add(to_floats(dots[row][i]), steps * scales[row], load(sum)));
        }
    }
}

INLINE void reduce_tile(const struct task *task, const struct low_rank *term, int panel, int first,
                        int rows) {
    const struct multiply *multiply = task->arguments;
    size_t blocks = multiply->matrix.blocks;
    const uint8_t *strip = (const uint8_t *)term->down + panel * blocks * DOWN_STRIP_BYTES;
    _Alignas(LINE) float sums[LOW_RANK_TILE][PANEL] = {0};
    for (size_t block = 0; block < blocks; block++, strip += DOWN_STRIP_BYTES) {
        prefetch_bytes((uintptr_t)strip + DOWN_AHEAD_BYTES, DOWN_STRIP_BYTES);
        integers inputs[LOW_RANK_TILE][HALF_VECTORS];
        float scales[LOW_RANK_TILE];
        UNROLLED (int row = 0; row < rows; row++) {
            const struct block *input = multiply->input + (first + row) * blocks + block;
            UNROLLED (int i = 0; i < HALF_VECTORS; i++)
                inputs[row][i] = load_byte_pairs(input->values + 2 * i * LANES);
            scales[row] = input->scale;
        }
        add_strip(strip, BLOCK, (char *)inputs, sizeof *inputs, scales, (float *)sums, rows);
    }
    UNROLLED (int row = 0; row < rows; row++)
        memcpy(reduced_row(task, first + row) + panel * PANEL, sums[row], sizeof *sums);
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

INLINE void narrow(const struct task *task, int row, const float *source) {
    const struct low_rank *term = term_of(task, row);
    float *reduced = reduced_row(task, row);
    float scale = vector_scales(&(const float *){source}, 1, term->rank, 16)[0];
    quantize_vector((int16_t *)reduced, source, term->rank, 1.0f / scale);
    reduced[task->rank - 1] = scale * term->scale;
}

static void narrow_rows(const void *task, int begin, int end) {
    for (int row = begin; row < end; row++)
        if (term_of(task, row)) narrow(task, row, reduced_row(task, row));
}

/* To a pair of panels of [row][PANEL] sums, which lie `distance` apart. */
INLINE void expand_tile(const struct task *task, int column, int first, float *sums, int distance,
                        int rows) {
    const struct low_rank *term = term_of(task, first);
    if (!term || !term->bands[column].count) return;
    const struct band band = term->bands[column];
    const uint8_t *strips = term->up + band.offset;
    int bytes = STRIP_SCALE_BYTES + band.count * PANEL;
    prefetch_bytes((uintptr_t)strips + PAIR * bytes, PAIR * bytes);
    prefetch_bytes((uintptr_t)(term->bands + column) + LINE, 1);
    float scales[LOW_RANK_TILE];
    UNROLLED (int row = 0; row < rows; row++)
        scales[row] = reduced_row(task, first + row)[task->rank - 1];
    const char *inputs = (const char *)reduced_row(task, first) + band.first * sizeof(int16_t);
    size_t stride = task->rank * sizeof(float);
    UNROLLED (int i = 0; i < PAIR; i++)
        add_strip(strips + i * bytes, band.count, inputs, stride, scales, sums + i * distance, rows);
}

/* Within a multiplication: to the sums of one block of the matrix's rows. */
static void add_low_rank(const struct task *task, int column, int first, int rows, float *sums) {
    for (int row = first, count; row < first + rows; row += count, sums += count * PANEL) {
        count = run_length(task, row, first + rows);
        if (count == 1) expand_tile(task, column, row, sums, ROW_GROUP * PANEL, 1);
        else expand_tile(task, column, row, sums, ROW_GROUP * PANEL, LOW_RANK_TILE);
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
        narrow(task, row, (const float *)term->down + key * term->rank);
        float *output = gather->output + (size_t)row * gather->width;
        for (int column = 0; column < gather->width / BLOCK; column++)
            expand_tile(task, column, row, output + column * BLOCK, PANEL, 1);
    }
}
