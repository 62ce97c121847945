/* What the dispatcher hands to the arithmetic, which is compiled once for each instruction set. */
#pragma once

#include <stdatomic.h>

#include "kernels.h"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define DIVIDE_UP(a, b) (((a) + (b) - 1) / (b))

enum {
    LINE = 4 * PANEL,   /* Bytes: four weights for each row of a panel, and a line of the cache. */
    ROW_GROUP = 96,     /* Rows that pass over a matrix together: their blocks stay in cache. */
    QUERY_GROUP = 48,   /* Queries that pass over some keys and values while those are in cache. */
    LOW_RANK_TILE = 4,  /* Rows of one adapter that share each load of its weights. */
};

struct row {
    const int32_t *pages;
    const struct low_rank *adapter;
    int32_t keys[BATCH_INDEX + 1]; /* By enum row_key. */
    int32_t length;                /* Of its sequence, with this batch. */
    bool is_short;
};

struct task {
    const void *arguments;
    const struct row *rows;
    int row_count;
    int operation, rank; /* Its index in the program, and the highest rank that a row adds to it. */
    float *reduced;      /* [row][rank], between an adapter's `down` and its `up` */
};

/* What a row's adapter adds to this operation, if anything. */
static inline const struct low_rank *term_of(const struct task *task, int row) {
    const struct low_rank *adapter = task->rows[row].adapter;
    return adapter && adapter[task->operation].rank ? adapter + task->operation : NULL;
}

struct packing {
    const float *weights;
    const struct matrix *matrix;
    atomic_bool *finite;
};

/* Does the units of a task from `begin` up to `end`. */
typedef void work_function(const void *task, int begin, int end);

struct instruction_set {
    const char *name;
    work_function *operations[OPERATION_KINDS], *pack, *reduce, *narrow, *adapt_gathered;
};

/* Returns when all units are done. Threads claim them in multiples of `grain`. */
void pool_run(struct pool *pool, work_function *work, const void *task, int units, int grain);

/* Lets the code between them use instructions that the rest of the library may not. */
#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(features) \
    PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif
