#include "ps/client/launcher.h"

#include "base/buffer.h"
#include "base/net/unix_socket.h"
#include "ps/config/fields.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    /* A launcher that is slower still finds the message later. */
    TELLING_TIME = 2000,
    /* For one that it must have before this process is gone. */
    TIME_TO_TELL_OF_SAVE = 60000,
    MAX_QUERY_REPLY_BYTES = 4 * 1024 * 1024,
};

static bool await(int fd, short events, millis deadline)
{
    struct pollfd wanted = {.fd = fd, .events = events};
    millis left = clock_earlier(deadline - clock_now(), INT_MAX);
    return left > 0 && (poll(&wanted, 1, (int)left) > 0 || errno == EINTR);
}

static bool send_line(int fd, const char *line, millis deadline)
{
    for (size_t left = strlen(line); left > 0;) {
        ssize_t sent = send(fd, line, left, MSG_NOSIGNAL);
        if (sent < 0 && (errno != EAGAIN || !await(fd, POLLOUT, deadline)))
            return false;
        line += sent > 0 ? sent : 0;
        left -= sent > 0 ? (size_t)sent : 0;
    }
    return true;
}

static json_t *receive_answer(int fd, millis deadline)
{
    struct buffer answer = {0};
    char bytes[4096];
    ssize_t length;
    while ((length = recv(fd, bytes, sizeof bytes, 0)) != 0 &&
           answer.length < MAX_QUERY_REPLY_BYTES) {
        if (length > 0)
            buffer_append(&answer, bytes, (size_t)length);
        else if (errno != EAGAIN || !await(fd, POLLIN, deadline))
            break;
    }
    json_t *json = json_loads(buffer_text(&answer), 0, NULL);
    buffer_free(&answer);
    return json;
}

/* Takes over `message`. NULL if no answer came. */
static json_t *call(const struct launcher_address *launcher, json_t *message, millis patience)
{
    int fd = launcher->dir ? unix_socket_connect(launcher->dir) : -1;
    if (fd < 0) {
        json_decref(message);
        return NULL;
    }
    struct arena arena = {0};
    millis deadline = clock_now() + patience;
    json_object_set_new(message, "generation", json_integer(launcher->generation));
    json_object_set_new(message, "server", json_integer(launcher->server));
    const char *text = json_finish(json_pack("{so}", "tables", message), &arena);
    json_t *answer = NULL;
    if (send_line(fd, arena_printf(&arena, "%s\n", text), deadline))
        answer = receive_answer(fd, deadline);
    close(fd);
    arena_free(&arena);
    return answer;
}

void launcher_tell(const struct launcher_address *launcher, json_t *message)
{
    millis patience = json_object_get(message, "resume") ? TIME_TO_TELL_OF_SAVE : TELLING_TIME;
    json_decref(call(launcher, message, patience));
}

struct job_facts launcher_ask(const struct launcher_address *launcher, struct arena *arena,
                              millis patience)
{
    json_t *answer = call(launcher, json_pack("{sb}", "asks", true), patience);
    struct job_facts facts = {.is_unreachable = launcher->dir && !answer};
    /* It refuses a server that a script has started by itself. */
    if (json_object_get(answer, "job")) {
        struct error error;
        struct fields fields = fields_to_read(answer, "", arena, &error);
        uint64_t grace = 0;
        field_bits(&fields, "job", &facts.job);
        field_text(&fields, "resume", &facts.resume);
        field_flag(&fields, "is_alone", &facts.is_alone);
        field_count(&fields, "grace", &grace, INT64_MAX / 4);
        field_text(&fields, "run_name", &facts.run_name);
        field_flag(&fields, "may_be_rerun", &facts.may_be_rerun);
        field_flag(&fields, "watches_workers", &facts.watches_workers);
        field_text(&fields, "finished", &facts.finished);
        field_flag(&fields, "is_trained", &facts.is_trained);
        field_flag(&fields, "is_stopping", &facts.is_stopping);
        facts.grace = (millis)grace;
        facts.is_known = fields_are_good(&fields);
    }
    json_decref(answer);
    return facts;
}
