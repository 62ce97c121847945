/* Operations on one row at a time. */
#pragma once

#include "kept.h"
#include "output.h"

INLINE floats load_number(const void *table, size_t index, enum number_format format) {
    if (format == FLOAT32) return load((const float *)table + index);
    if (format == FLOAT16) return load_halves((const uint16_t *)table + index);
    return (floats)(load_shorts((const uint16_t *)table + index) << 16);
}

static int ordinal(const struct row *row, int padding_token) {
    if (row->keys[TOKEN] == padding_token) return 0;
    int count = 0;
    for (const struct row *other = row - row->keys[POSITION]; other <= row; other++)
        count += other->keys[TOKEN] != padding_token;
    return count;
}

static void gather_rows(const void *argument, int begin, int end) {
    const struct task *task = argument;
    const struct gather *gather = task->arguments;
    for (int row = begin; row < end; row++) {
        int index = gather->key == ORDINAL ? ordinal(&task->rows[row], gather->padding_token)
                                           : task->rows[row].keys[gather->key];
        size_t first = (size_t)index * gather->width;
        float *output = gather->output + (size_t)row * gather->width;
        if (gather->format == KEPT_PANELS) {
            gather_kept_row(gather, index, output);
            continue;
        }
        for (int i = 0; i < gather->width; i += LANES) {
            floats value = load_number(gather->table, first + i, gather->format) * gather->scale;
            store(output + i, gather->accumulate ? value + load(output + i) : value);
        }
    }
}

static void average_rows(const void *argument, int begin, int end) {
    const struct task *task = argument;
    const struct average *average = task->arguments;
    size_t width = average->width;
    for (int index = begin; index < end; index++) {
        const struct row *row = &task->rows[index];
        const float *text = average->input + (row->keys[BATCH_INDEX] - row->keys[POSITION]) * width;
        for (size_t i = 0; i < width; i += LANES) {
            floats sum = {0};
            for (int at = 0; at < row->length; at++) sum += load(text + at * width + i);
            store(average->output + index * width + i, sum / (float)row->length);
        }
    }
}

/* Adds what an output already holds, in whole blocks. */
INLINE void add_output(floats x[BLOCK_VECTORS], const struct output *output, int row, int column) {
    const float *held = output->floats + (size_t)row * output->width + column * BLOCK;
    UNROLLED (int i = 0; i < BLOCK_VECTORS; i++) x[i] += load(held + i * LANES);
}

/* The mean of (x - centre), or of its square. */
static float moment(const float *x, int size, float centre, bool squared) {
    floats sums[BLOCK_VECTORS] = {0};
    int done = 0;
    for (; done + BLOCK <= size; done += BLOCK) {
        UNROLLED (int i = 0; i < BLOCK_VECTORS; i++) {
            floats value = load(x + done + i * LANES) - centre;
            sums[i] = squared ? multiply_add(value, value, sums[i]) : sums[i] + value;
        }
    }
    UNROLLED (int i = 1; i < BLOCK_VECTORS; i++) sums[0] += sums[i];
    float sum = sum_of(sums[0]);
    for (; done < size; done++) sum += (x[done] - centre) * (squared ? x[done] - centre : 1);
    return sum / size;
}

static void normalize_rows(const void *argument, int begin, int end) {
    const struct task *task = argument;
    const struct normalize normalize = *(const struct normalize *)task->arguments;
    int columns = DIVIDE_UP(normalize.size, BLOCK);
    struct outlet outlet;
    open_outlet(&outlet);
    for (int row = begin; row < end; row++) {
        const float *input = normalize.input + (size_t)row * columns * BLOCK;
        float mean = normalize.norm == LAYER_NORM ? moment(input, normalize.size, 0, false) : 0;
        float variance = normalize.norm ? moment(input, normalize.size, mean, true) : 1;
        float scale = 1.0f / sqrtf(variance + normalize.epsilon);
        for (int column = 0; column < columns; column++) {
            floats x[BLOCK_VECTORS];
            load_block(x, input + column * BLOCK);
            UNROLLED (int i = 0; i < BLOCK_VECTORS; i++) {
                int at = column * BLOCK + i * LANES;
                if (normalize.norm) x[i] = (x[i] - mean) * scale * load(normalize.weight + at);
                if (normalize.bias) x[i] += load(normalize.bias + at);
            }
            if (normalize.accumulate) add_output(x, &normalize.output, row, column);
            emit(&outlet, task, &normalize.output, row, column, x);
        }
    }
    flush(&outlet);
}

static void angles_rows(const void *argument, int begin, int end) {
    const struct task *task = argument;
    const struct angles *angles = task->arguments;
    for (int row = begin; row < end; row++) {
        float *output = angles->output + (size_t)row * 2 * angles->count;
        for (int i = 0; i < angles->count; i++) {
            float angle = task->rows[row].keys[POSITION] * angles->frequencies[i];
            output[i] = cosf(angle) * angles->scale;
            output[angles->count + i] = sinf(angle) * angles->scale;
        }
    }
}
