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

INLINE void store_head(const struct cache *cache, uint8_t *page, int slot, const float *head,
                       bool is_key, int bits) {
    int16_t numbers[MAX_HEAD_SIZE];
    page_scales(cache, page)[slot] = quantize_vector(numbers, head, cache->head_size, bits);
    for (int strip = 0; strip < cache->head_size; strip += PAGE) {
        int first = strip * PAGE + (is_key ? 2 * slot : slot / 2 * 2 * PAGE + slot % 2);
        UNROLLED (int i = 0; i < PAGE; i++) {
            int at = first + (is_key ? i / 2 * 2 * PAGE + i % 2 : 2 * i);
            if (bits == 8) page[at] = (uint8_t)numbers[strip + i];
            else if (!is_key) ((int16_t *)page)[at] = numbers[strip + i];
            else if (i % 2 == 0) memcpy(page + 2 * at, numbers + strip + i, 2 * sizeof *numbers);
        }
    }
}

static void remember_rows(const void *argument, int begin, int end) {
    const struct task *task = argument;
    const struct remember *remember = task->arguments;
    const struct cache cache = remember->cache;
    int size = cache.head_size, rotated = remember->rotated;
    bool moves_queries = rotated || remember->query_norm;
    for (int row = begin; row < end; row++) {
        for (int head = moves_queries ? -remember->query_heads : 0; head < cache.heads; head++) {
            float *x = remember->projections + (size_t)row * remember->width +
                       (remember->query_heads + head) * size;
            prefetch_bytes((uintptr_t)(x + remember->width), 4 * size);
            prefetch_bytes((uintptr_t)(x + remember->width + cache.heads * size), 4 * size);
            position_head(x, size, head < 0 ? remember->query_norm : remember->key_norm,
                          remember->epsilon, rotated ? remember->angles + row * rotated : NULL,
                          rotated);
            if (head < 0) continue;
            int position = task->rows[row].keys[POSITION];
            int page = task->rows[row].pages[position / PAGE], slot = position % PAGE;
            UNROLLED (int is_key = 0; is_key < 2; is_key++) {
                uint8_t *target = page_of(&cache, is_key ? cache.keys : cache.values, head, page);
                const float *source = is_key ? x : x + cache.heads * size;
                if (cache.bits == 8) store_head(&cache, target, slot, source, is_key, 8);
                else store_head(&cache, target, slot, source, is_key, 16);
            }
        }
    }
}
