/* Blocking HTTP requests through libcurl, which is loaded only now and so not needed to build. */
#pragma once

#include "base/buffer.h"
#include "job/rdzv_config.h"

#include <stdatomic.h>

struct http;

/* Requests end early while `cancelled` is set. */
struct http *http_open(const struct etcd_config *rules, const atomic_bool *cancelled,
                       struct error *error);
/* Takes NULL too. */
void http_close(struct http *http);

struct http_request {
    const char *url;
    const char *authorization; /* or NULL */
    const char *body;
    millis timeout;
};

struct http_reply {
    int status; /* 0 if none came */
    struct buffer body;
    const char *problem; /* why not; valid until the next request */
    bool is_hopeless;    /* a certificate is at fault */
    bool is_garbled;     /* the server hung up, or spoke another protocol */
};

struct http_reply http_post(struct http *http, struct http_request request);
