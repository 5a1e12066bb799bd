#include "rendezvous/etcd/client.h"

#include "base/json.h"
#include "base/text.h"

#include <ctype.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>

enum {
    HTTP_OK = 200,
    HTTP_BAD_REQUEST = 400,
    HTTP_FORBIDDEN = 403,
    HTTP_NOT_FOUND = 404,
    HTTP_UNAVAILABLE = 503,
    BASE64 = sodium_base64_VARIANT_ORIGINAL,
};

json_t *etcd_bytes(const char *text)
{
    size_t size = sodium_base64_encoded_len(strlen(text), BASE64);
    char *encoded = xcalloc(size, 1);
    json_t *string = json_string(
        sodium_bin2base64(encoded, size, (const unsigned char *)text, strlen(text), BASE64));
    free(encoded);
    return string;
}

json_t *etcd_number(int64_t number)
{
    return json_sprintf("%lld", (long long)number);
}

int64_t etcd_get_number(const json_t *object, const char *key)
{
    return strtoll(json_get_text(object, key), NULL, 10);
}

struct etcd_entry etcd_entry_in(const json_t *reply, size_t index)
{
    const json_t *response = json_array_get(json_object_get(reply, "responses"), index);
    const json_t *found =
        json_array_get(json_object_get(json_object_get(response, "response_range"), "kvs"), 0);
    const char *encoded = json_get_text(found, "value");
    struct etcd_entry entry = {.revision = etcd_get_number(found, "mod_revision")};
    unsigned char *bytes = xcalloc(strlen(encoded), 1);
    size_t length;
    if (sodium_base642bin(bytes, strlen(encoded), encoded, strlen(encoded), NULL, &length, NULL,
                          BASE64) == 0)
        entry.value = json_loadb((const char *)bytes, length, 0, NULL);
    free(bytes);
    return entry;
}

static const char *printable(struct arena *arena, const char *text)
{
    char *line = text_trim(arena_strndup(arena, text, strnlen(text, 200)));
    for (char *at = line; *at; at++)
        *at = isprint((unsigned char)*at) ? *at : '?';
    return line;
}

/* A stream's reply is wrapped, whether it is a result or an error. */
static const char *error_message_in(const json_t *reply, const char *body)
{
    const char *message = json_get_text(reply, "message");
    message = *message ? message : json_get_text(json_object_get(reply, "error"), "message");
    return *message ? message : body;
}

/* A lease that is not found is a 404 too, but in JSON. */
static bool lacks_gateway(const struct http_post_reply *response, const json_t *reply)
{
    return response->status == HTTP_NOT_FOUND && !reply;
}

static const char *hint_for(const struct etcd *etcd, const struct http_post_reply *response,
                            const json_t *reply, const char *message)
{
    if (lacks_gateway(response, reply))
        return "; it needs etcd 3.4 or later, with enable-grpc-gateway: true";
    if (strstr(message, "CommonName"))
        return "; give a certificate with no common name, and --etcd-user";
    if (strstr(message, "user name is empty") && !etcd->config->user)
        return "; log in with --etcd-user";
    if (response->is_garbled)
        return etcd->config->tls ? "; check that it serves TLS"
                                 : "; if it serves TLS, give --etcd-cacert or etcds://";
    return "";
}

/* Whether a retry cannot help. etcd's gateway tells its errors apart only by their text. A change
 * to any user or role outdates a login, even one that was only just made. */
static bool is_permanent(const struct http_post_reply *response, const json_t *reply,
                         const char *message)
{
    return response->is_permanent || lacks_gateway(response, reply) ||
           response->status == HTTP_FORBIDDEN ||
           (response->status == HTTP_BAD_REQUEST && !strstr(message, "auth store is old"));
}

/* `response` is left without its body. */
static json_t *post(struct etcd *etcd, const char *path, const json_t *request,
                    struct http_post_reply *response, struct error *error)
{
    struct arena arena = {0};
    const char *endpoint = etcd->config->endpoints.items[etcd->endpoint];
    const char *scheme = etcd->config->tls ? "https" : "http";
    *response = http_post(etcd->http,
                          (struct http_post_request){
                              .url = arena_printf(&arena, "%s://%s/v3/%s", scheme, endpoint, path),
                              .authorization = etcd->auth_token,
                              .body = json_finish(json_deep_copy(request), &arena),
                              .timeout = etcd->timeout});
    const char *body = buffer_finish(&response->body, &arena);
    json_t *reply = json_loads(body, JSON_DISABLE_EOF_CHECK, NULL);
    if (response->status != HTTP_OK || !json_is_object(reply) || json_object_get(reply, "error")) {
        const char *message = printable(&arena, response->status ? error_message_in(reply, body)
                                                                 : response->error_text);
        error_set(error, is_permanent(response, reply, message) ? ERROR_INVALID : ERROR_UNAVAILABLE,
                  "etcd at %s: %s%s", endpoint, message, hint_for(etcd, response, reply, message));
        json_decref(reply);
        reply = NULL;
    }
    arena_free(&arena);
    return reply;
}

static void log_out(struct etcd *etcd)
{
    free(etcd->auth_token);
    etcd->auth_token = NULL;
}

/* An etcd that asks for no login is used without one, as its own client does. */
static bool log_in(struct etcd *etcd, struct error *error)
{
    if (!etcd->config->user || etcd->auth_token)
        return true;
    json_t *request = json_pack("{so so}", "name", json_text(etcd->config->user), "password",
                                json_text(etcd->config->password));
    json_t *reply = post(etcd, "auth/authenticate", request, &(struct http_post_reply){0}, error);
    bool ok = reply || strstr(error->message, "authentication is not enabled");
    const char *token = json_get_text(reply, "token");
    if (ok && !strpbrk(token, "\r\n"))
        etcd->auth_token = xstrdup(token);
    json_decref(request);
    json_decref(reply);
    return ok;
}

static json_t *call_endpoint(struct etcd *etcd, const char *path, const json_t *request,
                             struct error *error)
{
    struct http_post_reply response = {0};
    bool had_token = etcd->auth_token != NULL;
    json_t *reply = log_in(etcd, error) ? post(etcd, path, request, &response, error) : NULL;
    /* A login expires, and etcd's builds differ in how they say so: some only hang up. */
    bool may_have_expired =
        response.status ? response.status != HTTP_UNAVAILABLE : response.is_garbled;
    if (reply || !had_token || !may_have_expired)
        return reply;
    log_out(etcd);
    return log_in(etcd, error) ? post(etcd, path, request, &response, error) : NULL;
}

json_t *etcd_call(struct etcd *etcd, const char *path, json_t *request, struct error *error)
{
    int endpoints = etcd->config->endpoints.count;
    json_t *reply = NULL;
    bool may_retry = false;
    if (!etcd->http)
        etcd->http = http_open(etcd->config, etcd->cancelled, error);
    for (int tried = 0; etcd->http && tried < endpoints; tried++) {
        reply = call_endpoint(etcd, path, request, error);
        if (reply)
            break;
        may_retry |= error->kind == ERROR_UNAVAILABLE;
        error->kind = may_retry ? ERROR_UNAVAILABLE : ERROR_INVALID;
        etcd->endpoint = (etcd->endpoint + 1) % endpoints;
    }
    json_decref(request);
    return reply;
}

void etcd_close(struct etcd *etcd)
{
    http_close(etcd->http);
    log_out(etcd);
}
