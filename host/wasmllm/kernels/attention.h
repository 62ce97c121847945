/* Attention over paged keys and values, with both of its products in 16-bit integers. */
#pragma once

#include "cache.h"

/* A tile multiplies this many queries with this many strips, each of PAGE keys or dimensions. */
#ifndef TILE_QUERIES
#define TILE_QUERIES 6
#define TILE_STRIPS 1
#endif

/* The softmax is rescaled at fixed positions, so that chunking cannot change its rounding. */
enum { SEGMENT = 16 * PAGE };

enum { PAGE_VECTORS = PAGE / LANES, TILE_VECTORS = TILE_STRIPS * PAGE_VECTORS };

/* It sees the positions from `first` up to `end`. Its scores are powers of two. */
struct query {
    _Alignas(LINE) float results[MAX_HEAD_SIZE];
    int16_t numbers[MAX_HEAD_SIZE];
    float scale, peak, total;
    int first, end;
    const float *biases; /* By the key's position, if there are any. */
    float *output;
};

/* What one segment adds to a query: results = results * shrink + unit * weights * values. */
struct share {
    _Alignas(LINE) float scores[SEGMENT];
    int16_t weights[SEGMENT];
    float peak, shrink, unit;
};

/* `count` pages of one cached head, from position `start`, and the page of keys after them. */
struct segment {
    const uint8_t *keys[SEGMENT / PAGE], *values[SEGMENT / PAGE], *next;
    const struct cache *cache;
    int start, count;
};

/* To sums[query], pair i of that query's factors times line i of each strip, for each i. */
INLINE void accumulate(integers sums[][TILE_VECTORS], const int16_t *factors, size_t stride,
                       int count, const uint8_t *strips[], const uint8_t *ahead[], int lines,
                       int bits) {
    for (int i = 0; i < lines; i++) {
        size_t offset = (size_t)i * PAGE * bits / 4;
        integers line[TILE_VECTORS];
        UNROLLED (int v = 0; v < TILE_VECTORS; v++) {
            const uint8_t *part = strips[v / PAGE_VECTORS] + v % PAGE_VECTORS * LANES * bits / 4;
            if (v % PAGE_VECTORS == 0) __builtin_prefetch(ahead[v / PAGE_VECTORS] + offset);
            if (bits == 8) line[v] = load_byte_pairs((const int8_t *)part + offset);
            else memcpy(line + v, part + offset, sizeof *line);
        }
        UNROLLED (int query = 0; query < count; query++) {
            int32_t pair = load_word((const char *)factors + query * stride, i);
            UNROLLED (int v = 0; v < TILE_VECTORS; v++)
                sums[query][v] = add_pair_products(sums[query][v], line[v], pair);
        }
    }
}

INLINE void score(const struct segment *segment, const struct query *queries, struct share *shares,
                  int count, int pages, int bits) {
    for (int first = 0; first < pages; first += TILE_STRIPS) {
        const uint8_t *strips[TILE_STRIPS], *ahead[TILE_STRIPS];
        UNROLLED (int i = 0; i < TILE_STRIPS; i++) {
            int page = MIN(first + i, pages - 1), later = first + TILE_STRIPS + i;
            strips[i] = segment->keys[page];
            ahead[i] = later < pages ? segment->keys[later] : segment->values[MIN(i, pages - 1)];
            __builtin_prefetch(page_scales(segment->cache, ahead[i]));
            __builtin_prefetch(page_scales(segment->cache, segment->values[page]));
        }
        integers sums[TILE_QUERIES][TILE_VECTORS] = {0};
        int lines = DIVIDE_UP(segment->cache->head_size, 2);
        accumulate(sums, queries->numbers, sizeof *queries, count, strips, ahead, lines, bits);
        UNROLLED (int v = 0; v < TILE_VECTORS; v++) {
            const float *scales = page_scales(segment->cache, strips[v / PAGE_VECTORS]);
            floats keys = load(scales + v % PAGE_VECTORS * LANES);
            UNROLLED (int query = 0; query < count; query++) {
                floats scores = to_floats(sums[query][v]) * keys * queries[query].scale;
                store(shares[query].scores + first * PAGE + v * LANES, scores);
            }
        }
    }
}

#define INDEX(lane, first) ((first) + lane)

/* Adds the biases, hides what is not seen, and finds the highest score so far. */
INLINE void find_peak(const struct segment *segment, const struct query *query, struct share *share,
                      int pages) {
    float *scores = share->scores;
    int length = pages * PAGE, first = query->first - segment->start;
    int end = query->end - segment->start;
    for (int i = 0; query->biases && i < length; i += LANES) {
        floats biases = load(query->biases + segment->start + i);
        store(scores + i, multiply_add(biases, splat(LOG2_E), load(scores + i)));
    }
    for (int i = first > 0 ? 0 : MAX(end, 0) / LANES * LANES; i < length; i += LANES) {
        integers at = (integers){EACH_LANE(INDEX, 0)} + i, seen = (at >= first) & (at < end);
        store(scores + i, where(seen, load(scores + i)) + where(~seen, splat(-INFINITY)));
    }

    floats peaks[2] = {splat(query->peak), load(scores + length - LANES)};
    for (int i = 0; i + LANES < length; i += 2 * LANES)
        UNROLLED (int v = 0; v < 2; v++) peaks[v] = maximum(peaks[v], load(scores + i + v * LANES));
    share->peak = maximum_of(maximum(peaks[0], peaks[1]));
}

INLINE void exponentiate(const struct segment *segment, struct query *query, struct share *share,
                         int pages) {
    float *scores = share->scores, peak = share->peak;
    floats totals = {0}, sizes = {0};
    for (int page = 0; page < pages; page++) {
        const float *scales = page_scales(segment->cache, segment->values[page]);
        UNROLLED (int i = 0; i < PAGE; i += LANES) {
            floats weight = decay(load(scores + page * PAGE + i) - peak);
            /* A slot that is not seen may be stale, with any bits for a scale. */
            floats scaled = where(weight > 0.0f, weight * load(scales + i));
            store(scores + page * PAGE + i, scaled);
            totals += weight;
            sizes += scaled;
        }
    }
    share->unit = sum_of(sizes) * (1 / MAX_LENGTH) + 1e-36f;
    share->shrink = decay(splat(query->peak - peak))[0];
    query->total = query->total * share->shrink + sum_of(totals);
    query->peak = peak;
}

/* Turns scores into weights. Those sum to MAX_LENGTH, so their products with values fit too.
 * Each stage ends in a long wait, which the next query's fills. */
static void soften(const struct segment *segment, struct query *queries, struct share *shares,
                   int count, int pages) {
    for (int i = 0; i < count; i++) find_peak(segment, queries + i, shares + i, pages);
    for (int i = 0; i < count; i++) exponentiate(segment, queries + i, shares + i, pages);
    for (struct share *share = shares; share < shares + count; share++) {
        float inverse = 1.0f / share->unit;
        for (int i = 0; i < pages * PAGE; i += LANES)
            store_shorts(share->weights + i, load(share->scores + i) * inverse);
    }
}

INLINE void mix(const struct segment *segment, struct query *queries, const struct share *shares,
                int count, int pages, int bits) {
    int last = (segment->cache->head_size - 1) / PAGE;
    for (int first = 0; first <= last; first += TILE_STRIPS) {
        integers sums[TILE_QUERIES][TILE_VECTORS] = {0};
        for (int page = 0; page < pages; page++) {
            const uint8_t *strips[TILE_STRIPS], *ahead[TILE_STRIPS];
            UNROLLED (int i = 0; i < TILE_STRIPS; i++) {
                int offset = MIN(first + i, last) * PAGE * PAGE * bits / 8;
                strips[i] = segment->values[page] + offset;
                ahead[i] = (page + 1 < pages ? segment->values[page + 1] : segment->next) + offset;
            }
            const int16_t *weights = shares->weights + page * PAGE;
            accumulate(sums, weights, sizeof *shares, count, strips, ahead, PAGE / 2, bits);
        }
        UNROLLED (int query = 0; query < count; query++)
            UNROLLED (int v = 0; v < TILE_VECTORS; v++) {
                float *results = queries[query].results + first * PAGE + v * LANES;
                floats kept = load(results) * shares[query].shrink;
                store(results,
                      multiply_add(to_floats(sums[query][v]), splat(shares[query].unit), kept));
            }
    }
}

static void attend_tile(const struct segment *segment, struct query *queries, int count) {
    int length = queries[count - 1].end - segment->start, bits = segment->cache->bits;
    if (length <= 0 || queries->first >= segment->start + segment->count * PAGE) return;
    int pages = MIN(DIVIDE_UP(length, PAGE), segment->count);
    struct share shares[TILE_QUERIES];
#define CASE(n)                                                     \
    if (n <= TILE_QUERIES && count == n) {                          \
        if (bits == 8) PRODUCT(segment, queries, shares, n, pages, 8); \
        else PRODUCT(segment, queries, shares, n, pages, 16);          \
    }
#define PRODUCT score
    EACH_COUNT(CASE);
#undef PRODUCT
    soften(segment, queries, shares, count, pages);
#define PRODUCT mix
    EACH_COUNT(CASE);
#undef PRODUCT
#undef CASE
}

/* Queries of one sequence and one cached head, in the order of their positions. */
static void attend_queries(const struct cache *cache, int head, const int32_t *ids,
                           struct query *queries, int count) {
    int last = DIVIDE_UP(queries[count - 1].end, PAGE);
    for (int first = queries->first / PAGE, end; first < last; first = end) {
        end = MIN((first * PAGE / SEGMENT + 1) * SEGMENT / PAGE, last);
        struct segment segment;
        segment.cache = cache, segment.start = first * PAGE, segment.count = end - first;
        segment.next = page_of(cache, cache->keys, head, ids[MIN(end, last - 1)]);
        for (int page = first; page < end; page++) {
            segment.keys[page - first] = page_of(cache, cache->keys, head, ids[page]);
            segment.values[page - first] = page_of(cache, cache->values, head, ids[page]);
        }
        for (int done = 0; done < count; done += TILE_QUERIES)
            attend_tile(&segment, queries + done, MIN(TILE_QUERIES, count - done));
    }
    for (const struct query *query = queries; query < queries + count; query++) {
        float inverse = 1.0f / query->total;
        for (int i = 0; i < cache->head_size; i++) query->output[i] = query->results[i] * inverse;
    }
}

/* Returns its vector, which is yet to be quantised. */
INLINE const float *begin_query(struct query *query, const struct task *task, int index, int head) {
    const struct attend *attend = task->arguments;
    const struct row *row = &task->rows[index];
    int size = attend->cache.head_size, position = row->keys[POSITION];
    const float *projections = attend->projections + (size_t)row->keys[BATCH_INDEX] * attend->width;
    prefetch_bytes((uintptr_t)(projections + 8 * attend->width + head * size), 4 * size);
    for (int i = 0; i < size; i += TILE_STRIPS * PAGE)
        UNROLLED (int v = 0; v < TILE_VECTORS; v++) store(query->results + i + v * LANES, splat(0));
    query->peak = -1e30f;
    query->total = 0;
    int window = attend->window ? attend->window : row->length;
    query->first = MAX(position + 1 - window, 0);
    query->end = MIN(position + (attend->causal ? 1 : window), row->length);
    size_t centre = (2 * (size_t)head + 1) * attend->reach;
    query->biases = attend->biases ? attend->biases + centre - position : NULL;
    query->output = attend->output + (size_t)index * attend->output_width + head * size;
    prefetch_bytes((uintptr_t)query->output, 4 * size);
    return projections + head * size;
}

INLINE void quantize_queries(const struct attend *attend, struct query *queries,
                             const float *const vectors[], int count) {
    int size = attend->cache.head_size;
    floats scales = vector_scales(vectors, count, size, 16), inverses = 1.0f / scales;
    for (int i = 0; i < count; i++) {
        quantize_vector(queries[i].numbers, vectors[i], size, inverses[i]);
        queries[i].scale = scales[i] * attend->scale * LOG2_E;
    }
}

/* A unit is one query. They are ordered by cached head, then row, so neighbours share keys. */
static void attend_units(const void *argument, int begin, int end) {
    const struct task *task = argument;
    const struct attend *attend = task->arguments;
    int group = attend->query_heads / attend->cache.heads;
    struct query queries[QUERY_GROUP];
    const float *vectors[QUERY_GROUP];

    int member = begin % group, index = begin / group % task->row_count;
    int head = begin / group / task->row_count;
    for (int unit = begin; unit < end;) {
        const int32_t *pages = task->rows[index].pages;
        int count = 0, cached_head = head;
        for (; count < QUERY_GROUP && unit < end; count++, unit++) {
            if (head != cached_head || task->rows[index].pages != pages) break;
            vectors[count] = begin_query(queries + count, task, index, head * group + member);
            if (++member < group) continue;
            member = 0;
            if (++index == task->row_count) index = 0, head++;
        }
        for (int done = 0; done < count; done += LANES)
            quantize_queries(attend, queries + done, vectors + done, MIN(LANES, count - done));
        attend_queries(&attend->cache, cached_head, pages, queries, count);
    }
}
