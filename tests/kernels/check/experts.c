/* Routing to experts, and combining their answers. */
#include "check.h"

/* Against each chosen expert's multiplication of that row alone. */
void check_experts(const struct instruction_set *set, int seed) {
    enum { MOST = 6 };
    int width = BLOCK * between(1, 2), experts = between(1, MOST), chosen = between(1, experts);
    int rows = seed % 8 ? between(1, 9) : between(65, 140), places = rows * chosen;
    int bits = seed % 3 ? 8 : 4, among_chosen = seed % 2;
    float *input = noise(rows, width, width), *router = noise(experts, width, width);
    float *answers = allocate(places * width, sizeof(float)), *balance = noise(MOST, width, width);
    float *result = allocate(rows * width, sizeof(float)), *answer = allocate(width, sizeof(float));
    struct block *blocks = allocate(places * width / BLOCK, sizeof *blocks);
    struct choice *choices = allocate(places, sizeof *choices);
    struct group *groups = allocate(places + 1, sizeof *groups);
    struct output outputs[MOST];
    struct multiply layers[MOST];
    for (int i = 0; i < experts; i++) {
        struct matrix matrix = {
            allocate(width * width * bits / 8, 1),
            allocate(width * width / BLOCK, 1),
            allocate(width, sizeof(float)),
            width,
            width / BLOCK,
            bits,
        };
        EXPECT(pack_matrix(set, alone, noise(width, width, width), &matrix));
        outputs[i] = (struct output){NULL, blocks, NULL, balance + i * width, width, bits};
        layers[i] = (struct multiply){blocks, NULL, matrix, .output = {answers, .width = width}};
    }
    struct route route = {
        input, router, choices, groups, width, FLOAT32, experts, chosen, among_chosen,
    };
    struct combine combine = {answers, choices, {result, .width = width}, width, chosen, true};
    memcpy(result, input, rows * width * sizeof(float));
    run(set, several, ROUTE, &route, 0, rows, NULL);
    run(set, several, DISPATCH, &(struct dispatch){input, choices, outputs, chosen}, 0, rows, NULL);
    run(set, several, CONSULT, &(struct consult){groups, layers}, 0, rows, NULL);
    run(set, several, COMBINE, &combine, 0, rows, NULL);

    for (int row = 0; row < rows; row++) {
        const float *x = input + row * width;
        double odds[MOST] = {0}, total = 0, picked = 0, expected[2 * BLOCK] = {0};
        for (int i = 0; i < experts; i++) {
            for (int k = 0; k < width; k++) odds[i] += (double)x[k] * router[i * width + k];
            total += odds[i] = exp(odds[i]);
        }
        for (int rank = 0; rank < chosen; rank++) {
            struct choice choice = choices[row * chosen + rank];
            double own = odds[choice.expert];
            for (int i = 0; i < experts; i++) EXPECT(odds[i] <= own * (1 + 1e-5));
            struct normalize quantize = {x, .output = outputs[choice.expert], .size = width};
            layers[choice.expert].output.floats = answer;
            run(set, alone, NORMALIZE, &quantize, 0, 1, NULL);
            run(set, alone, MULTIPLY, &layers[choice.expert], 0, 1, NULL);
            EXPECT(!memcmp(answer, answers + choice.place * width, width * sizeof(float)));
            for (int k = 0; k < width; k++) expected[k] += own * answer[k];
            picked += own;
            odds[choice.expert] = 0;
        }
        for (int k = 0; k < width; k++) {
            double sum = x[k] + expected[k] / (among_chosen ? picked : total);
            EXPECT(fabs(result[row * width + k] - sum) < 1e-4);
        }
    }

    for (int i = 0; i < width; i++) router[between(0, experts * width - 1)] = i ? INFINITY : NAN;
    run(set, several, ROUTE, &route, 0, rows, NULL);
    for (int row = 0; row < rows; row++) {
        unsigned seen = 0;
        for (int rank = 0; rank < chosen; rank++) seen |= 1 << choices[row * chosen + rank].expert;
        EXPECT(__builtin_popcount(seen) == chosen && seen < 1u << experts);
    }
}
