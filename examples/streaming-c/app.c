// Streams an answer from C, as a core module, with no generated bindings and no component tools.
//
//   clang --target=wasm32-wasi -O2 app.c -o app.wasm
//   wasmllm run app.wasm --ai-model llama2-chat -- "Why is the sky blue?"
//
// On Debian, that needs the packages clang, lld, wasi-libc and libclang-rt-dev-wasm32.
//
// The declarations are those of wit/llm.wit in the canonical ABI: a resource is a number, a string
// is a pointer and a length, and a result of more than one number is written to a last argument.

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FROM(interface, name) \
    __attribute__((import_module("wasmllm:llm/" interface "@0.1.0"), import_name(name)))

typedef uint32_t Handle;
typedef struct { char *bytes; size_t length; } String;
typedef struct { bool failed; Handle handle; } Result;  // Of the error, if it failed.
typedef struct { bool present; String text; } MaybeString;
typedef struct { bool failed; union { MaybeString next; Handle error; }; } NextResult;
enum { PROMPT_TEXT, PROMPT_TOKENS, PROMPT_CHAT };

FROM("types", "[constructor]chat") Handle new_chat(void);
FROM("types", "[method]chat.add-message") void add_message(Handle, const char *, size_t, Result *);
FROM("types", "[method]chat.add-text") void add_text(Handle, const char *, size_t, Result *);
FROM("types", "[resource-drop]chat") void drop_chat(Handle);
FROM("types", "[method]error.message") void error_message(Handle, String *);
FROM("generation", "[constructor]options") Handle new_options(void);
FROM("generation", "[method]options.set-temperature") void set_temperature(Handle, double);
FROM("generation", "[resource-drop]options") void drop_options(Handle);
FROM("generation", "generate")
void generate(const char *model, size_t, int prompt_case, Handle chat, size_t unused,
              Handle options, Result *);
FROM("generation", "[method]generation.next") void next_text(Handle, NextResult *);
FROM("generation", "[resource-drop]generation") void drop_generation(Handle);

// The host asks here for the memory of each string that it returns, which is then ours to free.
__attribute__((export_name("cabi_realloc")))
void *cabi_realloc(void *old, size_t old_size, size_t alignment, size_t size) {
    void *memory = realloc(old, size ? size : 1);
    if (!memory) abort();
    return memory;
}

static void fail(Handle error) {
    String message;
    error_message(error, &message);
    fprintf(stderr, "error: %.*s\n", (int)message.length, message.bytes);
    exit(1);
}

static Handle ask(const char *model, const char *question) {
    Result result;
    Handle chat = new_chat(), options = new_options();
    add_message(chat, "user", strlen("user"), &result);
    if (result.failed) fail(result.handle);
    add_text(chat, question, strlen(question), &result);
    if (result.failed) fail(result.handle);
    set_temperature(options, 0);
    generate(model, strlen(model), PROMPT_CHAT, chat, 0, options, &result);
    if (result.failed) fail(result.handle);
    drop_options(options);
    drop_chat(chat);
    return result.handle;
}

int main(int count, char **arguments) {
    Handle generation = ask("llama2-chat", count > 1 ? arguments[1] : "Why is the sky blue?");
    for (;;) {
        NextResult result;
        next_text(generation, &result);
        if (result.failed) fail(result.error);
        if (!result.next.present) break;
        fwrite(result.next.text.bytes, 1, result.next.text.length, stdout);
        fflush(stdout);
        free(result.next.text.bytes);
    }
    drop_generation(generation);
    putchar('\n');
}
