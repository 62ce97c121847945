/* One app, which each of the files beside this one offers in another format. */
#include <stddef.h>
#include <stdint.h>

#define IMPORT(module, name) __attribute__((import_module(module), import_name(name)))
#define EXPORT(name) __attribute__((export_name(name)))
#define TEXT(literal) ((span){literal, sizeof(literal) - 1})

#ifdef OLD_ABI
#define SPIN(interface) interface
#define REALLOC "canonical_abi_realloc"
#define SEND IMPORT("wasi-outbound-http", "request")
#else
#define SPIN(interface) "fermyon:spin/" interface
#define REALLOC "cabi_realloc"
#define SEND IMPORT("fermyon:spin/http", "send-request")
#endif

typedef struct { const char *data; size_t size; } span;
typedef struct { uint8_t tag; union { uint32_t number; span text; }; uint32_t more[8]; } answer;

IMPORT(SPIN("llm"), "infer")
void infer(const char *, size_t, const char *, size_t, int, int, float, int, float, int, float, answer *);
IMPORT(SPIN("key-value"), "open") void store_open(const char *, size_t, answer *);
IMPORT(SPIN("key-value"), "get") void store_get(uint32_t, const char *, size_t, answer *);
IMPORT(SPIN("key-value"), "set")
void store_set(uint32_t, const char *, size_t, const char *, size_t, answer *);
SEND void send_request(int, const char *, size_t, int, int, int, int, int, int, int, answer *);

#ifdef COMPONENT
IMPORT("env", "realloc") char *allocate(void *, size_t, size_t, size_t);
#else
EXPORT(REALLOC) char *allocate(void *old, size_t old_size, size_t alignment, size_t size) {
    static size_t top, end;
    if (top + size > end || !end) {
        size_t pages = (size >> 16) + 1;
        top = __builtin_wasm_memory_grow(0, pages) << 16;
        end = top + (pages << 16);
    }
    char *start = (char *)top;
    top += (size + 7) & ~7u;
    return start;
}
#endif

static int is(span path, span name) {
    if (path.size < name.size) return 0;
    for (size_t i = 1; i <= name.size; i++)
        if (path.data[path.size - i] != name.data[name.size - i]) return 0;
    return 1;
}

static span decimal(size_t number) {
    char *end = allocate(0, 0, 1, 10) + 10, *start = end;
    do *--start = '0' + number % 10; while (number /= 10);
    return (span){start, end - start};
}

/* An error is told by the number of its case. */
static span complete(span model, span prompt) {
    answer got;
    infer(model.data, model.size, prompt.data, prompt.size, 1, 6, 1.0f, 0, 0.0f, 1, 1.0f, &got);
    return got.tag ? decimal(got.number & 255) : got.text;
}

static span remember(span label, span value) {
    answer store, before, done;
    store_open(label.data, label.size, &store);
    if (store.tag) return decimal(store.number & 255);
    store_get(store.number, "key", 3, &before);
    store_set(store.number, "key", 3, value.data, value.size, &done);
    return before.tag ? TEXT("nothing") : before.text;
}

static span fetch(span url) {
    answer got;
    send_request(0, url.data, url.size, 0, 0, 0, 0, 0, 0, 0, &got);
    return got.tag ? decimal(got.number & 255) : (span){(char *)got.more[3], got.more[4]};
}

static span serve(span path, span body) {
    if (is(path, TEXT("/echo"))) return body;
    if (is(path, TEXT("/fetch"))) return fetch(body);
    if (is(path, TEXT("/upload"))) return decimal(body.size);
    if (is(path, TEXT("/infer"))) return complete(TEXT("granted"), body);
    if (is(path, TEXT("/infer-other"))) return complete(TEXT("other"), body);
    if (is(path, TEXT("/remember"))) return remember(TEXT("default"), body);
    if (is(path, TEXT("/remember-other"))) return remember(TEXT("other"), body);
    if (is(path, TEXT("/download"))) {
        size_t size = 0;
        for (size_t i = 0; i < body.size; i++) size = size * 10 + body.data[i] - '0';
        return (span){allocate(0, 0, 1, size), size};
    }
    if (is(path, TEXT("/grow"))) {
        while (__builtin_wasm_memory_grow(0, 16) != (size_t)-1) {}
        return decimal(__builtin_wasm_memory_size(0) / 16);
    }
    for (volatile int spins = is(path, TEXT("/spin")); spins;) {}
    return TEXT("hello");
}
