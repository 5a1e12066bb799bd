/* A process's session with the barrier service on server 0. The open connection shows that the
 * process is alive, so a thread reconnects as soon as it breaks, and sends the process's whole
 * state again. A restarted server 0 therefore needs no state of its own. */
#pragma once

#include "ps/client/connect.h"
#include "ps/wire/control_message.h"

struct barrier_client;

/* `request` identifies the process. The thread connects, so this does not block. */
struct barrier_client *barrier_client_start(const struct server_list *servers,
                                            struct barrier_request request, struct error *error);
/* Ends the session. Waits fail from then on. */
void barrier_client_disconnect(struct barrier_client *client);
/* In a forked child, closes its copy of the connection. Takes NULL too. */
void barrier_client_close_after_fork(const struct barrier_client *client);
/* Disconnects, and frees it. Takes NULL too. */
void barrier_client_stop(struct barrier_client *client);

struct barrier_args {
    enum barrier_kind at;
    millis timeout;
    const struct error *failure; /* a failure that all at the barrier are to share, or NULL */
    const char *call;            /* the collective call's name in the API, or NULL */
};

/* Waits at a barrier. What `reply` points to lasts until the next call. */
bool barrier_client_wait(struct barrier_client *client, struct barrier_args args,
                         struct barrier_reply *reply, struct error *error);

/* From the last reply. */
void barrier_client_last_step(struct barrier_client *client, uint32_t *job, uint32_t *step);

/* No barrier waits for this process from now on. Returns once server 0 knows, or times out. */
void barrier_client_leave(struct barrier_client *client, bool is_unfinished, millis timeout);

/* The same for all processes that can see each other's pids, or 0 if that is unknown. */
uint64_t pid_namespace_id(void);
