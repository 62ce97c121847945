/* Runs every operation on odd shapes in buffers of exactly the right size, with each instruction
 * set. Results must agree with plain arithmetic in doubles and with the portable set, and must
 * keep their bits whatever the batch and the threads. Prints the sets that it checked.
 */
#include "check.h"

struct pool *alone, *several;
static void *allocations[64];
static int allocation_count;
static uint32_t state;

void *allocate(size_t count, size_t size) {
    return allocations[allocation_count++] = calloc(count, size);
}

static void release(void) {
    while (allocation_count) free(allocations[--allocation_count]);
}

int between(int low, int high) {
    state = state * 1664525 + 1013904223;
    return low + (state >> 8) % (high - low + 1);
}

float *noise(int rows, int size, int width) {
    float *values = allocate(rows * width, sizeof(float));
    for (int i = 0; i < rows * size; i++)
        values[i / size * width + i % size] = between(-1000, 1000) / 1000.0f;
    return values;
}

double length(const float *values, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += (double)values[i] * values[i];
    return sqrt(sum);
}

double distance(const float *a, const float *b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += ((double)a[i] - b[i]) * (a[i] - b[i]);
    return sqrt(sum);
}

void run(const struct instruction_set *set, struct pool *pool, int kind, const void *arguments,
         int start, int count, const int32_t *pages) {
    int32_t *tokens = calloc(count, sizeof *tokens);
    struct span span = {.start = start, .count = count};
    struct batch batch = {.spans = &span, .span_count = 1, .tokens = tokens, .pages = pages};
    batch.short_length = SHORT_SEQUENCE;
    if (!run_program(set, pool, &(struct operation){arguments, kind, false}, 1, &batch)) exit(2);
    free(tokens);
}

static void check(const struct instruction_set *set, int seeds) {
    for (int seed = 0; seed < seeds; seed++) {
        state = seed;
        check_kept(set, seed);
        release();
        state = seed;
        check_multiply(set, seed);
        check_rows(set, seed);
        check_attention(set, seed);
        release();
        check_experts(set, seed);
        release();
        check_low_rank(set, seed);
        release();
    }
    puts(set->name);
}

int main(int count, char **arguments) {
    int seeds = count > 1 ? atoi(arguments[1]) : 1;
    alone = pool_create(1);
    several = pool_create(3);
#ifdef EMULATED_VNNI
    check(&avx512_vnni, seeds);
    check(&avx_vnni, seeds);
#else
    for (int i = 0; instruction_set_at(i); i++) check(instruction_set_at(i), seeds);
#endif
    pool_destroy(alone);
    pool_destroy(several);
}
