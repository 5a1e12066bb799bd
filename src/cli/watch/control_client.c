#include "cli/watch/control_client.h"

#include "base/buffer.h"
#include "base/json.h"
#include "base/log.h"
#include "base/net/unix_socket.h"
#include "cli/visit.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    READ_SIZE = 64 * 1024,
    EXPLAIN_AFTER = 3000,
    /* The launcher may wait in vain for its coordinator, and then read its own workers' stacks. */
    LOCAL_PATIENCE = QUERY_TIMEOUT + QUERY_NODE_TIMEOUT,
};

bool control_client_can_connect(const char *control)
{
    int fd = unix_socket_connect(control);
    if (fd >= 0)
        close(fd);
    return fd >= 0 || errno == EAGAIN;
}

static bool await(int fd, short events, struct error *error)
{
    struct pollfd wanted = {.fd = fd, .events = events};
    if (poll(&wanted, 1, EXPLAIN_AFTER) != 0)
        return true;
    log_info("waiting for the job to answer");
    return poll(&wanted, 1, LOCAL_PATIENCE - EXPLAIN_AFTER) != 0 ||
           fail(error, ERROR_TIMED_OUT,
                "the job's launcher did not answer within %g s; it may be stopped",
                clock_seconds(LOCAL_PATIENCE));
}

static bool exchange(int fd, const char *request, struct buffer *reply, struct error *error)
{
    char bytes[READ_SIZE];
    ssize_t length = 1;
    while (*request && length > 0) {
        if (!await(fd, POLLOUT, error))
            return false;
        length = send(fd, request, strlen(request), MSG_NOSIGNAL);
        request += length > 0 ? length : 0;
    }
    while (length > 0) {
        if (!await(fd, POLLIN, error))
            return false;
        length = recv(fd, bytes, sizeof bytes, 0);
        buffer_append(reply, bytes, length > 0 ? (size_t)length : 0);
    }
    return true;
}

/* Takes over `request`. */
static json_t *ask_launcher(const char *control, json_t *request, struct error *error)
{
    struct arena arena = {0};
    struct buffer reply = {0};
    json_t *result = NULL;
    const char *line = arena_printf(&arena, "%s\n", json_finish(request, &arena));
    int fd = unix_socket_connect(control);
    if (fd < 0 && errno == EACCES)
        error_set(
            error, ERROR_INVALID,
            "that job is another user's; only its owner, or a holder of its token, may reach it");
    else if (fd < 0 && errno != ENOENT && errno != ECONNREFUSED)
        error_set(error, ERROR_FAILED, "cannot reach the job's launcher in %s: %s", control,
                  strerror(errno));
    else if (fd < 0 || (exchange(fd, line, &reply, error) &&
                        !(result = json_loads(buffer_text(&reply), JSON_ALLOW_NUL, NULL))))
        error_set(error, ERROR_NOT_FOUND, "the job has ended");
    if (fd >= 0)
        close(fd);
    buffer_free(&reply);
    arena_free(&arena);
    if (!json_object_get(result, "error"))
        return result;
    error_set(error, ERROR_FAILED, "%s", json_get_text(result, "error"));
    json_decref(result);
    return NULL;
}

json_t *control_client_query(const struct job_address *address, enum query_kind topic,
                             const json_t *question, bool alone, struct error *error)
{
    struct arena arena = {0};
    json_t *copy = question ? json_deep_copy(question) : json_object();
    json_t *result = address->control
                         ? ask_launcher(address->control,
                                        json_pack("{si so sb}", "topic", (int)topic, "question",
                                                  copy, "alone", alone),
                                        error)
                         : visit(address,
                                 (struct message){.kind = MESSAGE_QUERY,
                                                  .value = (int)topic,
                                                  .payload = json_finish(copy, &arena)},
                                 error);
    arena_free(&arena);
    return result;
}

bool control_client_send_action(const struct job_address *address, enum control_action order,
                                struct error *error)
{
    json_t *result =
        address->control
            ? ask_launcher(address->control, json_pack("{si}", "order", (int)order), error)
            : visit(address, (struct message){.kind = MESSAGE_CONTROL, .value = (int)order}, error);
    bool taken = result != NULL;
    json_decref(result);
    return taken;
}
