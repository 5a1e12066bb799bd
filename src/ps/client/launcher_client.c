#include "ps/client/launcher_client.h"

#include "base/buffer.h"
#include "base/fields.h"
#include "base/net/unix_socket.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    /* A launcher that is slower still finds the message later. */
    NOTIFY_TIMEOUT_MS = 2000,
    /* The launcher must have a resume state before this process ends. */
    RESUME_NOTIFY_TIMEOUT_MS = 60000,
    MAX_RESPONSE_BYTES = 4 * 1024 * 1024,
};

static bool poll_until(int fd, short events, millis deadline)
{
    struct pollfd wanted = {.fd = fd, .events = events};
    millis left = clock_earlier(deadline - clock_now(), INT_MAX);
    return left > 0 && (poll(&wanted, 1, (int)left) > 0 || errno == EINTR);
}

/* Sends `line`, and reads the response until the launcher closes the connection. */
static json_t *exchange(int fd, const char *line, millis deadline)
{
    struct buffer response = {0};
    char bytes[4096];
    while (response.length < MAX_RESPONSE_BYTES) {
        ssize_t length =
            *line ? send(fd, line, strlen(line), MSG_NOSIGNAL) : recv(fd, bytes, sizeof bytes, 0);
        if (length > 0 && *line)
            line += length;
        else if (length > 0)
            buffer_append(&response, bytes, (size_t)length);
        else if (length == 0 || errno != EAGAIN ||
                 !poll_until(fd, *line ? POLLOUT : POLLIN, deadline))
            break;
    }
    json_t *json = json_loads(buffer_text(&response), 0, NULL);
    buffer_free(&response);
    return json;
}

/* Takes over `message`. NULL if no response came. */
static json_t *call(const struct launcher_address *launcher, json_t *message, millis timeout)
{
    int fd = launcher->dir ? unix_socket_connect(launcher->dir) : -1;
    if (fd < 0) {
        json_decref(message);
        return NULL;
    }
    struct arena arena = {0};
    json_object_set_new(message, "generation", json_integer(launcher->generation));
    json_object_set_new(message, "server", json_integer(launcher->server));
    const char *text = json_finish(json_pack("{so}", "tables", message), &arena);
    json_t *response = exchange(fd, arena_printf(&arena, "%s\n", text), clock_now() + timeout);
    close(fd);
    arena_free(&arena);
    return response;
}

void launcher_notify(const struct launcher_address *launcher, json_t *message)
{
    millis timeout =
        json_object_get(message, "resume") ? RESUME_NOTIFY_TIMEOUT_MS : NOTIFY_TIMEOUT_MS;
    json_decref(call(launcher, message, timeout));
}

struct launcher_job_info launcher_get_job_info(const struct launcher_address *launcher,
                                               struct arena *arena, millis timeout)
{
    json_t *response = call(launcher, json_pack("{sb}", "wants_job_info", true), timeout);
    struct launcher_job_info job_info = {.is_unreachable = launcher->dir && !response};
    /* It refuses a server that a script has started by itself. */
    if (json_object_get(response, "job")) {
        struct error error;
        struct fields fields = fields_read_json(response, "", arena, &error);
        field_hex64(&fields, "job", &job_info.job);
        field_text(&fields, "resume", &job_info.resume);
        field_bool(&fields, "restarted_alone", &job_info.restarted_alone);
        field_int64(&fields, "grace", &job_info.grace, 0, INT64_MAX / 4);
        field_text(&fields, "run_name", &job_info.run_name);
        field_bool(&fields, "may_be_rerun", &job_info.may_be_rerun);
        field_bool(&fields, "watches_workers", &job_info.watches_workers);
        field_text(&fields, "finished", &job_info.finished);
        field_bool(&fields, "is_trained", &job_info.is_trained);
        field_bool(&fields, "is_stopping", &job_info.is_stopping);
        job_info.is_known = fields_ok(&fields);
    }
    json_decref(response);
    return job_info;
}
