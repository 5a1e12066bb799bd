/* Saying what the job is waiting for, and for how long it will. */
#include "rendezvous/coordinator/state.h"

#include "base/range.h"
#include "base/text.h"

enum {
    /* Most waits are shorter than this, and are not worth a word. */
    FIRST_NOTICE_AFTER = 300,
    FIRST_NOTICE_WHILE_RUNNING = 5000,
    /* A notice goes to every node, so a large job gets fewer. */
    NODES_FOR_EACH_MILLISECOND = 4,
    SHORTEST_REPEAT = 30000,
    MAX_REPEAT = 600000,
    MAX_NAMED = 3,
};

void notices_expect(struct coordinator *coordinator, millis now)
{
    if (coordinator->has_terms && !coordinator->config.node_timeout)
        return;
    millis delay =
        coordinator->stage == STAGE_RUNNING ? FIRST_NOTICE_WHILE_RUNNING : FIRST_NOTICE_AFTER;
    coordinator->notice_at = clock_earlier(
        coordinator->notice_at, now + delay + coordinator->admitted / NODES_FOR_EACH_MILLISECOND);
    coordinator->repeat_after = SHORTEST_REPEAT;
}

static const char *name_some(struct arena *arena, struct strlist names)
{
    int more = names.count - MAX_NAMED;
    names.count = more > 0 ? MAX_NAMED : names.count;
    const char *list = strlist_join(arena, &names, ", ");
    return more > 0 ? arena_printf(arena, "%s and %d more", list, more) : list;
}

static const char *name_seats(struct coordinator *coordinator, bool (*wanted)(const struct seat *))
{
    struct strlist names = {0};
    for (int rank = 0; rank < coordinator->round.size; rank++)
        if (wanted(&coordinator->round.seats[rank]))
            strlist_add(&coordinator->scratch, &names, coordinator->round.seats[rank].name);
    return name_some(&coordinator->scratch, names);
}

static const char *name_fenced(struct coordinator *coordinator)
{
    struct strlist names = {0};
    for (int i = 0; i < coordinator->absent_count; i++)
        if (coordinator->absent[i].fenced_until)
            strlist_add(&coordinator->scratch, &names, coordinator->absent[i].name);
    return name_some(&coordinator->scratch, names);
}

static bool is_awaited(const struct seat *seat)
{
    return seat->awaited;
}

static bool is_lost(const struct seat *seat)
{
    return seat->lost;
}

/* Empty unless it is known: every node that is here has asked for its rank. */
static const char *name_missing_ranks(struct coordinator *coordinator)
{
    struct arena *arena = &coordinator->scratch;
    const struct job_config *terms = &coordinator->config;
    struct strlist known = strlist_split(arena, terms->node_names, ',');
    struct strlist missing = {0};
    bool named = known.count == terms->max_nodes;
    for (int rank = 0; rank < terms->max_nodes; rank++)
        if (!coordinator->by_rank[rank])
            strlist_add(arena, &missing,
                        named ? known.items[rank] : arena_printf(arena, "%d", rank));
    if (is_elastic(coordinator) || terms->max_nodes - missing.count < coordinator->admitted)
        return "";
    if (named)
        return strlist_join(arena, &missing, ", ");
    return arena_printf(arena, "node rank%s %.200s", plural(missing.count),
                        ranges_tidy(arena, strlist_join(arena, &missing, ",")));
}

static const char *describe_gathering(struct coordinator *coordinator, millis now)
{
    struct arena *arena = &coordinator->scratch;
    const struct job_config *terms = &coordinator->config;
    if (coordinator->admitted == 0)
        return coordinator->farewell.outcome
                   ? "all nodes that were in touch have left, but others may be cut off"
                   : "no node has joined";
    if (seating_has_enough(coordinator) && coordinator->fenced > 0)
        return arena_printf(arena, "waiting until %s can no longer be training (--node-timeout)",
                            name_fenced(coordinator));
    if (seating_has_enough(coordinator) && now < recall_uncertain_until(coordinator))
        return "no record of an earlier coordinator could be read, so waiting until none of its "
               "nodes can be training (--node-timeout)";
    if (seating_has_enough(coordinator) && coordinator->round.blocked)
        return coordinator->round.blocked;
    if (seating_has_enough(coordinator))
        return arena_printf(arena, "%d of %d nodes joined", coordinator->admitted,
                            coordinator->admitted > terms->max_nodes ? coordinator->admitted
                                                                     : terms->max_nodes);
    if (coordinator->admitted >= terms->min_nodes)
        return arena_printf(arena, "no node with a %s is left",
                            role_name(missing_role(coordinator)));
    const char *missing = name_missing_ranks(coordinator);
    missing = *missing ? missing : name_seats(coordinator, is_lost);
    return arena_printf(
        arena, "%d of %d nodes joined%s%s%s", coordinator->admitted, terms->min_nodes,
        is_elastic(coordinator) ? arena_printf(arena, " (and up to %d may)", terms->max_nodes) : "",
        *missing ? "; missing " : "", missing);
}

const char *notices_describe_wait(struct coordinator *coordinator, millis now)
{
    static const char *const tasks[] = {[STAGE_CHECKING] = "reach the other nodes' ports",
                                        [STAGE_RELEASING] = "get ready to start",
                                        [STAGE_RUNNING] = "finish"};
    if (coordinator->stage == STAGE_GATHERING)
        return describe_gathering(coordinator, now);
    if (coordinator->stage == STAGE_RECORDING)
        return coordinator->setup.elected ? "waiting for etcd to record the next generation"
                                          : "recording the next generation";
    if (coordinator->stage == STAGE_RUNNING && coordinator->round.awaited == 0)
        return arena_printf(&coordinator->scratch, "waiting for %s to come back (--node-timeout)",
                            name_seats(coordinator, is_lost));
    return arena_printf(&coordinator->scratch, "waiting for %s to %s",
                        name_seats(coordinator, is_awaited), tasks[coordinator->stage]);
}

void notices_report(struct coordinator *coordinator, const struct message *message)
{
    if (coordinator->setup.effects->report)
        coordinator->setup.effects->report(coordinator->setup.context, message);
}

void notices_tell_all(struct coordinator *coordinator, const char *text)
{
    struct message notice = {.kind = MESSAGE_NOTICE, .text = text};
    notices_report(coordinator, &notice);
    for (int i = 0; i < coordinator->peer_count; i++) {
        struct peer *peer = coordinator->peers[i];
        bool waits = coordinator->stage != STAGE_RUNNING || (peer->seat && !peer->seat->awaited);
        if (is_node(peer) && waits)
            peer_send(coordinator, peer, &notice);
    }
}

static const char *describe_end_of_wait(struct coordinator *coordinator, millis now)
{
    millis starts_at = coordinator->stage == STAGE_GATHERING ? seating_due_at(coordinator) : NEVER;
    millis gives_up_at = seating_gives_up_at(coordinator);
    if (starts_at != NEVER)
        return arena_printf(&coordinator->scratch, "; starting in %.0f s%s",
                            clock_seconds(starts_at - now),
                            coordinator->has_run || now < recall_uncertain_until(coordinator)
                                ? ""
                                : " unless more come");
    if (gives_up_at != NEVER)
        return arena_printf(
            &coordinator->scratch, "; waiting %.0f s more %s", clock_seconds(gives_up_at - now),
            gives_up_at == fitness_gives_up_at(coordinator) ? "for a spare" : "(--join-timeout)");
    return "";
}

void notices_send(struct coordinator *coordinator, millis now)
{
    /* The failure report has told of this. */
    bool backing_off = coordinator->stage == STAGE_GATHERING && seating_has_enough(coordinator) &&
                       now < coordinator->not_before;
    coordinator->notice_at = now + coordinator->repeat_after;
    coordinator->repeat_after = clock_earlier(coordinator->repeat_after * 2, MAX_REPEAT);
    if (!backing_off && (!coordinator->closing || coordinator->stage == STAGE_RUNNING) &&
        (decision_due_at(coordinator) == NEVER || first_lost_seat(coordinator)))
        notices_tell_all(coordinator, arena_printf(&coordinator->scratch, "%s%s",
                                                   notices_describe_wait(coordinator, now),
                                                   describe_end_of_wait(coordinator, now)));
}

void notices_tell_spare(struct coordinator *coordinator, struct peer *peer, bool aloud)
{
    const char *text = coordinator->admitted > coordinator->config.max_nodes
                           ? "the job is full, so this node waits as a spare"
                           : "the job is running, and this node waits to be taken in";
    peer_send(coordinator, peer,
              &(struct message){.kind = MESSAGE_SPARE,
                                .text = aloud ? text : NULL,
                                .last = seating_history(coordinator)});
    modules_offer(coordinator, peer);
}
