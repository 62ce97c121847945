/* Chooses an instruction set, and runs a program one operation after another. */
#include <stdlib.h>

#include "tasks.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

extern const struct instruction_set avx512_vnni, avx_vnni, avx2, neon_dot, portable;

int interface_version(void) { return INTERFACE_VERSION; }

const struct instruction_set *instruction_set_at(int index) {
    const struct instruction_set *usable[4];
    int count = 0;
#if defined(__x86_64__)
    /* The builtin also knows whether the system saves the registers, but not every feature. */
    unsigned a, b, c, d;
    bool has_f16c = __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
    bool has_avx_vnni = __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & bit_AVXVNNI;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c) {
        if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
            __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni"))
            usable[count++] = &avx512_vnni;
        if (has_avx_vnni) usable[count++] = &avx_vnni;
        usable[count++] = &avx2;
    }
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable[count++] = &neon_dot;
#elif defined(__aarch64__) && defined(__APPLE__)
    usable[count++] = &neon_dot;
#endif
    usable[count++] = &portable;
    return index < count ? usable[index] : NULL;
}

const char *instruction_set_name(const struct instruction_set *set) { return set->name; }

/* A counting sort. An expert with many rows gets several groups, of about one size. */
static void sort_choices(const struct route *route, int count) {
    int places[MAX_EXPERTS] = {0}, place = 0;
    for (int i = 0; i < count; i++) places[route->choices[i].expert]++;
    struct group *group = route->groups;
    for (int expert = 0; expert < route->experts; expert++) {
        int left = places[expert];
        places[expert] = place;
        for (int groups = DIVIDE_UP(left, ROW_GROUP); groups; groups--) {
            int size = DIVIDE_UP(left, groups);
            *group++ = (struct group){expert, place, size};
            place += size;
            left -= size;
        }
    }
    group->count = 0;
    for (int i = 0; i < count; i++) route->choices[i].place = places[route->choices[i].expert]++;
}

static void run_operation(work_function *work, struct pool *pool, int kind, struct task *task) {
    int rows = task->row_count;
    if (kind == MULTIPLY) {
        const struct multiply *multiply = task->arguments;
        int columns = DIVIDE_UP(multiply->output.width, BLOCK);
        pool_run(pool, work, task, DIVIDE_UP(rows, ROW_GROUP) * columns, 1);
    } else if (kind == ATTEND) {
        const struct attend *attend = task->arguments;
        int group = attend->query_heads / attend->cache.heads;
        int grain = rows < QUERY_GROUP / 2 ? group : QUERY_GROUP / 2;
        pool_run(pool, work, task, rows * attend->query_heads, grain);
    } else if (kind == ROUTE) {
        const struct route *route = task->arguments;
        pool_run(pool, work, task, rows, 1);
        sort_choices(route, rows * route->chosen);
    } else if (kind == DISPATCH) {
        const struct dispatch *dispatch = task->arguments;
        pool_run(pool, work, task, rows * dispatch->chosen, 4);
    } else if (kind == CONSULT) {
        const struct consult *consult = task->arguments;
        int groups = 0;
        while (consult->groups[groups].count) groups++;
        pool_run(pool, work, task, groups * (consult->experts[0].output.width / BLOCK), 1);
    } else {
        pool_run(pool, work, task, rows, kind == REMEMBER ? PAGE / 2 : 4);
    }
}

/* A multiplication's rows, or a consultation's places, through their adapters' `down`. */
static void reduce(const struct instruction_set *set, struct pool *pool, struct task task,
                   const struct multiply *multiply) {
    int rows = task.row_count, grain = rows < ROW_GROUP / 2 ? 1 : LOW_RANK_TILE;
    task.arguments = multiply;
    pool_run(pool, set->reduce, &task, rows * (task.rank / PANEL), grain);
    pool_run(pool, set->narrow, &task, rows, ROW_GROUP);
}

/* A row for each place, whose adapter is its expert's term alone. NULL if there was no memory. */
static struct row *places_of(const struct task *task) {
    const struct consult *consult = task->arguments;
    struct row *places = calloc((size_t)task->row_count * consult->chosen, sizeof *places);
    for (int i = 0; places && i < task->row_count * consult->chosen; i++) {
        const struct low_rank *term = term_of(task, i / consult->chosen);
        const struct choice choice = consult->choices[i];
        if (term)
            places[choice.place].adapter = (const struct low_rank *)term->down + choice.expert;
    }
    return places;
}

/* With whatever the rows' adapters add to it. False if there was no memory. */
static bool run_adapted(const struct instruction_set *set, struct pool *pool, int kind,
                        struct task task) {
    for (int row = 0; row < task.row_count; row++) {
        const struct low_rank *term = term_of(&task, row);
        if (term) task.rank = MAX(task.rank, term->rank);
    }
    if (!task.rank) {
        run_operation(set->operations[kind], pool, kind, &task);
        return true;
    }
    const struct consult *consult = kind == CONSULT ? task.arguments : NULL;
    struct row *places = consult ? places_of(&task) : NULL;
    if (consult)
        task = (struct task){consult, places, task.row_count * consult->chosen, 0, task.rank, NULL};
    task.reduced = malloc(sizeof(float) * task.row_count * task.rank);
    bool has_memory = task.rows && task.reduced;
    if (has_memory) {
        if (kind == MULTIPLY) reduce(set, pool, task, task.arguments);
        if (consult) reduce(set, pool, task, consult->experts);
        run_operation(set->operations[kind], pool, kind, &task);
        if (kind == GATHER) pool_run(pool, set->adapt_gathered, &task, task.row_count, 4);
    }
    free(task.reduced);
    free(places);
    return has_memory;
}

bool run_program(const struct instruction_set *set, struct pool *pool,
                 const struct operation *operations, int count, const struct batch *batch) {
    int total = 0;
    for (int i = 0; i < batch->span_count; i++) total += batch->spans[i].count;
    if (!total) return true;
    struct row *all = malloc(2 * sizeof *all * total);
    if (!all) return false;

    struct row *wanted = all + total;
    int index = 0, wanted_count = 0;
    for (const struct span *span = batch->spans; index < total; span++) {
        for (int i = 0; i < span->count; i++, index++) {
            all[index] = (struct row){
                .pages = batch->pages + span->first_page,
                .adapter = batch->adapters ? batch->adapters[span - batch->spans] : NULL,
                .keys[TOKEN] = batch->tokens[index],
                .keys[TOKEN_TYPE] = batch->token_types ? batch->token_types[index] : 0,
                .keys[POSITION] = span->start + i,
                .keys[BATCH_INDEX] = index,
                .length = span->start + span->count,
                .is_short = span->start + span->count <= batch->short_length,
            };
            if (i >= span->first_wanted && i < span->first_wanted + span->wanted)
                wanted[wanted_count++] = all[index];
        }
    }

    bool has_memory = true;
    for (int i = 0; i < count && has_memory; i++) {
        struct task task = {
            .arguments = operations[i].arguments,
            .rows = operations[i].only_wanted ? wanted : all,
            .row_count = operations[i].only_wanted ? wanted_count : total,
            .operation = i,
        };
        if (task.row_count) has_memory = run_adapted(set, pool, operations[i].kind, task);
    }
    free(all);
    return has_memory;
}

bool pack_matrix(const struct instruction_set *set, struct pool *pool, const float *weights,
                 const struct matrix *matrix) {
    atomic_bool finite = true;
    pool_run(pool, set->pack, &(struct packing){weights, matrix, &finite}, matrix->rows, PANEL);
    return finite;
}
