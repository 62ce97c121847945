/* How an operation's rows reach its output, a block at a time. */
#pragma once

#include "quantize.h"

/* Blocks wait here to be quantised together, a lane for each. It must be flushed at the end. */
struct outlet {
    floats waiting[LANES][BLOCK_VECTORS];
    struct block *blocks[LANES], *remainders[LANES];
    int count, bits;
};

/* An initialiser would clear all of it. */
INLINE void open_outlet(struct outlet *outlet) { outlet->count = 0; }

static void flush(struct outlet *outlet) {
    while (outlet->count) {
        int count = outlet->count;
        quantize_activations(outlet->blocks, outlet->waiting, count, outlet->bits);
        outlet->count = 0;
        for (int at = 0; at < count; at++) {
            if (!outlet->remainders[at]) continue;
            int next = outlet->count++;
            memmove(outlet->waiting[next], outlet->waiting[at], sizeof *outlet->waiting);
            outlet->blocks[next] = outlet->remainders[at];
            outlet->remainders[next] = NULL;
        }
    }
}

/* Writes block `column` of a row. All outputs of one outlet have the same `bits`. */
INLINE void emit(struct outlet *outlet, const struct task *task, const struct output *output,
                 int row, int column, floats x[BLOCK_VECTORS]) {
    if (output->floats) {
        float *target = output->floats + (size_t)row * output->width + column * BLOCK;
        int count = output->width - column * BLOCK;
        float last[BLOCK], *whole = count < BLOCK ? last : target;
        UNROLLED (int i = 0; i < BLOCK_VECTORS; i++) store(whole + i * LANES, x[i]);
        if (count < BLOCK) memcpy(target, last, count * sizeof(float));
    }
    if (!output->blocks) return;
    size_t index = (size_t)row * (output->width / BLOCK) + column;
    bool is_refined = output->remainders && task->rows[row].is_short;
    if (!output->balance) {
        quantize_plainly(output->blocks + index, x);
        if (is_refined) quantize_plainly(output->remainders + index, x);
        return;
    }
    UNROLLED (int i = 0; i < BLOCK_VECTORS; i++)
        x[i] *= load(output->balance + column * BLOCK + i * LANES);
    rotate(x);
    int at = outlet->count++;
    UNROLLED (int i = 0; i < BLOCK_VECTORS; i++) outlet->waiting[at][i] = x[i];
    outlet->blocks[at] = output->blocks + index;
    outlet->remainders[at] = is_refined ? output->remainders + index : NULL;
    outlet->bits = output->bits;
    __builtin_prefetch(output->blocks + index, 1);
    if (outlet->count == LANES) flush(outlet);
}

/* Where one column's blocks will be written, from some row on. */
struct destination {
    uintptr_t first;
    size_t stride, bytes;
};

INLINE struct destination destination_of(const struct output *output, int row, int column) {
    size_t bytes = output->floats ? BLOCK * sizeof(float) : sizeof(struct block);
    size_t stride = output->width * bytes / BLOCK;
    uintptr_t base = output->floats ? (uintptr_t)output->floats : (uintptr_t)output->blocks;
    return (struct destination){base + row * stride + column * bytes, stride, bytes};
}

/* These lines are far apart, and often in another core's cache. */
INLINE void prefetch_rows(struct destination destination, int first, int count) {
    for (int row = first; destination.bytes && row < first + count; row++) {
        uintptr_t address = destination.first + row * destination.stride;
        __builtin_prefetch((const void *)address, 1);
        __builtin_prefetch((const void *)(address + destination.bytes - 1), 1);
    }
}
