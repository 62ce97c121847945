/* The library's interface. library.py mirrors it: change both, and INTERFACE_VERSION with them.
 *
 * A model is a program: a list of operations, each over the rows (tokens) of a batch. A row's
 * result is summed in one fixed order, so its bits do not depend on its batch or on the threads.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

enum {
    INTERFACE_VERSION = 9,
    BLOCK = 32, /* Values that share a scale. Rows are padded with zeros to whole blocks. */
    PANEL = 16, /* Rows of a matrix that are interleaved, so that a vector lane is an output. */
    PAGE = 16,  /* Tokens in a page of keys or values. */
    PLANES = 4, /* A matrix is read from this many places at once: memory serves that faster. */
    SUPER_BLOCK = 8, /* Blocks that share a factor, in weights that are kept. */
    MAX_HEAD_SIZE = 256,
    MAX_EXPERTS = 1024,
};

/* BLOCK activations, quantised as quantize.h describes. */
struct block {
    int8_t values[BLOCK];
    int32_t offset; /* What a dot product starts from, to cancel the weights' zero point. */
    float scale;
};

/* What the 16 bits of a kept block's `steps` hold, and so what its weights are. */
enum scaling {
    HALF,              /* (value - zero point) * step, which is a 16-bit float */
    HALF_AND_MINIMUM,  /* value * step + the block's own factor */
    STEP_AND_MINIMUM,  /* value * byte 0 * factor 0 - byte 1 * factor 1 */
    TWO_STEPS,         /* (value - zero point) * the byte of its half * factor 0 */
    TWO_STEPS_AND_MINIMA, /* As STEP_AND_MINIMUM, with the nibbles of its half's byte */
};

/* PANEL rows whose values are kept as a quantised file had them, in their own order. A block has
 * a line in each of `bits` planes: first those of the low 8, 4 or 2 bits, then those of the rest.
 * A byte of a line holds the bits of as many consecutive quads as fit. */
struct kept_panel {
    const uint8_t *values;   /* [plane][panel][block][PANEL][4] */
    const uint16_t *steps;   /* [block][PANEL] */
    const uint16_t *factors; /* 16-bit floats: [super-block][2][PANEL], or [block][PANEL] */
    size_t plane_bytes;
    int32_t bits, scaling;
};

/* A weight is (value - zero point) * its block's step * its row's scale. A panel's block is 8
 * lines of [PANEL][4] bytes, or 4 lines of low and high nibbles, shared out among the planes. */
struct matrix {
    uint8_t *values; /* [plane][panel][block][line] */
    int8_t *steps;   /* [panel][block][PANEL] */
    float *scales;   /* [row] */
    int32_t rows, blocks, bits;
    const struct kept_panel *kept; /* If there are any, they stand for the three arrays. */
    /* What rounding lost, for rows that have remainders. Its scales are multiples of these. */
    const struct matrix *remainder;
};

/* Where an operation leaves its rows: as floats, as blocks for a matrix of `bits`, or both.
 * Without a `balance`, the blocks are for kept weights.
 * Rows of short sequences also leave what their blocks lost in `remainders`, if there are any. */
struct output {
    float *floats;
    struct block *blocks, *remainders;
    const float *balance; /* Multiplies what goes into blocks; the matrix was divided by it. */
    int32_t width, bits;
};

/* One layer's keys and values: [head][page] of each, as scaled integers of 16 or 8 bits. */
struct cache {
    uint8_t *keys, *values;
    int32_t pages, page_bytes, heads, head_size, bits;
};

enum number_format { FLOAT32, FLOAT16, BFLOAT16, KEPT_PANELS };
/* ORDINAL counts a whole text's tokens from 1, passing over padding tokens, for which it is 0. */
enum row_key { TOKEN, TOKEN_TYPE, POSITION, BATCH_INDEX, ORDINAL };
enum norm { NO_NORM, RMS_NORM, LAYER_NORM };
enum activation { IDENTITY, SILU, GELU, GELU_TANH, RELU, TANH };

/* Looks up a row of a table, for embeddings or to pick the wanted rows. */
struct gather {
    const void *table;
    float *output;
    int32_t width, format, key, accumulate;
    float scale;
    int32_t padding_token;
};

/* For each row, the mean of all the rows of its text. */
struct average {
    const float *input;
    float *output;
    int32_t width;
};

struct normalize {
    const float *input, *weight, *bias;
    struct output output;
    int32_t norm, size; /* `size` leaves out the padding. */
    float epsilon;
    int32_t accumulate;
};

/* A gated matrix alternates BLOCK rows that are activated with BLOCK rows that they multiply. */
struct multiply {
    const struct block *input, *remainders;
    struct matrix matrix;
    const float *bias;
    struct output output;
    int32_t activation, gated, accumulate;
};

/* The two strips of a `low_rank`'s `up` for BLOCK outputs. They read an even `count` of ranks. */
struct band {
    int32_t offset, first, count;
};

/* What an adapter adds to a multiplication or a lookup: scale * up * down * input. A strip is
 * PANEL scales as 16-bit floats, and then [input / 2][PANEL][2] signed bytes.
 *
 * A router has only `down`: the whole product, as floats. For a consultation, `down` is an array
 * of these with one for each expert, and `rank` is their highest. */
struct low_rank {
    const void *down; /* Strips, [rank / PANEL][block]. For a lookup, floats: [key][rank] */
    const uint8_t *up;
    const struct band *bands; /* [output / BLOCK] */
    int32_t rank;             /* Whole panels; 0 leaves the operation as it is. */
    float scale;
};

/* Each row's cosines, then its sines. */
struct angles {
    const float *frequencies;
    float *output;
    int32_t count;
    float scale;
};

/* Normalises and rotates the queries and keys in [queries, keys, values]; caches the last two. */
struct remember {
    float *projections;
    const float *angles, *query_norm, *key_norm;
    struct cache cache;
    int32_t width, query_heads;
    float epsilon;
    int32_t rotated; /* The first so many values of a head. */
};

/* A query sees the keys that are less than `window` positions away, or all if that is 0. */
struct attend {
    const float *projections;
    float *output;
    struct cache cache;
    int32_t width, output_width, query_heads, causal, window;
    float scale;
    int32_t reach;
    const float *biases; /* [head][reach + key's position - query's], of 2 * reach for a head */
};

/* One of a row's experts. `place` is its index among all the choices, sorted by expert. */
struct choice {
    int32_t expert, place;
    float share;
};

/* Neighbouring places of one expert. An empty group ends the list. */
struct group {
    int32_t expert, first, count;
};

/* Gives each row its best experts, with shares from a softmax over all or only `among_chosen`. */
struct route {
    const float *input;
    const void *router;     /* [expert][width] */
    struct choice *choices; /* [row][chosen] */
    struct group *groups;   /* With room for one more than the choices. */
    int32_t width, format, experts, chosen, among_chosen;
};

/* Quantises a row into the place of each of its choices. */
struct dispatch {
    const float *input;
    const struct choice *choices;
    const struct output *outputs; /* [expert] */
    int32_t chosen;
};

/* Each expert's multiplication, over that expert's places. Widths are whole blocks. */
struct consult {
    const struct group *groups;
    const struct multiply *experts;
    const struct choice *choices;
    int32_t chosen;
};

/* Sums the places of a row's choices by their shares. */
struct combine {
    const float *input;
    const struct choice *choices;
    struct output output;
    int32_t width, chosen, accumulate;
};

enum operation_kind {
    GATHER,
    NORMALIZE,
    MULTIPLY,
    ANGLES,
    REMEMBER,
    ATTEND,
    AVERAGE,
    ROUTE,
    DISPATCH,
    CONSULT,
    COMBINE,
    OPERATION_KINDS,
};

struct operation {
    const void *arguments;
    int32_t kind, only_wanted;
};

/* One sequence's share of a batch. Results are wanted for `wanted` rows from `first_wanted`. */
struct span {
    int32_t start, count, first_wanted, wanted, first_page;
};

/* The caller has checked that every token, position and page is within its table. */
struct batch {
    const struct span *spans;
    const int32_t *tokens, *token_types, *pages;
    int32_t span_count;
    const struct low_rank *const *adapters; /* [span][operation]; NULL for none, at both levels */
    int32_t short_length; /* The most tokens in a sequence whose rows have remainders. */
};

struct pool;
struct instruction_set;

EXPORT int interface_version(void);

/* Those that this processor can run, the fastest first; NULL after the last. */
EXPORT const struct instruction_set *instruction_set_at(int index);
EXPORT const char *instruction_set_name(const struct instruction_set *set);

/* The caller counts as one of the threads. NULL if they could not be started. */
EXPORT struct pool *pool_create(int threads);
EXPORT void pool_destroy(struct pool *pool);

/* False if there was no memory. */
EXPORT bool run_program(const struct instruction_set *set, struct pool *pool,
                        const struct operation *operations, int count, const struct batch *batch);

/* Quantises [rows][blocks * BLOCK] weights into `matrix`. False if any is not finite. */
EXPORT bool pack_matrix(const struct instruction_set *set, struct pool *pool, const float *weights,
                        const struct matrix *matrix);
