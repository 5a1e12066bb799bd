/* The submitter's ssh sessions, one to each of a job's hosts, on the submit loop.
 *
 * A session runs the user's ssh, sends the boot script, and then exchanges packets with
 * `longboat ssh-host`. A step of a submission sends a request on each, and awaits them all. */
#pragma once

#include "submit/ssh/protocol.h"

struct ssh_session {
    struct ssh_pool *pool;
    int node;
    const char *label;
    enum {
        SSH_UNUSED,
        SSH_QUEUED,
        SSH_CONNECTING,
        SSH_GREETED, /* its shell waits to be told what to run */
        SSH_BOOTING,
        SSH_OPEN,
        SSH_CLOSED,
    } stage;
    struct host_facts facts;
    bool is_awaited;
    json_t *response;    /* the last */
    const char *failure; /* or NULL */

    struct subprocess *ssh;
    struct packet_reader reader;
    struct buffer errors; /* the last of what ssh and the host's shell have printed */
    struct timer *timer;
    int missed_heartbeats;
    int retries;
    millis retry_at;
};

struct ssh_pool {
    struct arena *arena;
    const struct ssh_config *config;
    struct ssh_session **sessions;
    int count;
    bool boots_at_once; /* a host runs the release that it has as soon as it has greeted */

    /* Both are optional. The first gets the packets that are no response or failure. */
    void (*on_packet)(void *context, struct ssh_session *session, struct packet packet);
    void (*on_close)(void *context);
    void *context;
    millis notice_at;
};

bool ssh_pool_open(struct ssh_pool *pool, struct arena *arena, const struct ssh_config *config,
                   struct error *error);
/* Runs the loop until something happens on a session, or as submit_loop_run() does. */
void ssh_pool_step(struct ssh_pool *pool, millis deadline, bool is_interruptible);
bool ssh_pool_is_awaited(const struct ssh_pool *pool);
/* Such as "a, b and 3 more". */
const char *ssh_pool_awaited_names(struct arena *arena, const struct ssh_pool *pool);
/* Call it at each step of a wait. Now and then it logs who is awaited, and what for. */
void ssh_pool_log_wait(struct ssh_pool *pool, const char *what);
/* Until none is awaited. False if that was interrupted; with no `error` it cannot be. */
bool ssh_pool_await(struct ssh_pool *pool, const char *what, struct error *error);
/* False if any session has failed. Each is then logged with its reason. */
bool ssh_pool_check(const struct ssh_pool *pool, struct error *error);
/* For output_mux_on_blocked(), with the pool as `context`. It also flushes what has been queued. */
void ssh_pool_send_heartbeats(void *context);
/* With `waits`, it gives the hosts a while to clean up. */
void ssh_pool_close(struct ssh_pool *pool, bool waits);

/* It is awaited until the host has greeted, or with `boots_at_once` until it is open. */
void ssh_session_connect(struct ssh_session *session);
/* Follows the greeting. Unless the size is 0, the program's bytes are to be written next. */
void ssh_session_boot(struct ssh_session *session, off_t program_size);
/* If it is open. It is then awaited until it responds. Frees `json`. */
void ssh_session_request(struct ssh_session *session, enum packet_kind kind, json_t *json);
void ssh_session_close(struct ssh_session *session, const char *failure);
