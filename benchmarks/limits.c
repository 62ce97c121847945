/* Bare loops that find what a core can do. Compiled for this machine when they are needed. */
#include <stddef.h>
#include <stdint.h>

#if defined(__AVX512VNNI__)
#define WIDTH 64
#define DOT(sum) "vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(factors)
#elif defined(__AVXVNNI__)
#define WIDTH 32
#define DOT(sum) "%{vex%} vpdpbusd %1, %1, %0" : "+x"(sum) : "x"(factors)
#elif defined(__AVX2__)
#define WIDTH 32
#define DOT(sum) \
    "vpmaddubsw %1, %1, %%ymm15; vpaddw %%ymm15, %0, %0" : "+x"(sum) : "x"(factors) : "xmm15"
#elif defined(__ARM_FEATURE_DOTPROD)
#define WIDTH 16
#define DOT(sum) "sdot %0.4s, %1.16b, %1.16b" : "+w"(sum) : "w"(factors)
#else
#error "This processor has no product of bytes that the benchmarks know."
#endif

typedef int32_t vector __attribute__((vector_size(WIDTH)));

enum { CHAINS = 12 }; /* Enough independent sums to hide the instruction's latency. */

/* Multiplies and adds that many pairs of bytes. */
void multiply(int64_t products) {
    vector factors = (vector){0} + 0x5a3c6917, sums[CHAINS] = {0};
    for (; products > 0; products -= CHAINS * WIDTH)
        _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; i++) __asm__ volatile(DOT(sums[i]));
}

/* Touches each line of the cache once, going through `streams` parts side by side. */
int64_t read_memory(const int64_t *memory, size_t bytes, size_t streams) {
    size_t length = bytes / sizeof *memory / streams;
    int64_t sum = 0;
    for (size_t at = 0; at < length; at += 64 / sizeof *memory)
        for (size_t stream = 0; stream < streams; stream++) sum += memory[stream * length + at];
    return sum;
}
