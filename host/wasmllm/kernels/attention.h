/* Attention over paged keys and values.
 *
 * A page of keys is [dimension][slot], and one of values is [dimension / PAGE][slot][PAGE]. So
 * both halves of attention are the same product, with a lane for each output. With 8 bits, a
 * page ends in a float scale for each slot.
 */
#pragma once

#include "rows.h"

/* The softmax is rescaled at fixed positions, so that chunking cannot change its rounding. */
enum { SEGMENT = 16 * PAGE, PAGE_VECTORS = PAGE / LANES };

INLINE uint8_t *page_of(const struct cache *cache, uint8_t *base, int head, int page) {
    return base + ((size_t)head * cache->pages + page) * cache->page_bytes;
}

INLINE float *page_scales(const struct cache *cache, const uint8_t *page) {
    return (float *)(page + cache->page_bytes) - PAGE;
}

INLINE void position_head(float *restrict x, int size, const float *norm, float epsilon,
                          const float *restrict angles, int rotated) {
    if (norm) {
        float scale = 1.0f / sqrtf(moment(x, size, 0, true) + epsilon);
        for (int i = 0; i < size; i++) x[i] = x[i] * scale * norm[i];
    }
    for (int i = 0, half = rotated / 2; i < half; i++) {
        float a = x[i], b = x[half + i], cosine = angles[i], sine = angles[half + i];
        x[i] = a * cosine - b * sine;
        x[half + i] = b * cosine + a * sine;
    }
}

INLINE void store_head(const struct cache *cache, uint8_t *page, int slot, const float *head,
                       bool is_key) {
    int size = cache->head_size, padded = DIVIDE_UP(size, PAGE) * PAGE;
    float copy[MAX_HEAD_SIZE];
    if (size < padded) {
        memset(copy + padded - PAGE, 0, PAGE * sizeof(float));
        head = memcpy(copy, head, size * sizeof(float));
    }
    float inverse = 1;
    if (cache->bits == 8) {
        floats largest = splat(1e-20f);
        for (int i = 0; i < padded; i += LANES)
            largest = maximum(largest, absolute(load(head + i)));
        inverse = 1.0f / (page_scales(cache, page)[slot] = maximum_of(largest) / 127);
    }
    for (int i = 0; i < padded; i += LANES) {
        int first = is_key ? i * PAGE + slot : (i / PAGE * PAGE + slot) * PAGE + i % PAGE;
        int stride = is_key ? PAGE : 1;
        if (cache->bits == 8) {
            words bytes = (words)(load(head + i) * inverse + ROUNDER);
            UNROLLED (int lane = 0; lane < LANES; lane++)
                page[first + lane * stride] = (uint8_t)bytes[lane];
        } else {
            uint16_t halves[LANES];
            store_halves(halves, clamp(load(head + i), -65504.0f, 65504.0f));
            UNROLLED (int lane = 0; lane < LANES; lane++)
                ((uint16_t *)page)[first + lane * stride] = halves[lane];
        }
    }
}

static void remember_rows(const void *argument, int begin, int end) {
    const struct task *task = argument;
    const struct remember *remember = task->arguments;
    const struct cache cache = remember->cache;
    int size = cache.head_size, rotated = remember->rotated;
    for (int head = -remember->query_heads; head < cache.heads; head++) {
        for (int row = begin; row < end; row++) {
            float *x = remember->projections + (size_t)row * remember->width +
                       (remember->query_heads + head) * size;
            position_head(x, size, head < 0 ? remember->query_norm : remember->key_norm,
                          remember->epsilon, rotated ? remember->angles + row * rotated : NULL,
                          rotated);
            if (head < 0) continue;
            int position = task->rows[row].keys[POSITION];
            int page = task->rows[row].pages[position / PAGE], slot = position % PAGE;
            store_head(&cache, page_of(&cache, cache.keys, head, page), slot, x, true);
            store_head(&cache, page_of(&cache, cache.values, head, page), slot,
                       x + cache.heads * size, false);
        }
    }
}

/* Queries of one sequence and one cached head. Each sees positions from `first` up to `end`. */
struct queries {
    float vectors[QUERY_TILE][MAX_HEAD_SIZE], results[QUERY_TILE][MAX_HEAD_SIZE];
    float weights[QUERY_TILE][SEGMENT];
    float peaks[QUERY_TILE], totals[QUERY_TILE];
    int first[QUERY_TILE], end[QUERY_TILE];
    const float *biases[QUERY_TILE]; /* By the key's position, if there are any. */
    const int32_t *pages;
    int head;
};

/* sums[query] += factors[query][i] * stored[i][PAGE] for each i, while fetching `ahead`. */
INLINE void accumulate(floats sums[][PAGE_VECTORS], const float *factors, int stride, int count,
                       const uint8_t *stored, const uint8_t *ahead, int length, int bits) {
    for (int i = 0; i < length; i++) {
        __builtin_prefetch(ahead + i * PAGE * bits / 8);
        floats line[PAGE_VECTORS];
        UNROLLED (int v = 0; v < PAGE_VECTORS; v++)
            line[v] = bits == 8 ? load_bytes((const int8_t *)stored + i * PAGE + v * LANES)
                                : load_halves((const uint16_t *)stored + i * PAGE + v * LANES);
        UNROLLED (int query = 0; query < count; query++) {
            floats factor = splat(factors[query * stride + i]);
            UNROLLED (int v = 0; v < PAGE_VECTORS; v++)
                sums[query][v] = multiply_add(factor, line[v], sums[query][v]);
        }
    }
}

/* Turns a query's scores for `length` positions from `start` into weights. */
static void soften(struct queries *queries, int query, int start, int length, int size) {
    float *weights = queries->weights[query];
    for (int i = 0; queries->biases[query] && i < length; i += LANES)
        store(weights + i, load(weights + i) + load(queries->biases[query] + start + i));
    for (int i = 0; i < MIN(queries->first[query] - start, length); i++) weights[i] = -INFINITY;
    for (int i = MAX(queries->end[query] - start, 0); i < length; i++) weights[i] = -INFINITY;

    floats peaks = splat(queries->peaks[query]), totals = {0};
    for (int i = 0; i < length; i += PAGE) {
        floats highest = load(weights + i);
        UNROLLED (int v = 1; v < PAGE_VECTORS; v++)
            highest = maximum(highest, load(weights + i + v * LANES));
        peaks = maximum(peaks, highest);
    }
    float peak = maximum_of(peaks);
    for (int i = 0; i < length; i += LANES) {
        floats weight = exponential(load(weights + i) - peak);
        store(weights + i, weight);
        totals += weight;
    }
    if (queries->totals[query] > 0 && peak > queries->peaks[query]) {
        float shrink = exponential(splat(queries->peaks[query] - peak))[0];
        for (int i = 0; i < size; i++) queries->results[query][i] *= shrink;
        queries->totals[query] *= shrink;
    }
    queries->totals[query] += sum_of(totals);
    queries->peaks[query] = peak;
}

INLINE void attend_segment(const struct cache *cache, struct queries *queries, int start, int end,
                           int count, int bits) {
    int size = cache->head_size, pages = DIVIDE_UP(end - start, PAGE);
    const int32_t *ids = queries->pages + start / PAGE;
    const uint8_t *keys = page_of(cache, cache->keys, queries->head, 0);
    const uint8_t *values = page_of(cache, cache->values, queries->head, 0);
    size_t page_bytes = cache->page_bytes;

    for (int p = 0; p < pages; p++) {
        const uint8_t *page = keys + ids[p] * page_bytes;
        const uint8_t *ahead =
            p + 1 < pages ? keys + ids[p + 1] * page_bytes : values + ids[0] * page_bytes;
        floats sums[QUERY_TILE][PAGE_VECTORS] = {0};
        accumulate(sums, queries->vectors[0], MAX_HEAD_SIZE, count, page, ahead, size, bits);
        UNROLLED (int query = 0; query < count; query++)
            UNROLLED (int v = 0; v < PAGE_VECTORS; v++) {
                if (bits == 8) sums[query][v] *= load(page_scales(cache, page) + v * LANES);
                store(&queries->weights[query][p * PAGE + v * LANES], sums[query][v]);
            }
    }
    for (int query = 0; query < count; query++) soften(queries, query, start, pages * PAGE, size);

    for (int p = 0; p < pages; p++) {
        const uint8_t *page = values + ids[p] * page_bytes, *ahead = page;
        if (p + 1 < pages) ahead = values + ids[p + 1] * page_bytes;
        else if (end < queries->end[count - 1]) ahead = keys + ids[pages] * page_bytes;
        int slots = MIN(PAGE, end - start - p * PAGE); /* Later slots are stale. */
        for (int query = 0; bits == 8 && query < count; query++)
            for (int slot = 0; slot < slots; slot++)
                queries->weights[query][p * PAGE + slot] *= page_scales(cache, page)[slot];
        for (int i = 0; i < size; i += PAGE) {
            floats sums[QUERY_TILE][PAGE_VECTORS];
            UNROLLED (int query = 0; query < count; query++)
                UNROLLED (int v = 0; v < PAGE_VECTORS; v++)
                    sums[query][v] = load(&queries->results[query][i + v * LANES]);
            int offset = i * PAGE * bits / 8;
            accumulate(sums, &queries->weights[0][p * PAGE], SEGMENT, count, page + offset,
                       ahead + offset, slots, bits);
            UNROLLED (int query = 0; query < count; query++)
                UNROLLED (int v = 0; v < PAGE_VECTORS; v++)
                    store(&queries->results[query][i + v * LANES], sums[query][v]);
        }
    }
}

static void attend_queries(const struct cache *cache, struct queries *queries, int count) {
    int start = queries->first[0] / PAGE * PAGE, last = queries->end[count - 1];
    for (int end; start < last; start = end) {
        end = MIN((start / SEGMENT + 1) * SEGMENT, last);
#define CASE(n)                                                                 \
    if (n <= QUERY_TILE && count == n) {                                        \
        if (cache->bits == 8) attend_segment(cache, queries, start, end, n, 8); \
        else attend_segment(cache, queries, start, end, n, 16);                 \
    }
        EACH_COUNT(CASE);
#undef CASE
    }
}

/* A unit is one query. They are ordered by cached head, then row, so neighbours share keys. */
static void attend_units(const void *argument, int begin, int end) {
    const struct task *task = argument;
    const struct attend *attend = task->arguments;
    const struct cache cache = attend->cache;
    int size = cache.head_size, group = attend->query_heads / cache.heads;
    float scale = attend->scale, *outputs[QUERY_TILE];
    _Alignas(64) struct queries queries;

    int member = begin % group, index = begin / group % task->row_count;
    int head = begin / group / task->row_count;
    for (int unit = begin; unit < end;) {
        queries.head = head;
        queries.pages = task->rows[index].pages;
        int count = 0;
        for (; count < QUERY_TILE && unit < end; count++, unit++) {
            const struct row *row = &task->rows[index];
            if (head != queries.head || row->pages != queries.pages) break;
            int column = (head * group + member) * size;
            const float *query =
                attend->projections + (size_t)row->keys[BATCH_INDEX] * attend->width + column;
            for (int i = 0; i < size; i++) queries.vectors[count][i] = query[i] * scale;
            memset(queries.results[count], 0, DIVIDE_UP(size, PAGE) * PAGE * sizeof(float));
            queries.peaks[count] = -1e30f;
            queries.totals[count] = 0;
            int position = row->keys[POSITION];
            int window = attend->window ? attend->window : row->length;
            queries.first[count] = MAX(position + 1 - window, 0);
            queries.end[count] = MIN(position + (attend->causal ? 1 : window), row->length);
            size_t centre = (2 * (size_t)(head * group + member) + 1) * attend->reach;
            queries.biases[count] = attend->biases ? attend->biases + centre - position : NULL;
            outputs[count] = attend->output + (size_t)index * attend->output_width + column;
            if (++member < group) continue;
            member = 0;
            if (++index == task->row_count) index = 0, head++;
        }
        attend_queries(&cache, &queries, count);
        for (int query = 0; query < count; query++) {
            float inverse = 1.0f / queries.totals[query];
            for (int i = 0; i < size; i++) outputs[query][i] = queries.results[query][i] * inverse;
        }
    }
}
