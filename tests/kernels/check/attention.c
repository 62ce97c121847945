/* Rotation, the KV cache and attention. */
#include "check.h"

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

void check_attention(const struct instruction_set *set, int seed) {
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
