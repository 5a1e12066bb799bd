#include "rendezvous/etcd/client.h"

#include "base/bitset.h"
#include "base/buffer.h"
#include "base/json.h"
#include "base/text.h"

#include <ctype.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

enum {
    HTTP_OK = 200,
    HTTP_BAD_REQUEST = 400,
    HTTP_FORBIDDEN = 403,
    HTTP_NOT_FOUND = 404,
    HTTP_UNAVAILABLE = 503,
    MAX_REPLY_BYTES = 1024 * 1024,
    BASE64 = sodium_base64_VARIANT_ORIGINAL,
};

/* HTTP, through libcurl */

/* From libcurl's ABI, so that its headers are not needed. */
enum {
    CURL_INIT_TLS = 1,
    CURL_ERROR_TEXT_SIZE = 256,
    INFO_STATUS = 0x200002,

    SET_NO_PROGRESS = 43,
    SET_NO_SIGNAL = 99,
    SET_HTTP_VERSION = 84,
    SET_TIMEOUT = 155,
    SET_QUICK_EXIT = 322,
    SET_WRITER_CONTEXT = 10001,
    SET_URL = 10002,
    SET_PROXY = 10004,
    SET_ERROR_TEXT = 10010,
    SET_BODY = 10015,
    SET_HEADERS = 10023,
    SET_CERTIFICATE = 10025,
    SET_PROGRESS_CONTEXT = 10057,
    SET_CA_FILE = 10065,
    SET_KEY = 10087,
    SET_CA_DIR = 10097,
    SET_WRITER = 20011,
    SET_SOCKET_OPENER = 20163,
    SET_PROGRESS = 20219,

    HTTP_1_1 = 2,
    NOT_HTTP = 1,
    NO_HANDSHAKE = 35,
    EMPTY_REPLY = 52,
    CANNOT_RECEIVE = 56,
    BAD_OWN_CERTIFICATE = 58,
    BAD_PEER_CERTIFICATE = 60,
    BAD_CA_FILE = 77,
};

struct curl_address {
    int family, type, protocol;
};

struct curl_header {
    const char *text;
    struct curl_header *next;
};

struct http_post_reply {
    int status; /* 0 if none came */
    struct buffer body;
    const char *error_text; /* why not; valid until the next request */
    bool is_permanent;      /* a certificate is at fault */
    bool is_garbled;        /* the server hung up, or spoke another protocol */
};

struct http_client {
    int (*set)(void *handle, int option, ...);
    int (*get)(void *handle, int info, ...);
    int (*perform)(void *handle);
    void (*free_handle)(void *handle);
    const char *(*strerror)(int code);
    void *handle;
    bool has_performed;
    char error_text[CURL_ERROR_TEXT_SIZE];
};

static size_t on_body(const char *bytes, size_t size, size_t count, void *context)
{
    struct buffer *body = context;
    if (body->length + size * count > MAX_REPLY_BYTES)
        return 0;
    buffer_append(body, bytes, size * count);
    return size * count;
}

/* libcurl's own sockets would be inherited by workers. */
static int open_socket(void *context, int purpose, const struct curl_address *address)
{
    (void)context;
    (void)purpose;
    return socket(address->family, address->type | SOCK_CLOEXEC, address->protocol);
}

static int is_cancelled(void *cancelled, int64_t a, int64_t b, int64_t c, int64_t d)
{
    (void)a;
    (void)b;
    (void)c;
    (void)d;
    return *(const atomic_bool *)cancelled;
}

static bool load(void *library, const char *name, void *function)
{
    void *address = library ? dlsym(library, name) : NULL;
    memcpy(function, &address, sizeof address);
    return address != NULL;
}

static bool load_curl(struct http_client *http)
{
    void *library = dlopen("libcurl.so.4", RTLD_LAZY);
    library = library ? library : dlopen("libcurl-gnutls.so.4", RTLD_LAZY);
    int (*init)(long flags);
    void *(*new_handle)(void);
    if (!load(library, "curl_global_init", (void *)&init) ||
        !load(library, "curl_easy_init", (void *)&new_handle) ||
        !load(library, "curl_easy_setopt", (void *)&http->set) ||
        !load(library, "curl_easy_getinfo", (void *)&http->get) ||
        !load(library, "curl_easy_perform", (void *)&http->perform) ||
        !load(library, "curl_easy_cleanup", (void *)&http->free_handle) ||
        !load(library, "curl_easy_strerror", (void *)&http->strerror) || init(CURL_INIT_TLS) != 0)
        return false;
    http->handle = new_handle();
    return http->handle != NULL;
}

/* Requests end early while `cancelled` is set. */
static struct http_client *http_open(const struct etcd_config *config, const atomic_bool *cancelled,
                                     struct error *error)
{
    struct http_client *http = xcalloc(1, sizeof *http);
    if (!load_curl(http)) {
        error_set(error, ERROR_INVALID,
                  "etcd needs libcurl.so.4, which cannot be loaded; install the package libcurl4");
        free(http);
        return NULL;
    }
    http->set(http->handle, SET_PROXY, ""); /* a proxy in the environment is for the internet */
    http->set(http->handle, SET_NO_SIGNAL, 1L);
    http->set(http->handle, SET_QUICK_EXIT, 1L); /* or a time-out waits for the name server */
    http->set(http->handle, SET_HTTP_VERSION, (long)HTTP_1_1);
    http->set(http->handle, SET_ERROR_TEXT, http->error_text);
    http->set(http->handle, SET_WRITER, on_body);
    http->set(http->handle, SET_SOCKET_OPENER, open_socket);
    http->set(http->handle, SET_NO_PROGRESS, 0L);
    http->set(http->handle, SET_PROGRESS, is_cancelled);
    http->set(http->handle, SET_PROGRESS_CONTEXT, cancelled);
    http->set(http->handle, SET_CERTIFICATE, config->cert_file);
    http->set(http->handle, SET_KEY, config->key_file);
    if (config->ca_file) {
        http->set(http->handle, SET_CA_FILE, config->ca_file);
        http->set(http->handle, SET_CA_DIR, NULL); /* or the system's would count too */
    }
    return http;
}

/* libcurl makes a socket pair to wake itself with, which older versions leave for workers to
 * inherit. */
static int perform_first(struct http_client *http)
{
    struct bitset were_inherited = {0};
    for (int fd = 0; fd < BITSET_SIZE; fd++)
        if (fcntl(fd, F_GETFD) == 0)
            bitset_add(&were_inherited, fd);
    int code = http->perform(http->handle);
    for (int fd = 0; fd < BITSET_SIZE; fd++)
        if (!bitset_has(&were_inherited, fd) && fcntl(fd, F_GETFD) == 0)
            fcntl(fd, F_SETFD, FD_CLOEXEC);
    http->has_performed = true;
    return code;
}

static struct http_post_reply http_post(const struct etcd *etcd, const char *url, const char *body)
{
    struct http_client *http = etcd->http;
    struct arena arena = {0};
    struct http_post_reply reply = {0};
    struct curl_header authorization = {
        arena_printf(&arena, "Authorization: %s", etcd->auth_token ? etcd->auth_token : "")};
    struct curl_header headers = {"Content-Type: application/json",
                                  etcd->auth_token ? &authorization : NULL};
    http->set(http->handle, SET_URL, url);
    http->set(http->handle, SET_HEADERS, &headers);
    http->set(http->handle, SET_BODY, body);
    http->set(http->handle, SET_TIMEOUT, (long)etcd->timeout);
    http->set(http->handle, SET_WRITER_CONTEXT, &reply.body);
    *http->error_text = '\0';
    int code = http->has_performed ? http->perform(http->handle) : perform_first(http);
    long status = 0;
    if (code == 0)
        http->get(http->handle, INFO_STATUS, &status);
    reply.status = (int)status;
    reply.error_text = *http->error_text ? http->error_text : http->strerror(code);
    /* A server that refuses our certificate shows only as the text of a TLS alert. */
    reply.is_permanent =
        code == BAD_OWN_CERTIFICATE || code == BAD_PEER_CERTIFICATE || code == BAD_CA_FILE ||
        (code &&
         text_has_any(reply.error_text, (const char *const[]){"certificate", "unknown ca", NULL}));
    reply.is_garbled = !reply.is_permanent && (code == NOT_HTTP || code == NO_HANDSHAKE ||
                                               code == EMPTY_REPLY || code == CANNOT_RECEIVE);
    arena_free(&arena);
    return reply;
}

/* etcd's gateway */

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
    *response = http_post(etcd, arena_printf(&arena, "%s://%s/v3/%s", scheme, endpoint, path),
                          json_finish(json_deep_copy(request), &arena));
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
    if (etcd->http)
        etcd->http->free_handle(etcd->http->handle);
    free(etcd->http);
    log_out(etcd);
}
