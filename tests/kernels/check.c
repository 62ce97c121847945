/* Runs every operation on odd shapes in buffers of exactly the right size, with each instruction
 * set. Results must agree with plain arithmetic in doubles and with the portable set, and must
 * keep their bits whatever the batch and the threads. Prints the sets that it checked.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tasks.h"

#define EXPECT(condition)                                                                     \
    if (!(condition)) {                                                                       \
        fprintf(stderr, "%s, seed %d, line %d: %s\n", set->name, seed, __LINE__, #condition); \
        exit(1);                                                                              \
    }
#define SHORT_SEQUENCE 8
#define PADDED(size) (DIVIDE_UP(size, BLOCK) * BLOCK)

extern const struct instruction_set portable, avx_vnni, avx512_vnni;

static struct pool *alone, *several;
static void *allocations[64];
static int allocation_count;
static uint32_t state;

static void *allocate(size_t count, size_t size) {
    return allocations[allocation_count++] = calloc(count, size);
}

static void release(void) {
    while (allocation_count) free(allocations[--allocation_count]);
}

static int between(int low, int high) {
    state = state * 1664525 + 1013904223;
    return low + (state >> 8) % (high - low + 1);
}

static float *noise(int rows, int size, int width) {
    float *values = allocate(rows * width, sizeof(float));
    for (int i = 0; i < rows * size; i++)
        values[i / size * width + i % size] = between(-1000, 1000) / 1000.0f;
    return values;
}

static double length(const float *values, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += (double)values[i] * values[i];
    return sqrt(sum);
}

static double distance(const float *a, const float *b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += ((double)a[i] - b[i]) * (a[i] - b[i]);
    return sqrt(sum);
}

static void run(const struct instruction_set *set, struct pool *pool, int kind,
                const void *arguments, int start, int count, const int32_t *pages) {
    int32_t *tokens = calloc(count, sizeof *tokens);
    struct span span = {.start = start, .count = count};
    struct batch batch = {.spans = &span, .span_count = 1, .tokens = tokens, .pages = pages};
    batch.short_length = SHORT_SEQUENCE;
    if (!run_program(set, pool, &(struct operation){arguments, kind, false}, 1, &batch)) exit(2);
    free(tokens);
}

/* Blocks that come out of the rotation as a few equal peaks. Multiplied by themselves, they take
 * the 16-bit sums to their limits. */
static void make_extreme(float *row, int width) {
    for (float *block = row; block < row + width; block += BLOCK) {
        memset(block, 0, BLOCK * sizeof(float));
        int first = between(0, BLOCK - 1), peaks = between(1, 5), sign = between(0, 1) * 2 - 1;
        int stride = between(0, 1) ? 8 : 1;
        for (int peak = 0; peak < peaks; peak++)
            for (int i = 0; i < BLOCK; i++)
                block[i] += __builtin_parity(i & (first + peak * stride)) ? -sign : sign;
    }
}

static double activated(double x, enum activation activation) {
    switch (activation) {
    case SILU: return x / (1 + exp(-x));
    case GELU: return x / 2 * (1 + erf(x / sqrt(2)));
    case GELU_TANH: return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case RELU: return fmax(x, 0);
    case TANH: return tanh(x);
    default: return x;
    }
}

static void check_multiply(const struct instruction_set *set, int seed) {
    int size = between(1, 130), width = PADDED(size), outputs = between(1, 70);
    int rows = seed % 5 ? seed % 11 + 1 : between(60, 140), bits = seed % 3 ? 8 : 4;
    int gated = seed % 4 == 3, matrix_rows = PADDED(outputs) << gated;
    float *input = noise(rows, size, width), *weights = noise(matrix_rows, size, width);
    if (seed % 2) {
        size = width;
        for (int row = 0; row < rows; row++) make_extreme(input + row * width, width);
        for (int i = 0; i < matrix_rows * width; i++)
            weights[i] = input[i % (rows * width)] * (i / width % 3 ? 1 : -1);
    }
    struct matrix matrix = {
        allocate(matrix_rows * width * bits / 8, 1),
        allocate(matrix_rows * width / BLOCK, 1),
        allocate(matrix_rows, sizeof(float)),
        matrix_rows,
        width / BLOCK,
        bits,
    };
    EXPECT(pack_matrix(set, several, weights, &matrix));
    struct block *blocks = allocate(rows * width / BLOCK, sizeof *blocks);
    float *balance = allocate(width, sizeof(float)),
          *unbalanced = allocate(rows * width, sizeof(float));
    for (int i = 0; i < width; i++) balance[i] = 1 << between(0, 3);
    for (int i = 0; i < rows * width; i++) unbalanced[i] = input[i] / balance[i % width];
    struct normalize quantize = {unbalanced, .output = {NULL, blocks, NULL, balance, width, bits},
                                 .size = size};

    float *results[4];
    for (int i = 0; i < 4; i++) results[i] = allocate(rows * outputs, sizeof(float));
    struct multiply multiply = {blocks, NULL, matrix, .output = {results[0], .width = outputs}};
    run(set, several, NORMALIZE, &quantize, 0, rows, NULL);
    run(set, several, MULTIPLY, &multiply, 0, rows, NULL);
    for (int row = 0; row < rows; row++) {
        struct multiply one = multiply;
        one.input += row * matrix.blocks;
        one.output.floats = results[1] + row * outputs;
        run(set, alone, MULTIPLY, &one, 0, 1, NULL);
    }
    EXPECT(!memcmp(results[0], results[1], rows * outputs * sizeof(float)));

    for (int i = 0; i < rows * outputs; i++) {
        const float *x = input + i / outputs * width, *w = weights + i % outputs * width;
        double exact = 0;
        for (int k = 0; k < width; k++) exact += (double)x[k] * w[k];
        double bound = length(x, width) * length(w, width) * (bits == 8 ? 0.025 : 0.2);
        EXPECT(fabs(results[0][i] - exact) <= bound);
    }

    /* Offsets are each set's own, but values and scales mean the same to all. */
    struct block *copies = allocate(rows * matrix.blocks, sizeof *copies);
    for (int i = 0; i < rows * matrix.blocks; i++) {
        copies[i] = blocks[i];
        copies[i].offset = 0;
        for (int k = 0; k < BLOCK; k++) copies[i].offset -= blocks[i].values[k] * (1 << (bits - 1));
    }
    struct multiply reference = {copies, NULL, matrix, .output = {results[2], .width = outputs}};
    run(&portable, alone, MULTIPLY, &reference, 0, rows, NULL);
    EXPECT(distance(results[0], results[2], rows * outputs) <=
           1e-5 * length(results[2], rows * outputs));

    float *linear = allocate(rows * matrix_rows, sizeof(float));
    multiply.bias = noise(1, matrix_rows, matrix_rows);
    multiply.output = (struct output){linear, .width = matrix_rows};
    run(set, several, MULTIPLY, &multiply, 0, rows, NULL);
    multiply.output = (struct output){results[3], .width = outputs};
    multiply.activation = between(IDENTITY, TANH);
    multiply.gated = gated;
    run(set, several, MULTIPLY, &multiply, 0, rows, NULL);
    for (int i = 0; i < rows * outputs; i++) {
        int column = i % outputs;
        const float *x =
            linear + i / outputs * matrix_rows + column + column / BLOCK * BLOCK * gated;
        double factor = gated ? x[BLOCK] : 1, exact = activated(x[0], multiply.activation) * factor;
        EXPECT(fabs(results[3][i] - exact) <= 1e-5 * (fabs(exact) + fabs(factor)));
    }

    /* With remainders the input is all but exact, so products are linear in it. */
    int few = MIN(rows, SHORT_SEQUENCE);
    multiply = (struct multiply){blocks, allocate(few * matrix.blocks, sizeof *blocks), matrix};
    quantize.output.remainders = (struct block *)multiply.remainders;
    for (int way = 0; way < 2; way++) {
        for (int part = 0; part <= way; part++) {
            float *some = allocate(few * width, sizeof(float));
            for (int i = 0; i < few * width; i++)
                some[i] = way && i % 3 % 2 != part ? 0 : unbalanced[i];
            quantize.input = some;
            multiply.output = (struct output){results[way + part], .width = outputs};
            run(set, several, NORMALIZE, &quantize, 0, few, NULL);
            run(set, several, MULTIPLY, &multiply, 0, few, NULL);
        }
    }
    for (int i = 0; i < few * outputs; i++) {
        double scale = length(input + i / outputs * width, width) *
                       length(weights + i % outputs * width, width);
        EXPECT(fabs(results[0][i] - results[1][i] - results[2][i]) <= 2e-4 * scale);
    }

    /* A matrix that is its own remainder adds its products again, times those scales. */
    struct matrix lost = matrix;
    lost.scales = allocate(matrix_rows, sizeof(float));
    for (int i = 0; i < matrix_rows; i++) lost.scales[i] = i % 3;
    multiply.remainders = allocate(few * matrix.blocks, sizeof *blocks);
    quantize.input = allocate(few * width, sizeof(float));
    quantize.output = (struct output){NULL, (void *)multiply.remainders, NULL, balance, width, bits};
    run(set, several, NORMALIZE, &quantize, 0, few, NULL);
    for (int way = 0; way < 2; way++) {
        multiply.matrix.remainder = way ? &lost : NULL;
        multiply.output.floats = results[way];
        run(set, several, MULTIPLY, &multiply, 0, few, NULL);
    }
    for (int i = 0; i < few * outputs; i++) {
        double expected = results[0][i] * (1.0 + i % outputs % 3);
        EXPECT(fabs(results[1][i] - expected) <= 1e-6 * fabs(expected));
    }

    weights[between(0, matrix_rows * width - 1)] = seed % 2 ? NAN : INFINITY;
    EXPECT(!pack_matrix(set, several, weights, &matrix));
}

static double half(uint16_t bits) {
    return (bits >> 15 ? -1 : 1) * ldexp(1024 + (bits & 1023), (bits >> 10 & 31) - 25);
}

/* As kernels.h defines it. */
static double kept_weight(const struct kept_panel *panel, int row, int column) {
    int block = column / BLOCK, quad = column % BLOCK / 4, value = 0, zero = 1 << (panel->bits - 1);
    for (int done = 0, bits = 8; bits; bits /= 2) {
        if (!(panel->bits & bits)) continue;
        size_t at = (done + quad * bits / 8) * panel->plane_bytes + block * LINE + 4 * row;
        value |= (panel->values[at + column % 4] >> quad * bits % 8 & ((1 << bits) - 1)) << done;
        done += bits;
    }
    uint16_t step = panel->steps[block * PANEL + row];
    int own = step >> quad / 4 * 8 & 255;
    if (panel->scaling == HALF) return (value - zero) * half(step);
    if (panel->scaling == HALF_AND_MINIMUM)
        return value * half(step) + half(panel->factors[block * PANEL + row]);
    const uint16_t *factors = panel->factors + block / SUPER_BLOCK * 2 * PANEL + row;
    double first = half(factors[0]), second = half(factors[PANEL]);
    if (panel->scaling == TWO_STEPS) return (value - zero) * (int8_t)own * first;
    if (panel->scaling == STEP_AND_MINIMUM) return value * (step & 63) * first - (step >> 8) * second;
    return value * (own & 15) * first - (own >> 4) * second;
}

static struct kept_panel random_panel(int form, int blocks, bool extreme) {
    int bits = "8545465432"[form] - '0', scaling = "0001132234"[form] - '0';
    int counts[] = {blocks * PANEL, scaling == HALF_AND_MINIMUM ? blocks * PANEL : blocks * 4};
    uint8_t *values = allocate(bits * blocks, LINE);
    for (int i = 0; i < bits * blocks * LINE; i++)
        values[i] = extreme ? (i / LINE % blocks % 2 ? 255 : 0) : between(0, 255);
    uint16_t *halves[2];
    for (int part = 0; part < 2; part++) {
        halves[part] = allocate(counts[part], sizeof(uint16_t));
        for (int i = 0; i < counts[part]; i++) {
            uint16_t number = between(0x2000, 0x2fff) | between(0, 1) << 15;
            if (!part && scaling > HALF_AND_MINIMUM) number = between(0, 0xffff);
            halves[part][i] = !part && scaling == STEP_AND_MINIMUM ? number & 0x3f3f : number;
        }
    }
    return (struct kept_panel){values, halves[0], halves[1], blocks * LINE, bits, scaling};
}

static void check_kept(const struct instruction_set *set, int seed) {
    int blocks = SUPER_BLOCK * between(1, 2), width = blocks * BLOCK, rows = seed % 19 + 1;
    bool extreme = seed / 10 % 2; /* Takes the 16-bit sums to their limits. */
    struct kept_panel panels[] = {random_panel(seed % 10, blocks, extreme),
                                  random_panel(between(0, 9), blocks, false)};
    float *input = noise(rows, width, width), *results = allocate(2 * rows * BLOCK, sizeof(float));
    for (int i = 0; extreme && i < rows * width; i++) input[i] = i / width % 2 ? 1 : -1;
    struct block *x = allocate(rows * blocks, sizeof *x);
    struct normalize quantize = {input, .output = {.blocks = x, .width = width}, .size = width};
    struct multiply multiply = {x, .matrix = {.rows = BLOCK, .blocks = blocks, .kept = panels},
                                .output = {results, .width = BLOCK}};
    run(set, several, NORMALIZE, &quantize, 0, rows, NULL);
    run(set, several, MULTIPLY, &multiply, 0, rows, NULL);
    for (int row = 0; row < rows; row++) {
        multiply.input = x + row * blocks, multiply.output.floats = results + (rows + row) * BLOCK;
        run(set, alone, MULTIPLY, &multiply, 0, 1, NULL);
        int output = between(0, BLOCK - 1);
        double exact = 0, size = 0;
        for (int k = 0; k < width; k++) {
            const struct block *block = multiply.input + k / BLOCK;
            double value = block->values[k % BLOCK] * block->scale;
            double product = value * kept_weight(panels + output / PANEL, output % PANEL, k);
            EXPECT(fabs(value - input[row * width + k]) <= 0.004);
            exact += product, size += fabs(product);
        }
        EXPECT(fabs(results[row * BLOCK + output] - exact) <= 1e-5 * size);
    }
    EXPECT(!memcmp(results, results + rows * BLOCK, rows * BLOCK * sizeof(float)));

    struct gather gather = {panels, input, .width = width, .format = KEPT_PANELS, .key = POSITION,
                            .scale = 2};
    run(set, several, GATHER, &gather, 13, rows, NULL);
    for (int i = 0, row = 13; i < rows * width; row = 13 + ++i / width) {
        double exact = 2 * kept_weight(panels + row / PANEL, row % PANEL, i % width);
        EXPECT(fabs(input[i] - exact) <= 1e-4 * (1 + fabs(exact)));
    }
}

static void check_rows(const struct instruction_set *set, int seed) {
    int size = between(2, 100), width = PADDED(size), rows = between(1, 9);
    uint16_t *table = allocate(rows * width, sizeof *table);
    float *exact = allocate(rows * width, sizeof(float)),
          *input = allocate(rows * width, sizeof(float));
    int format = seed % 2 ? FLOAT16 : BFLOAT16, fraction_bits = seed % 2 ? 10 : 7;
    for (int i = 0; i < rows * width; i++) {
        if (i % width >= size) continue;
        int sign = between(0, 1), power = between(-3, 3), fraction = between(0, 127);
        table[i] = sign << 15 | (power + (seed % 2 ? 15 : 127)) << fraction_bits | fraction;
        exact[i] = ldexp((1 - 2 * sign) * (1 + ldexp(fraction, -fraction_bits)), power);
    }
    /* Every token is 0: either padding, which reads the first row, or counted from the second. */
    struct gather gather = {table, input, width, format, ORDINAL, false, 0.5f, seed % 3};
    run(set, several, GATHER, &gather, 0, rows - 1, NULL);
    for (int i = 0; i < (rows - 1) * width; i++)
        EXPECT(input[i] == exact[seed % 3 ? width + i : i % width] / 2);
    gather = (struct gather){table, input, width, format, POSITION, false, 1};
    run(set, several, GATHER, &gather, 0, rows, NULL);
    EXPECT(!memcmp(input, exact, rows * width * sizeof(float)));

    float *means = allocate(rows * width, sizeof(float));
    run(set, several, AVERAGE, &(struct average){input, means, width}, 0, rows, NULL);
    for (int i = 0; i < rows * width; i++) {
        double sum = 0;
        for (int row = 0; row < rows; row++) sum += input[row * width + i % width];
        EXPECT(fabs(means[i] - sum / rows) < 1e-5);
    }

    float *weight = noise(1, size, width), *bias = seed % 3 ? noise(1, size, width) : NULL;
    float *output = allocate(rows * size, sizeof(float));
    struct normalize normalize = {
        input, weight, bias, {output, .width = size}, bias ? LAYER_NORM : RMS_NORM, size, 0.01f,
    };
    run(set, several, NORMALIZE, &normalize, 0, rows, NULL);
    normalize.output = (struct output){exact, .width = width};
    normalize.accumulate = true;
    run(set, several, NORMALIZE, &normalize, 0, rows, NULL);
    for (int row = 0; row < rows; row++) {
        const float *x = input + row * width;
        double mean = 0, variance = 0.01;
        for (int i = 0; bias && i < size; i++) mean += (double)x[i] / size;
        for (int i = 0; i < size; i++) variance += (x[i] - mean) * (x[i] - mean) / size;
        for (int i = 0; i < size; i++) {
            double expected = (x[i] - mean) / sqrt(variance) * weight[i] + (bias ? bias[i] : 0);
            EXPECT(fabs(output[row * size + i] - expected) < 1e-4);
            EXPECT(exact[row * width + i] == x[i] + output[row * size + i]);
        }
    }
}

static void position_plainly(float *x, int size, const float *norm, const float *frequencies,
                             int rotated, int position) {
    double scale = 1 / sqrt(pow(length(x, size), 2) / size + 0.01);
    for (int i = 0; norm && i < size; i++) x[i] *= scale * norm[i];
    for (int i = 0; i < rotated / 2; i++) {
        double angle = position * frequencies[i], a = x[i], b = x[rotated / 2 + i];
        x[i] = a * cos(angle) - b * sin(angle);
        x[rotated / 2 + i] = b * cos(angle) + a * sin(angle);
    }
}

static void check_attention(const struct instruction_set *set, int seed) {
    bool is_long = seed % 8 == 0, causal = seed % 5 != 1;
    int size = seed == 1 ? MAX_HEAD_SIZE : 2 * between(1, is_long ? 9 : 35);
    int heads = between(1, 2), group = between(1, is_long ? 2 : 7), queries = heads * group;
    int rows = is_long ? between(257, 300) : between(1, 40), pages = DIVIDE_UP(rows, PAGE);
    int width = (queries + 2 * heads) * size, bits = seed % 3 ? 16 : 8;
    int window = between(0, 1) ? between(1, 40) : 0, reach = rows + PAGE;
    int rotated = seed % 4 ? size : 2 * between(0, size / 2);
    float scale = between(50, 150) / (100 * sqrtf(size));
    float *biases = seed % 3 == 1 ? noise(queries, 2 * reach, 2 * reach) : NULL;
    int page_bytes = DIVIDE_UP(size, PAGE) * PAGE * PAGE * bits / 8 + 4 * PAGE;
    float *source = noise(rows, width, width), *frequencies = noise(1, size / 2, size / 2);
    float *norm = seed % 2 ? noise(1, size, size) : NULL, *outputs[2];

    for (int way = 0; way < 2; way++) {
        int32_t *ids = allocate(pages, sizeof *ids);
        for (int i = 0; i < pages; i++) ids[i] = way ? pages - 1 - i : i;
        struct cache cache = {
            allocate(heads * pages, page_bytes),
            allocate(heads * pages, page_bytes),
            pages,
            page_bytes,
            heads,
            size,
            bits,
        };
        /* What an earlier sequence left must not show, even if it is not a number. */
        memset(cache.keys, way * 255, heads * pages * page_bytes);
        memset(cache.values, way * 255, heads * pages * page_bytes);
        float *projections = allocate(rows * width, sizeof(float));
        float *angles = allocate(rows * size, sizeof(float));
        memcpy(projections, source, rows * width * sizeof(float));
        outputs[way] = allocate(rows * queries * size, sizeof(float));
        struct pool *pool = way ? alone : several;
        for (int start = 0, count; start < rows; start += count) {
            int chunk = way && causal ? between(1, 19) : rows;
            count = MIN(chunk, rows - start);
            float *part = projections + start * width,
                  *output = outputs[way] + start * queries * size;
            struct remember remember = {
                part, angles, norm, norm, cache, width, queries, 0.01f, rotated,
            };
            struct attend attend = {
                part, output, cache, width, queries * size, queries, causal, window, scale, reach,
                .biases = biases,
            };
            struct angles rotation = {frequencies, angles, rotated / 2, 1};
            run(set, pool, ANGLES, &rotation, start, count, ids);
            run(set, pool, REMEMBER, &remember, start, count, ids);
            run(set, pool, ATTEND, &attend, start, count, ids);
        }
    }
    EXPECT(!memcmp(outputs[0], outputs[1], rows * queries * size * sizeof(float)));

    for (int row = 0; row < rows; row++)
        for (int head = 0; head < queries + heads; head++)
            position_plainly(source + row * width + head * size, size, norm, frequencies, rotated,
                             row);
    for (int i = 0; i < rows * queries; i++) {
        int row = i / queries, head = i % queries;
        double sums[MAX_HEAD_SIZE] = {0}, total = 0;
        for (int at = 0; at < (causal ? row + 1 : rows); at++) {
            if (window && abs(at - row) >= window) continue;
            const float *key = source + at * width + (queries + head / group) * size;
            double score = 0;
            for (int k = 0; k < size; k++) score += key[k] * source[row * width + head * size + k];
            double bias = biases ? biases[(2 * head + 1) * reach + at - row] : 0;
            double weight = exp(score * scale + bias);
            for (int k = 0; k < size; k++) sums[k] += weight * key[heads * size + k];
            total += weight;
        }
        for (int k = 0; k < size; k++)
            EXPECT(fabs(outputs[0][i * size + k] - sums[k] / total) < (bits == 8 ? 1e-2 : 1e-3));
    }
}

/* Against each chosen expert's multiplication of that row alone. */
static void check_experts(const struct instruction_set *set, int seed) {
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
static void check_low_rank(const struct instruction_set *set, int seed) {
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
