/* wasi:http/handler at VERSION, with paths that try the async built-ins and break their rules. */
#include "app.h"

#define HTTP(name) IMPORT("wasi:http/types@" VERSION, name)
#define BUILTIN(name) IMPORT("builtins", name)

enum { EXIT, YIELD, WAIT, BLOCKED = -1 };
typedef struct { uint32_t first, second; } pair;

HTTP("[method]request.get-path-with-query") void get_path(uint32_t, answer *);
HTTP("[static]request.consume-body") void consume(uint32_t, uint32_t, pair *);
HTTP("[constructor]fields") uint32_t new_fields(void);
HTTP("[static]response.new") void new_response(uint32_t, int, uint32_t, uint32_t, pair *);
IMPORT("wasi:clocks/monotonic-clock@" VERSION, "[async-lower]wait-for") uint32_t wait_for(uint64_t);
BUILTIN("task.return $result") void respond(int, uint32_t, int, int64_t, int, int, int, int);
BUILTIN("stream.new $bytes") uint64_t new_stream(void);
BUILTIN("stream.read $bytes") uint32_t read_some(uint32_t, char *, size_t);
BUILTIN("stream.write $bytes") uint32_t write_some(uint32_t, const char *, size_t);
BUILTIN("stream.read $bytes async") int start_read(uint32_t, char *, size_t);
BUILTIN("stream.write $bytes async") int start_write(uint32_t, const char *, size_t);
BUILTIN("stream.cancel-read $bytes") uint32_t cancel_read(uint32_t);
BUILTIN("stream.drop-readable $bytes") void drop_reader(uint32_t);
BUILTIN("stream.drop-writable $bytes") void drop_writer(uint32_t);
BUILTIN("future.new $receipt") uint64_t new_receipt(void);
BUILTIN("future.new $ending") uint64_t new_ending(void);
BUILTIN("future.write $ending") uint32_t write_ending(uint32_t, void *);
BUILTIN("future.drop-writable $ending") void drop_ending(uint32_t);
BUILTIN("waitable-set.new") uint32_t new_set(void);
BUILTIN("waitable-set.wait") uint32_t wait_on(uint32_t, pair *);
BUILTIN("waitable-set.poll") uint32_t poll_on(uint32_t, pair *);
BUILTIN("waitable-set.drop") void drop_set(uint32_t);
BUILTIN("waitable.join") void join(uint32_t, uint32_t);
BUILTIN("subtask.cancel") uint32_t cancel_call(uint32_t);
BUILTIN("subtask.drop") void drop_call(uint32_t);

static uint32_t output, ending;
static span text;

static span read_all(uint32_t request) {
    pair body;
    consume(request, new_receipt(), &body);
    char *start = allocate(0, 0, 1, 1 << 16);
    size_t size = 0;
    for (uint32_t status = 0; !(status & 15); size += status >> 4) {
        allocate(0, 0, 1, (status >> 4) + 8); /* Allocations lie end to end. */
        status = read_some(body.first, start + size, 1 << 16);
    }
    return (span){start, size};
}

/* Each step adds a digit, which is 1 if it went as the specification says. */
static span try_builtins(void) {
    static char digits[8], buffer[4];
    uint64_t ends = new_stream();
    uint32_t set = new_set(), slow = wait_for(3600e9) >> 4, quick = wait_for(1e6) >> 4;
    pair event;
    join(slow, set);
    join(quick, set);
    int went[] = {
        wait_on(set, &event) == 1 && event.first == quick && event.second == 2,
        poll_on(set, &event) == 0 && (join(slow, 0), cancel_call(slow)) == 4,
        start_read(ends, buffer, 4) == BLOCKED && cancel_read(ends) == 2,
        start_write(ends >> 32, "abcdef", 6) == BLOCKED && read_some(ends, buffer, 4) == 4 << 4,
        (join(ends >> 32, set), wait_on(set, &event)) == 3 && event.second == 4 << 4,
        buffer[3] == 'd' && (drop_reader(ends), start_write(ends >> 32, "ef", 2)) == 1,
    };
    drop_call(slow);
    drop_call(quick);
    for (int i = 0; i < 6; i++) digits[i] = '0' + went[i];
    return (span){digits, 6};
}

static void break_a_rule(span path, uint32_t request) {
    uint64_t ends = new_stream();
    uint32_t set = new_set();
    char buffer[4];
    pair out;
    if (is(path, TEXT("/outside"))) start_read(ends, (char *)-4, 8);
    if (is(path, TEXT("/wrong-end"))) start_read(ends >> 32, buffer, 4);
    if (is(path, TEXT("/wrong-type"))) consume(request, ends, &out);
    if (is(path, TEXT("/busy"))) start_read(ends, buffer, 4), drop_reader(ends);
    if (is(path, TEXT("/twice"))) start_read(ends, buffer, 4), start_read(ends, buffer, 4);
    if (is(path, TEXT("/idle"))) cancel_read(ends);
    if (is(path, TEXT("/no-value"))) drop_ending(new_ending() >> 32);
    if (is(path, TEXT("/never"))) wait_on(set, &out);
    if (is(path, TEXT("/full-set"))) join(ends, set), drop_set(set);
    if (is(path, TEXT("/running"))) drop_call(wait_for(3600e9) >> 4);
    if (is(path, TEXT("/not-a-set"))) join(ends, request);
    while (is(path, TEXT("/hoard"))) wait_for(3600e9);
}

EXPORT("callback") uint32_t callback(uint32_t event, uint32_t handle, uint32_t status) {
    static uint64_t none[8];
    write_some(output, text.data, text.size);
    drop_writer(output);
    write_ending(ending, none);
    return EXIT;
}

EXPORT("wasi:http/handler@" VERSION "#handle") uint32_t handle(uint32_t request) {
    answer path;
    pair response;
    get_path(request, &path);
    break_a_rule(path.text, request);
    if (is(path.text, TEXT("/silent"))) return EXIT;
    text = is(path.text, TEXT("/builtins")) ? try_builtins() : serve(path.text, read_all(request));
    uint64_t body = new_stream(), trailers = new_ending();
    output = body >> 32, ending = trailers >> 32;
    new_response(new_fields(), 1, body, trailers, &response);
    respond(0, response.first, 0, 0, 0, 0, 0, 0);
    return is(path.text, TEXT("/unfinished")) ? EXIT : YIELD;
}
