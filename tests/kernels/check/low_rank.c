/* Adapters' terms. */
#include "check.h"

/* Small whole numbers, so that only narrowing rounds. Returns the weights as [input][PANEL]. */
static float *fill_strips(uint8_t *strips, int count, int inputs) {
    float *weights = allocate(count * inputs * PANEL + 1, sizeof(float)), *weight = weights;
    for (uint8_t *strip = strips; count--; strip += (2 + inputs) * PANEL) {
        uint16_t scales[PANEL];
        for (int i = 0; i < PANEL; i++) scales[i] = between(15, 16) << 10; /* 1 or 2 */
        memcpy(strip, scales, sizeof scales);
        for (int i = 0; i < inputs * PANEL; i++) {
            int value = between(-3, 3);
            int input = i / PANEL;
            strip[2 * PANEL + (input / 2 * PANEL + i % PANEL) * 2 + input % 2] = (uint8_t)value;
            *weight++ = value * ((scales[i % PANEL] >> 10) - 14);
        }
    }
    return weights;
}

/* The matrix and the table are zeros, so a row's result is its adapter's term alone. */
void check_low_rank(const struct instruction_set *set, int seed) {
    enum { SPANS = 4, KEYS = 3 };
    int blocks = between(1, 3), width = between(1, 3) * BLOCK, panels = width / PANEL;
    int rank = between(1, 3) * PANEL, count = 2 * between(1, rank / 2), rows = 0;
    uint8_t *down = allocate(rank / PANEL * blocks, (2 + BLOCK) * PANEL);
    uint8_t *up = allocate(panels, (2 + count) * PANEL);
    float *downs = fill_strips(down, rank / PANEL * blocks, BLOCK);
    float *ups = fill_strips(up, panels, count), *table = allocate(KEYS * rank, sizeof(float));
    for (int i = 0; i < KEYS * rank; i++) table[i] = between(-3, 3);
    struct band *bands = allocate(width / BLOCK, sizeof *bands);
    for (int i = 0; i < width / BLOCK; i++)
        bands[i] = (struct band){i * (2 + count) * BLOCK, between(0, rank - count),
                                 between(0, 3) ? count : 0};

    struct low_rank terms[] = {{down, up, bands, rank, 0.5f}, {table, up, bands, rank, 1}};
    struct low_rank none[2] = {0};
    const struct low_rank *adapters[SPANS];
    struct span spans[SPANS];
    for (int i = 0; i < SPANS; i++) {
        adapters[i] = (const struct low_rank *[]){terms, terms, none, NULL}[between(0, 3)];
        spans[i] = (struct span){.count = between(1, seed % 3 ? 6 : 40)};
        rows += spans[i].count;
    }
    int32_t *tokens = allocate(rows, sizeof *tokens);
    struct block *input = allocate(rows * blocks, sizeof *input);
    for (int i = 0; i < rows; i++) tokens[i] = between(0, KEYS - 1);
    for (int i = 0; i < rows * blocks; i++) {
        input[i].scale = between(1, 2);
        for (int k = 0; k < BLOCK; k++) input[i].values[k] = between(-3, 3);
    }
    float *outputs = allocate(2 * rows * width, sizeof(float));
    void *zeros = allocate(width * blocks, BLOCK);
    struct multiply multiply = {
        .input = input,
        .matrix = {.values = zeros, .steps = zeros, .scales = zeros, width, blocks, 8},
        .output = {outputs, .width = width},
    };
    struct gather gather = {zeros, outputs + rows * width, width, FLOAT32, TOKEN};
    struct operation program[] = {{&multiply, MULTIPLY}, {&gather, GATHER}};
    struct batch batch = {spans, tokens, .pages = tokens, .span_count = SPANS, adapters};
    EXPECT(run_program(set, several, program, 2, &batch));

    for (int row = 0, span = 0, end = spans[0].count; row < rows; row++) {
        if (row == end) end += spans[++span].count;
        float reduced[3 * PANEL] = {0};
        for (int i = 0; i < rank * blocks * BLOCK; i++) {
            const struct block *block = input + row * blocks + i / PANEL / BLOCK % blocks;
            float x = block->values[i / PANEL % BLOCK] * block->scale;
            reduced[i / PANEL / BLOCK / blocks * PANEL + i % PANEL] += downs[i] * x / 2;
        }
        for (int i = 0; i < width; i++) {
            struct band band = bands[i / BLOCK];
            const float *key = table + tokens[row] * rank;
            float product = 0, looked_up = 0, error = 0;
            for (int k = 0; k < band.count && adapters[span] == terms; k++) {
                float weight = ups[(i / PANEL * count + k) * PANEL + i % PANEL];
                product += weight * reduced[band.first + k];
                looked_up += weight * key[band.first + k];
                error += fabsf(weight) / 60000; /* Half a step of 16 bits, for a length of 1. */
            }
            EXPECT(fabs(outputs[row * width + i] - product) <= error * length(reduced, rank));
            EXPECT(fabs(outputs[(rows + row) * width + i] - looked_up) <= error * length(key, rank));
        }
    }
}
