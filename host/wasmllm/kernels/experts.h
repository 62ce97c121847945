/* A mixture of experts. Rows are sorted by the experts that they chose, so that each expert is an
 * ordinary multiplication, and one that nobody chose is never read.
 */
#pragma once

#include "multiply.h"
#include "rows.h"

/* In floats: a near tie that rounding turned would swap a whole expert. */
INLINE float affinity(const struct route *route, const float *input, int expert, int format) {
    floats sums[BLOCK_VECTORS] = {0};
    size_t first = (size_t)expert * route->width;
    for (int done = 0; done < route->width; done += BLOCK)
        UNROLLED (int i = 0; i < BLOCK_VECTORS; i++) {
            int at = done + i * LANES;
            floats weights = load_number(route->router, first + at, format);
            sums[i] = multiply_add(load(input + at), weights, sums[i]);
        }
    UNROLLED (int i = 1; i < BLOCK_VECTORS; i++) sums[0] += sums[i];
    return sum_of(sums[0]);
}

static void route_rows(const void *argument, int begin, int end) {
    const struct task *task = argument;
    const struct route *route = task->arguments;
    for (int row = begin; row < end; row++) {
        const float *input = route->input + (size_t)row * route->width;
        struct choice *choices = route->choices + (size_t)row * route->chosen;
        const struct low_rank *term = term_of(task, row);
        const struct route change = {.router = term ? term->down : NULL, .width = route->width};
        float scores[MAX_EXPERTS];
        for (int expert = 0; expert < route->experts; expert++) {
            float score = route->format == BFLOAT16  ? affinity(route, input, expert, BFLOAT16)
                          : route->format == FLOAT16 ? affinity(route, input, expert, FLOAT16)
                                                     : affinity(route, input, expert, FLOAT32);
            if (term) score += affinity(&change, input, expert, FLOAT32);
            /* Insertion keeps the choices distinct, even among scores that are not numbers. */
            int rank = MIN(expert, route->chosen);
            for (; rank > 0 && score > scores[choices[rank - 1].expert]; rank--)
                if (rank < route->chosen) choices[rank] = choices[rank - 1];
            if (rank < route->chosen) choices[rank].expert = expert;
            scores[expert] = score;
        }
        float peak = scores[choices[0].expert], total = 0;
        for (int i = 0; i < (route->among_chosen ? route->chosen : route->experts); i++)
            total += expf(scores[route->among_chosen ? choices[i].expert : i] - peak);
        for (int i = 0; i < route->chosen; i++)
            choices[i].share = expf(scores[choices[i].expert] - peak) / total;
    }
}

/* A unit is one choice. */
static void dispatch_units(const void *argument, int begin, int end) {
    const struct task *task = argument;
    const struct dispatch *dispatch = task->arguments;
    struct outlet outlet;
    open_outlet(&outlet);
    for (int unit = begin; unit < end; unit++) {
        const struct choice choice = dispatch->choices[unit];
        const struct output output = dispatch->outputs[choice.expert];
        const float *input = dispatch->input + (size_t)(unit / dispatch->chosen) * output.width;
        for (int column = 0; column < output.width / BLOCK; column++) {
            floats x[BLOCK_VECTORS];
            load_block(x, input + column * BLOCK);
            emit(&outlet, task, &output, choice.place, column, x);
        }
    }
    flush(&outlet);
}

/* A unit is one block of output columns for one group. */
static void consult_units(const void *argument, int begin, int end) {
    const struct task *task = argument;
    const struct consult *consult = task->arguments;
    int width = consult->experts[0].output.width, columns = width / BLOCK;
    for (int unit = begin, count; unit < end; unit += count) {
        const struct group group = consult->groups[unit / columns];
        struct multiply multiply = consult->experts[group.expert];
        multiply.input += (size_t)group.first * multiply.matrix.blocks;
        if (multiply.output.floats) multiply.output.floats += (size_t)group.first * width;
        if (multiply.output.blocks) multiply.output.blocks += (size_t)group.first * columns;
        int column = unit % columns;
        count = MIN(columns - column, end - unit);
        struct task part = {.arguments = &multiply, .row_count = group.count};
        if ((part.rank = task->rank)) {
            part.rows = task->rows + group.first;
            part.reduced = task->reduced + (size_t)group.first * task->rank;
        }
        multiply_units(&part, column, column + count);
    }
}

static void combine_rows(const void *argument, int begin, int end) {
    const struct task *task = argument;
    const struct combine combine = *(const struct combine *)task->arguments;
    struct outlet outlet;
    open_outlet(&outlet);
    for (int row = begin; row < end; row++) {
        const struct choice *choices = combine.choices + (size_t)row * combine.chosen;
        for (int column = 0; column < combine.width / BLOCK; column++) {
            floats x[BLOCK_VECTORS] = {0};
            for (const struct choice *next = choices; next < choices + combine.chosen; next++) {
                const float *answer = combine.input + (size_t)next->place * combine.width;
                UNROLLED (int i = 0; i < BLOCK_VECTORS; i++)
                    x[i] = multiply_add(load(answer + column * BLOCK + i * LANES),
                                        splat(next->share), x[i]);
            }
            if (combine.accumulate) add_output(x, &combine.output, row, column);
            emit(&outlet, task, &combine.output, row, column, x);
        }
    }
    flush(&outlet);
}
