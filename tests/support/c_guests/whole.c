/* fermyon:spin/inbound-http. */
#include "app.h"

typedef struct { uint16_t status; struct { uint8_t tag; span list; } headers, body; } response;

#ifdef OLD_ABI
EXPORT("handle-http-request")
#else
EXPORT("fermyon:spin/inbound-http#handle-request")
#endif
response *handle(int method, const char *uri, size_t uri_size, void *headers, size_t header_count,
                 void *params, size_t param_count, int has_body, const char *body, size_t size) {
    static response out;
    span path = {uri, uri_size};
    out = (response){200, {0}, {1, serve(path, (span){body, size})}};
    if (is(path, TEXT("/headers"))) {
        out.headers.tag = 1;
        out.headers.list = (span){headers, header_count};
    }
    return &out;
}
