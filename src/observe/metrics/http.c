#include "observe/metrics/http.h"

#include "base/text.h"

#include <string.h>

/* The target is "/path?query", or from a proxy "http://host/path?query". It is cut in place. */
static const char *path_of(char *target)
{
    target[strcspn(target, "?#")] = '\0';
    char *authority = *target == '/' ? NULL : strstr(target, "://");
    if (!authority)
        return target;
    const char *path = strchr(authority + strlen("://"), '/');
    return path ? path : "/";
}

/* METHOD TARGET HTTP/1.x */
static enum http_status parse_request_line(struct http_request *request)
{
    char *rest;
    const char *method = strtok_r(request->request_line.data, " ", &rest);
    char *target = method ? strtok_r(NULL, " ", &rest) : NULL;
    const char *version = target ? strtok_r(NULL, " ", &rest) : NULL;
    if (!target || (version && (!text_starts(version, "HTTP/") || strtok_r(NULL, " ", &rest))) ||
        method[strspn(method, "ABCDEFGHIJKLMNOPQRSTUVWXYZ-")])
        return HTTP_BAD_REQUEST;
    request->is_head = text_equal(method, "HEAD");
    if (!request->is_head && !text_equal(method, "GET"))
        return HTTP_METHOD_NOT_ALLOWED;
    const char *path = path_of(target);
    request->wants_metrics = text_equal(path, "/metrics");
    return request->wants_metrics || text_equal(path, "/") ? HTTP_OK : HTTP_NOT_FOUND;
}

static void receive_request_line(struct http_request *request, char byte)
{
    if (byte == '\n') {
        if (request->request_line.length > 0)
            request->line_status = parse_request_line(request);
        if (request->line_status == HTTP_BAD_REQUEST)
            request->status = HTTP_BAD_REQUEST;
    } else if ((unsigned char)byte < ' ') {
        request->status = HTTP_BAD_REQUEST; /* at once, since a TLS client sends no newline */
    } else {
        buffer_append(&request->request_line, &byte, 1);
    }
}

static void skip_headers(struct http_request *request, char byte)
{
    if (byte == '\n' && !request->in_header_line)
        request->status = request->line_status;
    request->in_header_line = byte != '\n';
}

enum http_status http_receive(struct http_request *request, const char *data, size_t length)
{
    for (size_t i = 0; i < length && request->status == HTTP_INCOMPLETE; i++) {
        if (data[i] != '\r' && request->line_status == HTTP_INCOMPLETE)
            receive_request_line(request, data[i]);
        else if (data[i] != '\r')
            skip_headers(request, data[i]);
        request->received++;
        if (request->status == HTTP_INCOMPLETE && request->received == HTTP_MAX_REQUEST_BYTES) {
            request->status = HTTP_HEADERS_TOO_LARGE;
            request->wants_metrics = false;
        }
    }
    return request->status;
}

static const char *reason_phrase(enum http_status status)
{
    switch (status) {
    case HTTP_OK:
        return "OK";
    case HTTP_NOT_FOUND:
        return "Not Found";
    case HTTP_METHOD_NOT_ALLOWED:
        return "Method Not Allowed";
    case HTTP_HEADERS_TOO_LARGE:
        return "Request Header Fields Too Large";
    case HTTP_BAD_REQUEST:
    case HTTP_INCOMPLETE:
        break;
    }
    return "Bad Request";
}

void http_respond(const struct http_request *request, const char *metrics, struct buffer *response)
{
    const char *body = request->wants_metrics ? metrics : "Longboat answers GET /metrics.\n";
    buffer_printf(response,
                  "HTTP/1.1 %d %s\r\n"
                  "Content-Type: text/plain; %scharset=utf-8\r\n"
                  "Content-Length: %zu\r\n"
                  "X-Content-Type-Options: nosniff\r\n"
                  "Cache-Control: no-store\r\n"
                  "Allow: GET, HEAD\r\n"
                  "Connection: close\r\n\r\n",
                  (int)request->status, reason_phrase(request->status),
                  request->wants_metrics ? "version=0.0.4; " : "", strlen(body));
    if (!request->is_head)
        buffer_add(response, body);
}

void http_free(struct http_request *request)
{
    buffer_free(&request->request_line);
}
