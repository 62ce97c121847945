/* Keys and values, in pages of scaled integers.
 *
 * A page of keys is [dimension / 2][slot][2], and one of values is [dimension / PAGE][slot / 2]
 * [PAGE][2]. So both halves of attention are the same product of pairs, with a lane for each
 * output. A page ends in a float scale for each slot.
 */
#pragma once

#include "rows.h"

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

INLINE void store_head(uint8_t *page, int slot, const int16_t *numbers, int size, bool is_key,
                       int bits) {
    for (int strip = 0; strip < size; strip += PAGE) {
        int first = strip * PAGE + (is_key ? 2 * slot : slot / 2 * 2 * PAGE + slot % 2);
        UNROLLED (int i = 0; i < PAGE; i++) {
            int at = first + (is_key ? i / 2 * 2 * PAGE + i % 2 : 2 * i);
            if (bits == 8) page[at] = (uint8_t)numbers[strip + i];
            else if (!is_key) ((int16_t *)page)[at] = numbers[strip + i];
            else if (i % 2 == 0) memcpy(page + 2 * at, numbers + strip + i, 2 * sizeof *numbers);
        }
    }
}

/* The 16-bit values of an even slot and the next, which fill whole lines between them. */
INLINE void store_value_pair(uint8_t *page, int slot, const int16_t *even, const int16_t *odd,
                             int size) {
    for (int i = 0; i < DIVIDE_UP(size, PAGE) * PAGE; i += LANES) {
        words pairs = load_shorts(even + i) | load_shorts(odd + i) << 16;
        int first = (i / PAGE * PAGE + slot) * PAGE + 2 * (i % PAGE);
        memcpy(page + 2 * first, &pairs, sizeof pairs);
    }
}

/* One head's keys or values, for up to LANES rows. They mostly share a page. */
INLINE void store_heads(const struct task *task, int first, int count, int head, bool is_key,
                        int bits) {
    const struct remember *remember = task->arguments;
    const struct cache cache = remember->cache;
    int size = cache.head_size, place = remember->query_heads + (is_key ? 0 : cache.heads) + head;
    const float *sources[LANES];
    for (int i = 0; i < count; i++) {
        sources[i] = remember->projections + (size_t)(first + i) * remember->width + place * size;
        prefetch_bytes((uintptr_t)(sources[i] + size), 4 * size);
    }
    floats scales = vector_scales(sources, count, size, bits), inverses = 1.0f / scales;
    int16_t numbers[LANES][MAX_HEAD_SIZE];
    for (int i = 0; i < count; i++) quantize_vector(numbers[i], sources[i], size, inverses[i]);
    for (int i = 0; i < count; i++) {
        const struct row *row = task->rows + first + i;
        int slot = row->keys[POSITION] % PAGE, id = row->pages[row->keys[POSITION] / PAGE];
        uint8_t *page = page_of(&cache, is_key ? cache.keys : cache.values, head, id);
        page_scales(&cache, page)[slot] = scales[i];
        bool is_paired = slot % 2 == 0 && i + 1 < count && row[1].pages == row->pages;
        if (is_paired && !is_key && bits == 16) {
            store_value_pair(page, slot, numbers[i], numbers[i + 1], size);
            page_scales(&cache, page)[slot + 1] = scales[++i];
        } else store_head(page, slot, numbers[i], size, is_key, bits);
    }
}

static void position_row(const struct remember *remember, int row) {
    int size = remember->cache.head_size, rotated = remember->rotated;
    for (int head = 0; head < remember->query_heads + remember->cache.heads; head++) {
        float *x = remember->projections + (size_t)row * remember->width + head * size;
        bool is_key = head >= remember->query_heads;
        position_head(x, size, is_key ? remember->key_norm : remember->query_norm,
                      remember->epsilon, rotated ? remember->angles + row * rotated : NULL,
                      rotated);
    }
}

static void remember_rows(const void *argument, int begin, int end) {
    const struct task *task = argument;
    const struct remember *remember = task->arguments;
    for (int first = begin; first < end; first += LANES) {
        int count = MIN(LANES, end - first);
        if (remember->rotated || remember->query_norm || remember->key_norm)
            for (int row = first; row < first + count; row++) position_row(remember, row);
        UNROLLED (int is_key = 0; is_key < 2; is_key++)
            for (int head = 0; head < remember->cache.heads; head++) {
                if (remember->cache.bits == 8) store_heads(task, first, count, head, is_key, 8);
                else store_heads(task, first, count, head, is_key, 16);
            }
    }
}
