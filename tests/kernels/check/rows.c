/* Operations on single rows: gathering, averaging and normalising. */
#include "check.h"

void check_rows(const struct instruction_set *set, int seed) {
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
