#include "rendezvous/etcd/http.h"

#include "base/bitset.h"
#include "base/text.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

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

enum {
    MAX_REPLY_BYTES = 1024 * 1024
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

struct http_client *http_open(const struct etcd_config *config, const atomic_bool *cancelled,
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

void http_close(struct http_client *http)
{
    if (http)
        http->free_handle(http->handle);
    free(http);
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

struct http_post_reply http_post(struct http_client *http, struct http_post_request request)
{
    struct arena arena = {0};
    struct http_post_reply reply = {0};
    struct curl_header authorization = {arena_printf(
        &arena, "Authorization: %s", request.authorization ? request.authorization : "")};
    struct curl_header headers = {"Content-Type: application/json",
                                  request.authorization ? &authorization : NULL};
    http->set(http->handle, SET_URL, request.url);
    http->set(http->handle, SET_HEADERS, &headers);
    http->set(http->handle, SET_BODY, request.body);
    http->set(http->handle, SET_TIMEOUT, (long)request.timeout);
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
