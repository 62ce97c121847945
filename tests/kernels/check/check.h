/* What the checks of each operation share. */
#pragma once

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tasks.h"

#define EXPECT(condition)                                                                      \
    if (!(condition)) {                                                                        \
        fprintf(stderr, "%s, seed %d, %s:%d: %s\n", set->name, seed, __func__, __LINE__,       \
                #condition);                                                                   \
        exit(1);                                                                               \
    }
#define SHORT_SEQUENCE 8
#define PADDED(size) (DIVIDE_UP(size, BLOCK) * BLOCK)

extern const struct instruction_set portable, avx_vnni, avx512_vnni;
extern struct pool *alone, *several;

/* Zeros, which are freed after the check. */
void *allocate(size_t count, size_t size);
int between(int low, int high);
float *noise(int rows, int size, int width);
double length(const float *values, int count);
double distance(const float *a, const float *b, int count);
void run(const struct instruction_set *set, struct pool *pool, int kind, const void *arguments,
         int start, int count, const int32_t *pages);

void check_multiply(const struct instruction_set *set, int seed);
void check_kept(const struct instruction_set *set, int seed);
void check_rows(const struct instruction_set *set, int seed);
void check_attention(const struct instruction_set *set, int seed);
void check_experts(const struct instruction_set *set, int seed);
void check_low_rank(const struct instruction_set *set, int seed);
