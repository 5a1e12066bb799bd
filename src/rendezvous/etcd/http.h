/* Blocking HTTP requests through libcurl, which is loaded on first use, so only etcd needs it. */
#pragma once

#include "base/buffer.h"
#include "job/rdzv_config.h"

#include <stdatomic.h>

struct http_client;

/* Requests end early while `cancelled` is set. */
struct http_client *http_open(const struct etcd_config *config, const atomic_bool *cancelled,
                              struct error *error);
/* Takes NULL too. */
void http_close(struct http_client *http);

struct http_post_request {
    const char *url;
    const char *authorization; /* or NULL */
    const char *body;
    millis timeout;
};

struct http_post_reply {
    int status; /* 0 if none came */
    struct buffer body;
    const char *error_text; /* why not; valid until the next request */
    bool is_permanent;      /* a certificate is at fault */
    bool is_garbled;        /* the server hung up, or spoke another protocol */
};

struct http_post_reply http_post(struct http_client *http, struct http_post_request request);
