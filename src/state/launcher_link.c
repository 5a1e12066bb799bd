#include "state/launcher_link.h"

#include "base/files.h"
#include "base/log.h"
#include "base/net/unix_socket.h"
#include "base/text.h"
#include "ps/checkpoint/checksum.h"

#include <errno.h>
#include <libgen.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    /* As long as a collective of PyTorch waits. */
    RANK_TIMEOUT = 30 * 60 * 1000
};

bool check_wait_for_ranks(struct long_wait *wait, const char *what, struct error *error)
{
    if (clock_now() - wait->since >= RANK_TIMEOUT)
        return fail(error, ERROR_TIMED_OUT, "gave up waiting for %s after 30 minutes", what);
    if (wait_should_log(wait))
        log_info("waiting for %s", what);
    return wait_may_continue(error);
}

static bool is_readable(int fd, millis timeout)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, (int)timeout) > 0;
}

bool launcher_link_is_readable(const struct launcher_link *link, millis timeout)
{
    return link->fd >= 0 && is_readable(link->fd, timeout);
}

static bool await_readable(int fd, const char *what, struct error *error)
{
    for (struct long_wait wait = wait_begin(NEVER); !is_readable(fd, WAIT_SLICE_MS);)
        if (!check_wait_for_ranks(&wait, what, error))
            return false;
    return true;
}

bool launcher_link_receive(const struct launcher_link *link, struct link_message *received,
                           const char *what, struct error *error)
{
    *received = (struct link_message){.fds = {-1, -1}};
    if (!await_readable(link->fd, what, error))
        return false;
    if (state_message_receive(link->fd, &received->message, &received->arena, received->fds) <= 0)
        return fail(error, ERROR_FAILED, "the launcher was lost while waiting for %s", what);
    return true;
}

void link_message_free(struct link_message *received)
{
    for (int i = 0; i < PART_KIND_COUNT; i++)
        if (received->fds[i] >= 0)
            close(received->fds[i]);
    arena_free(&received->arena);
}

void launcher_link_send(const struct launcher_link *link, struct state_message message)
{
    if (link->fd >= 0)
        state_message_send(link->fd, &message, NULL, 0);
}

/* The control socket answers with one end of a packet socket. */
static bool connect_to_launcher(struct launcher_link *link, const char *heartbeat,
                                struct error *error)
{
    static const char request[] = "{\"state\":true}\n";
    char *path = xstrdup(heartbeat);
    int control = unix_socket_connect(dirname(path));
    free(path);
    if (control < 0)
        return true;
    bool ok = true;
    if (unix_socket_send(control, request, strlen(request), NULL, 0)) {
        ok = await_readable(control, "the launcher", error);
        if (ok)
            unix_socket_receive(control, &(char){0}, 1, &link->fd, 1);
    }
    close(control);
    return ok;
}

/* Sets `refusal` if the launcher will not hold this rank's state. */
static bool greet(struct launcher_link *link, const char *dir, struct part_id rank,
                  struct arena *arena, const char **refusal, struct error *error)
{
    /* The key is the path as the script gave it, since nodes may work in different directories. */
    struct state_message hello = {.kind = STATE_HELLO,
                                  .key = XXH3_64bits(dir, strlen(dir)),
                                  .dir = path_absolute(arena, dir),
                                  .part = rank};
    const char *generation = getenv("LONGBOAT_GENERATION");
    text_to_int(generation ? generation : "0", 0, INT32_MAX, &hello.generation);
    launcher_link_send(link, hello);
    struct link_message reply;
    bool ok = launcher_link_receive(link, &reply, "the launcher", error);
    if (ok) {
        *refusal = reply.message.text ? arena_strdup(arena, reply.message.text) : NULL;
        link->job = reply.message.identity;
        link->local_rank = reply.message.part;
        void *progress =
            mmap(NULL, sizeof *link->progress, PROT_READ | PROT_WRITE, MAP_SHARED, reply.fds[0], 0);
        link->progress = progress == MAP_FAILED ? NULL : progress;
    }
    link_message_free(&reply);
    return ok;
}

bool launcher_link_open(struct launcher_link *link, const char *dir, struct part_id rank,
                        struct error *error)
{
    *link = (struct launcher_link){.fd = -1};
    const char *heartbeat = getenv("LONGBOAT_HEARTBEAT");
    if (text_is_blank(heartbeat))
        return true;
    struct arena arena = {0};
    const char *refusal = "it cannot be reached";
    bool ok = connect_to_launcher(link, heartbeat, error);
    if (ok && link->fd >= 0)
        ok = greet(link, dir, rank, &arena, &refusal, error);
    if (ok && refusal && rank.index == 0)
        log_warning("the state is kept only in %s, and not in the launcher: %s", dir, refusal);
    if (!ok || refusal)
        launcher_link_close(link);
    arena_free(&arena);
    return ok;
}

void launcher_link_close(struct launcher_link *link)
{
    launcher_link_send(link, (struct state_message){.kind = STATE_GOODBYE});
    if (link->fd >= 0)
        close(link->fd);
    if (link->progress)
        munmap(link->progress, sizeof *link->progress);
    *link = (struct launcher_link){.fd = -1};
}
