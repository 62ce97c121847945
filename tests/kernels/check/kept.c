/* Matrices that keep a GGUF file's own quantisation. */
#include "check.h"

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

void check_kept(const struct instruction_set *set, int seed) {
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
