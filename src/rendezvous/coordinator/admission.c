/* Who may join the job. */
#include "rendezvous/coordinator/state.h"

#include "base/text.h"

#include <stdlib.h>

enum {
    MAX_SPARES = 4096
};

static const char *size_in_words(struct arena *arena, int min, int max)
{
    return min == max ? arena_printf(arena, "%d", min) : arena_printf(arena, "%d:%d", min, max);
}

/* A coordinator that runs alone is bound by its own options until a node has joined. */
static struct job_config terms_to_meet(const struct coordinator *coordinator,
                                       const struct job_config *theirs)
{
    const struct coordinator_setup *setup = &coordinator->setup;
    if (coordinator->has_terms)
        return coordinator->config;
    struct job_config terms = *theirs;
    terms.job_id = setup->job_id ? setup->job_id : theirs->job_id;
    terms.min_nodes = setup->min_nodes ? setup->min_nodes : theirs->min_nodes;
    terms.max_nodes = setup->max_nodes ? setup->max_nodes : theirs->max_nodes;
    return terms;
}

/* NULL if there is none. */
static const char *find_objection(struct coordinator *coordinator, const struct hello *hello)
{
    struct arena *arena = &coordinator->scratch;
    const struct job_config *theirs = &hello->config;
    struct job_config ours = terms_to_meet(coordinator, theirs);
    if (!text_equal(theirs->job_id, ours.job_id))
        return arena_printf(arena, "its job id is '%s', and the coordinator's job is '%s'",
                            theirs->job_id, ours.job_id);
    if (theirs->min_nodes != ours.min_nodes || theirs->max_nodes != ours.max_nodes)
        return arena_printf(arena, "its node count (--nnodes) is %s, and the job's is %s",
                            size_in_words(arena, theirs->min_nodes, theirs->max_nodes),
                            size_in_words(arena, ours.min_nodes, ours.max_nodes));
    if (!text_equal(theirs->dialect, ours.dialect))
        return arena_printf(arena, "its launcher and mode are %s, and the job's are %s",
                            theirs->dialect, ours.dialect);
    if (!text_equal(theirs->scope, ours.scope))
        return arena_printf(
            arena,
            "it was started with %s, and the job with %s; two jobs need different ports to meet at",
            *theirs->scope ? theirs->scope : "a plain node count",
            *ours.scope ? ours.scope : "a plain node count");
    if (!host_is_valid_or_ipv6(hello->address) && theirs->node_timeout)
        return arena_printf(arena, "'%s' is no address", hello->address);
    if (coordinator->admitted >= ours.max_nodes + MAX_SPARES)
        return arena_printf(arena, "the job has %d spares already", MAX_SPARES);
    return coordinator->stage == STAGE_OVER ? "the job is over" : NULL;
}

static void adopt_terms(struct coordinator *coordinator, const struct job_config *theirs)
{
    struct arena *arena = &coordinator->terms_arena;
    struct job_config *terms = &coordinator->config;
    arena_free(arena);
    *terms = *theirs;
    const char **texts[] = {&terms->job_id, &terms->dialect, &terms->scope, &terms->node_names,
                            &terms->restarts.fatal_statuses};
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        *texts[i] = arena_strdup(arena, *texts[i]);
    coordinator->by_rank = arena_alloc(arena, (size_t)terms->max_nodes, sizeof(struct peer *));
    coordinator->has_terms = true;
}

static void turn_away(struct coordinator *coordinator, struct peer *peer, const char *objection,
                      millis now)
{
    struct arena *arena = &coordinator->scratch;
    /* Not to all, or a stranger could fill every node's console. */
    struct message notice = {
        .kind = MESSAGE_NOTICE,
        .text = arena_printf(arena, "refused %s: %s", peer_name(coordinator, peer), objection)};
    notices_report(coordinator, &notice);
    if (coordinator->setup.hosted && coordinator->peers[0]->standing == PEER_ADMITTED)
        peer_send(coordinator, coordinator->peers[0], &notice);
    peer_dismiss(coordinator, peer, (struct decision){OUTCOME_REFUSED, STATUS_USAGE},
                 arena_printf(arena, "the coordinator refused this node: %s", objection), now);
}

static void refuse_duplicate(struct coordinator *coordinator, struct peer *peer,
                             const struct peer *holder, millis now)
{
    turn_away(coordinator, peer,
              arena_printf(&coordinator->scratch, "duplicate node rank %d, which %s has already",
                           peer->hello.rank, peer_name(coordinator, holder)),
              now);
}

void admission_refuse_rival(struct coordinator *coordinator, struct peer *holder, millis now)
{
    refuse_duplicate(coordinator, holder->rival, holder, now);
}

void admission_admit(struct coordinator *coordinator, struct peer *peer, millis now)
{
    peer->standing = PEER_ADMITTED;
    peer->joined_at = coordinator->last_arrival_at = now;
    peer_count_in(coordinator, peer, 1);
    coordinator->ready += peer->ready;
    if (peer->hello.rank >= 0)
        coordinator->by_rank[peer->hello.rank] = peer;
    coordinator->node_patience = clock_later(coordinator->node_patience, peer->hello.join_timeout);
    recall_history(coordinator, peer, now);
    absent_note_return(coordinator, peer, now);
    if (peer->hello.join_timeout)
        sweep_by(coordinator, now + peer->hello.join_timeout);
    if (coordinator->stage == STAGE_GATHERING)
        notices_expect(coordinator, now);
    else
        notices_tell_spare(coordinator, peer, true);
}

static void drop_earlier_connection(struct coordinator *coordinator, int64_t identity, millis now)
{
    for (int i = coordinator->peer_count - 1; i >= 0; i--) {
        struct peer *other = coordinator->peers[i];
        if (other->standing != PEER_NEW && other->standing != PEER_VISITOR &&
            other->hello.identity == identity)
            peer_drop(coordinator, other, PARTING_RETURNED, now);
    }
}

/* The holder of a rank may have died in silence, and this be its replacement. An answer tells. */
static void claim_rank(struct coordinator *coordinator, struct peer *peer, millis now)
{
    struct peer *holder = peer->hello.rank < 0 ? NULL : coordinator->by_rank[peer->hello.rank];
    if (!holder) {
        admission_admit(coordinator, peer, now);
    } else if (holder->rival) {
        refuse_duplicate(coordinator, peer, holder, now);
    } else {
        peer->standing = PEER_RIVAL;
        peer->rival = holder;
        holder->rival = peer;
        peer_send(coordinator, holder, &(struct message){.kind = MESSAGE_PING_REQUEST});
        peer_send(
            coordinator, peer,
            &(struct message){
                .kind = MESSAGE_NOTICE,
                .text = "another node has this rank; waiting to see whether it is still there"});
    }
}

static void tell_of_other_settings(struct coordinator *coordinator, struct peer *peer,
                                   const struct job_config *theirs)
{
    const struct job_config *ours = &coordinator->config;
    if (theirs->restarts.max_restarts == ours->restarts.max_restarts &&
        theirs->node_timeout == ours->node_timeout)
        return;
    const char *text =
        arena_printf(&coordinator->scratch,
                     "the first node's settings count: --max-restarts %d and --node-timeout %g",
                     ours->restarts.max_restarts, clock_seconds(ours->node_timeout));
    peer_send(coordinator, peer, &(struct message){.kind = MESSAGE_NOTICE, .text = text});
}

void admission_greet(struct coordinator *coordinator, struct peer *peer, const struct hello *hello,
                     millis now)
{
    peer->hello = *hello;
    peer->hello.config = (struct job_config){0};
    peer->hello.host = xstrdup(hello->host);
    peer->hello.address = xstrdup(hello->address);
    /* A node that came first with a mistake in its command, and left, binds nobody. */
    if (coordinator->admitted == 0 && !coordinator->has_planned && coordinator->round.size == 0)
        coordinator->has_terms = false;
    const char *objection = find_objection(coordinator, hello);
    if (objection) {
        turn_away(coordinator, peer, objection, now);
        return;
    }
    if (!coordinator->has_terms)
        adopt_terms(coordinator, &hello->config);
    if (coordinator->config.node_timeout)
        sweep_by(coordinator, now + coordinator->config.node_timeout);
    if (hello->is_reconnect)
        drop_earlier_connection(coordinator, hello->identity, now);
    else
        tell_of_other_settings(coordinator, peer, &hello->config);
    claim_rank(coordinator, peer, now);
}

void admission_take_offer(struct coordinator *coordinator, struct peer *peer,
                          const struct message *ready, millis now)
{
    if (peer->seat)
        return;
    if (!node_list_ports_fit(ready->ports.worker_ports,
                             role_first_rank(&peer->hello.counts, ROLE_COUNT))) {
        turn_away(coordinator, peer, "its ports do not fit its workers", now);
        return;
    }
    free((char *)peer->ports.worker_ports);
    peer->ports = ready->ports;
    peer->ports.worker_ports = xstrdup(ready->ports.worker_ports);
    peer->run = ready->resume.run;
    peer_set_ready(coordinator, peer, true);
    absent_note_return(coordinator, peer, now);
}
