/* wasi:http/incoming-handler at VERSION. OCTOBER is the first release candidate. */
#include "app.h"

#define HTTP(name) IMPORT("wasi:http/types@" VERSION, name)
#define IO(name) IMPORT("wasi:io/streams@" VERSION, name)

IO("[method]input-stream.blocking-read") void read_some(uint32_t, uint64_t, answer *);
IO("[method]output-stream.blocking-write-and-flush")
void write_all(uint32_t, const char *, size_t, answer *);
IO("[resource-drop]output-stream") void drop_output(uint32_t);
HTTP("[method]incoming-request.path-with-query") void get_path(uint32_t, answer *);
HTTP("[method]incoming-request.consume") void consume(uint32_t, answer *);
HTTP("[method]incoming-body.stream") void input_of(uint32_t, answer *);
HTTP("[method]outgoing-body.write") void output_of(uint32_t, answer *);
#ifdef OCTOBER
HTTP("[constructor]fields") uint32_t new_fields(void *, size_t);
HTTP("[constructor]outgoing-response") uint32_t new_response(int, uint32_t);
HTTP("[method]outgoing-response.write") void body_of(uint32_t, answer *);
HTTP("[static]response-outparam.set") void respond(uint32_t, int, uint32_t, int, int);
HTTP("[static]outgoing-body.finish") void finish(uint32_t, int, int);
#else
HTTP("[constructor]fields") uint32_t new_fields(void);
HTTP("[constructor]outgoing-response") uint32_t new_response(uint32_t);
HTTP("[method]outgoing-response.body") void body_of(uint32_t, answer *);
HTTP("[static]response-outparam.set")
void respond(uint32_t, int, uint32_t, int, int64_t, int, int, int, int);
HTTP("[static]outgoing-body.finish") void finish(uint32_t, int, int, answer *);
#endif

static span read_all(uint32_t body) {
    span pieces[1024];
    size_t count = 0, size = 0;
    answer got;
    input_of(body, &got);
    for (uint32_t input = got.number; read_some(input, 1 << 16, &got), !got.tag; count++)
        size += (pieces[count] = got.text).size;
    char *start = allocate(0, 0, 1, size), *end = start;
    for (size_t i = 0; i < count; end += pieces[i++].size)
        __builtin_memcpy(end, pieces[i].data, pieces[i].size);
    return (span){start, size};
}

#ifdef OCTOBER
HTTP("[constructor]outgoing-request")
uint32_t new_request(int, int, int, int, const char *, size_t, int, int, int, int, int, const char *,
                     size_t, uint32_t);
IMPORT("wasi:http/outgoing-handler@" VERSION, "handle")
void send(uint32_t, int, int, int, int, int, int, int, answer *);
HTTP("[method]future-incoming-response.subscribe") uint32_t subscribe(uint32_t);
HTTP("[method]future-incoming-response.get") void response_of(uint32_t, answer *);
HTTP("[method]incoming-response.consume") void consume_response(uint32_t, answer *);
IMPORT("wasi:io/poll@" VERSION, "poll-one") void poll_one(uint32_t);

/* Later versions make their requests as 0.2 does. */
static span relay(span host) {
    answer future, got;
    uint32_t headers = new_fields(0, 0);
    uint32_t request = new_request(0, 0, 0, 1, "/", 1, 1, 0, 0, 0, 1, host.data, host.size, headers);
    send(request, 1, 1, 60000, 0, 0, 0, 0, &future);
    if (future.tag) return TEXT("refused");
    poll_one(subscribe(future.number));
    response_of(future.number, &got);
    consume_response(got.more[0], &got);
    return read_all(got.number);
}
#endif

EXPORT("wasi:http/incoming-handler@" VERSION "#handle")
void handle(uint32_t request, uint32_t outparam) {
    _Alignas(8) answer path, body, output, done;
    get_path(request, &path);
    consume(request, &body);
    span text = read_all(body.number);
#ifdef OCTOBER
    text = is(path.text, TEXT("/relay")) ? relay(text) : serve(path.text, text);
    uint32_t response = new_response(200, new_fields(0, 0));
    body_of(response, &body);
    respond(outparam, 0, response, 0, 0);
#else
    text = serve(path.text, text);
    uint32_t response = new_response(new_fields());
    body_of(response, &body);
    respond(outparam, 0, response, 0, 0, 0, 0, 0, 0);
#endif
    output_of(body.number, &output);
    write_all(output.number, text.data, text.size, &done);
    drop_output(output.number);
#ifdef OCTOBER
    finish(body.number, 0, 0);
#else
    finish(body.number, 0, 0, &done);
#endif
}
