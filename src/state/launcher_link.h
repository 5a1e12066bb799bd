/* A worker's connection to the holder in its launcher. Any thread may send, and one receives. */
#pragma once

#include "ps/wire/long_wait.h"
#include "state/message.h"

struct launcher_link {
    int fd; /* -1 with no launcher */
    uint64_t job;
    struct part_id local_rank;       /* which is its part of the replicated tensors */
    struct state_progress *progress; /* or NULL */
};

/* It succeeds with no `fd` if there is no launcher, or if that did not start this rank. */
bool launcher_link_open(struct launcher_link *link, const char *dir, struct part_id rank,
                        struct error *error);
/* Says goodbye. */
void launcher_link_close(struct launcher_link *link);

/* A failure shows in the next receive. */
void launcher_link_send(const struct launcher_link *link, struct state_message message);

struct link_message {
    struct arena arena;
    struct state_message message;
    int fds[PART_KIND_COUNT]; /* set one to -1 to keep it */
};

/* `what` names the awaited event in messages. Free the message even if this fails. */
bool launcher_link_receive(const struct launcher_link *link, struct link_message *received,
                           const char *what, struct error *error);
bool launcher_link_is_readable(const struct launcher_link *link, millis timeout);
void link_message_free(struct link_message *received);

/* Between two slices of any wait for other ranks: logs it once, and fails after half an hour. */
bool check_wait_for_ranks(struct long_wait *wait, const char *what, struct error *error);
