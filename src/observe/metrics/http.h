/* The little HTTP that a Prometheus scrape needs: one request and its response, with no I/O. Only
 * the request line is parsed. The headers are skipped, and a body is never read. */
#pragma once

#include "base/buffer.h"

#include <stdbool.h>

enum {
    HTTP_MAX_REQUEST_BYTES = 16 << 10 /* up to the end of the headers */
};

enum http_status {
    HTTP_INCOMPLETE = 0,
    HTTP_OK = 200,
    HTTP_BAD_REQUEST = 400,
    HTTP_NOT_FOUND = 404,
    HTTP_METHOD_NOT_ALLOWED = 405,
    HTTP_HEADERS_TOO_LARGE = 431,
};

/* Start it zeroed. */
struct http_request {
    enum http_status status; /* of its response */
    bool wants_metrics;
    bool is_head;

    struct buffer request_line;
    enum http_status line_status; /* what `status` will be once the headers have ended */
    size_t received;
    bool in_header_line;
};

/* Parses the next bytes, and returns `status`. Whatever follows the headers is ignored. */
enum http_status http_receive(struct http_request *request, const char *data, size_t length);
/* Appends the whole response. `metrics` is used only if the request wants them. */
void http_respond(const struct http_request *request, const char *metrics, struct buffer *response);
void http_free(struct http_request *request);
