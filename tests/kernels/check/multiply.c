/* Packed matrices: products, activations and remainders. */
#include "check.h"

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

/* Blocks are quantised several at a time. None may notice the others, even one that is spoilt. */
static void check_neighbours(const struct instruction_set *set, int seed, struct normalize quantize,
                             int rows) {
    int width = quantize.output.width, columns = width / BLOCK, spoilt = seed % (rows * columns);
    const struct block *together = quantize.output.blocks;
    struct block *blocks = allocate(rows * columns, sizeof *blocks);
    for (int row = 0; row < rows; row++) {
        struct normalize one = quantize;
        one.input += row * width;
        one.output.blocks = blocks + row * columns;
        run(set, alone, NORMALIZE, &one, 0, 1, NULL);
    }
    EXPECT(!memcmp(blocks, together, rows * columns * sizeof *blocks));

    float *input = allocate(rows * width, sizeof(float));
    memcpy(input, quantize.input, rows * width * sizeof(float));
    input[spoilt * BLOCK + seed % BLOCK] = seed % 2 ? NAN : INFINITY;
    quantize.input = input;
    quantize.output.blocks = blocks;
    run(set, alone, NORMALIZE, &quantize, 0, rows, NULL);
    EXPECT(!isfinite(blocks[spoilt].scale));
    blocks[spoilt] = together[spoilt];
    EXPECT(!memcmp(blocks, together, rows * columns * sizeof *blocks));
}

void check_multiply(const struct instruction_set *set, int seed) {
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
    check_neighbours(set, seed, quantize, rows);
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
