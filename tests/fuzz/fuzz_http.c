/* What a client of the metrics port sends. */
#include "fuzzing.h"

#include "base/text.h"
#include "observe/metrics/http.h"

static enum http_status receive_in_pieces(const char *text, size_t size, size_t piece)
{
    struct http_request request = {0};
    struct buffer response = {0};
    for (size_t at = 0; at < size; at += piece)
        http_receive(&request, text + at, piece < size - at ? piece : size - at);
    enum http_status status = request.status;
    if (status) {
        http_respond(&request, "metrics\n", &response);
        require(text_starts(buffer_text(&response), "HTTP/1.1 "));
    }
    require(!request.wants_metrics || status == HTTP_OK || status == HTTP_INCOMPLETE);
    require(request.received <= HTTP_MAX_REQUEST_BYTES);
    buffer_free(&response);
    http_free(&request);
    return status;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct buffer framed = {0};
    buffer_add(&framed, "GET /metrics");
    buffer_append(&framed, size ? (const char *)data : "", size);
    buffer_add(&framed, " HTTP/1.1\r\n\r\n");
    receive_in_pieces((const char *)data, size, 1 + size % 7);
    require(receive_in_pieces(framed.data, framed.length, framed.length) ==
            receive_in_pieces(framed.data, framed.length, 1));
    buffer_free(&framed);
    return 0;
}
