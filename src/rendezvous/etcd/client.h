/* Blocking calls to etcd's JSON gateway, which log in as needed and move on to another endpoint
 * when one does not answer. libcurl is loaded on first use, so only jobs with etcd need it. */
#pragma once

#include "job/rdzv_config.h"

#include <jansson.h>
#include <stdatomic.h>

struct etcd {
    const struct etcd_config *config;
    const atomic_bool *cancelled;
    millis timeout; /* for each request to each endpoint */
    struct http_client *http;
    int endpoint;     /* that answered last */
    char *auth_token; /* from the login, and empty if etcd needs none; or NULL */
};

/* Takes over `request`. On failure, the error is ERROR_UNAVAILABLE if a retry may help. */
json_t *etcd_call(struct etcd *etcd, const char *path, json_t *request, struct error *error);
void etcd_close(struct etcd *etcd);

/* The gateway has keys and values in base64, and 64-bit numbers as strings. */
json_t *etcd_bytes(const char *text);
json_t *etcd_number(int64_t number);
int64_t etcd_get_number(const json_t *object, const char *key);

struct etcd_entry {
    json_t *value;    /* parsed as JSON, or NULL */
    int64_t revision; /* of its last change, or 0 if there is no such key */
};

/* From the reply to one of a transaction's range requests. */
struct etcd_entry etcd_entry_in(const json_t *reply, size_t index);
