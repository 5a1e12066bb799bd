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
    const json_t *answer = json_array_get(json_object_get(reply, "responses"), index);
    const json_t *found =
        json_array_get(json_object_get(json_object_get(answer, "response_range"), "kvs"), 0);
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

/* A stream's answer is wrapped, whether it is a result or an error. */
static const char *complaint_in(const json_t *reply, const char *body)
{
    const char *message = json_get_text(reply, "message");
    message = *message ? message : json_get_text(json_object_get(reply, "error"), "message");
    return *message ? message : body;
}

/* A lease that is not found is a 404 too, but in JSON. */
static bool lacks_gateway(const struct http_reply *answer, const json_t *reply)
{
    return answer->status == HTTP_NOT_FOUND && !reply;
}

static const char *advice_for(const struct etcd *etcd, const struct http_reply *answer,
                              const json_t *reply, const char *complaint)
{
    if (lacks_gateway(answer, reply))
        return "; it needs etcd 3.4 or later, with enable-grpc-gateway: true";
    if (strstr(complaint, "CommonName"))
        return "; give a certificate with no common name, and --etcd-user";
    if (strstr(complaint, "user name is empty") && !etcd->rules->user)
        return "; log in with --etcd-user";
    if (answer->is_garbled)
        return etcd->rules->tls ? "; check that it serves TLS"
                                : "; if it serves TLS, give --etcd-cacert or etcds://";
    return "";
}

/* A change to any of etcd's users or roles outdates a login, even one that was only just made. */
static bool is_hopeless(const struct http_reply *answer, const json_t *reply, const char *complaint)
{
    return answer->is_hopeless || lacks_gateway(answer, reply) ||
           answer->status == HTTP_FORBIDDEN ||
           (answer->status == HTTP_BAD_REQUEST && !strstr(complaint, "auth store is old"));
}

/* `answer` is left without its body. */
static json_t *post(struct etcd *etcd, const char *path, const json_t *request,
                    struct http_reply *answer, struct error *error)
{
    struct arena arena = {0};
    const char *endpoint = etcd->rules->endpoints.items[etcd->endpoint];
    *answer = http_post(
        etcd->http,
        (struct http_request){
            arena_printf(&arena, "http%s://%s/v3/%s", etcd->rules->tls ? "s" : "", endpoint, path),
            etcd->login, json_finish(json_deep_copy(request), &arena), etcd->timeout});
    const char *body = buffer_finish(&answer->body, &arena);
    json_t *reply = json_loads(body, JSON_DISABLE_EOF_CHECK, NULL);
    if (answer->status != HTTP_OK || !json_is_object(reply) || json_object_get(reply, "error")) {
        const char *complaint =
            printable(&arena, answer->status ? complaint_in(reply, body) : answer->problem);
        error_set(error, is_hopeless(answer, reply, complaint) ? ERROR_INVALID : ERROR_TIMED_OUT,
                  "etcd at %s: %s%s", endpoint, complaint,
                  advice_for(etcd, answer, reply, complaint));
        json_decref(reply);
        reply = NULL;
    }
    arena_free(&arena);
    return reply;
}

static void log_out(struct etcd *etcd)
{
    free(etcd->login);
    etcd->login = NULL;
}

/* An etcd that asks for no login is used without one, as its own client does. */
static bool log_in(struct etcd *etcd, struct error *error)
{
    if (!etcd->rules->user || etcd->login)
        return true;
    json_t *request = json_pack("{so so}", "name", json_text(etcd->rules->user), "password",
                                json_text(etcd->rules->password));
    json_t *reply = post(etcd, "auth/authenticate", request, &(struct http_reply){0}, error);
    bool is_in = reply || strstr(error->message, "authentication is not enabled");
    const char *token = json_get_text(reply, "token");
    if (is_in && !strpbrk(token, "\r\n"))
        etcd->login = xstrdup(token);
    json_decref(request);
    json_decref(reply);
    return is_in;
}

static json_t *call_endpoint(struct etcd *etcd, const char *path, const json_t *request,
                             struct error *error)
{
    struct http_reply answer = {0};
    bool had_login = etcd->login != NULL;
    json_t *reply = log_in(etcd, error) ? post(etcd, path, request, &answer, error) : NULL;
    /* A login expires, and etcd's builds differ in how they say so: some only hang up. */
    bool may_have_expired = answer.status ? answer.status != HTTP_UNAVAILABLE : answer.is_garbled;
    if (reply || !had_login || !may_have_expired)
        return reply;
    log_out(etcd);
    return log_in(etcd, error) ? post(etcd, path, request, &answer, error) : NULL;
}

json_t *etcd_call(struct etcd *etcd, const char *path, json_t *request, struct error *error)
{
    json_t *reply = NULL;
    bool hopeless = true;
    if (!etcd->http)
        etcd->http = http_open(etcd->rules, etcd->cancelled, error);
    for (int tried = 0; etcd->http && !reply && tried < etcd->rules->endpoints.count; tried++) {
        if ((reply = call_endpoint(etcd, path, request, error)))
            break;
        hopeless &= error->kind == ERROR_INVALID;
        error->kind = hopeless ? ERROR_INVALID : ERROR_TIMED_OUT;
        etcd->endpoint = (etcd->endpoint + 1) % etcd->rules->endpoints.count;
    }
    json_decref(request);
    return reply;
}

void etcd_close(struct etcd *etcd)
{
    http_close(etcd->http);
    log_out(etcd);
}
