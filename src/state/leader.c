#include "state/leader.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

void leader_init(struct leader *leader, int nodes, uint64_t nonce,
                 void (*broadcast)(void *context, const struct state_message *message),
                 void *context)
{
    *leader = (struct leader){.broadcast = broadcast,
                              .context = context,
                              .nodes = nodes,
                              .nonce = nonce,
                              .opens = xcalloc((size_t)nodes, sizeof *leader->opens),
                              .has_opened = xcalloc((size_t)nodes, sizeof(bool)),
                              .has_answered = xcalloc((size_t)nodes, sizeof(bool))};
}

void leader_free(struct leader *leader)
{
    free(leader->opens);
    free(leader->has_opened);
    free(leader->has_answered);
    arena_free(&leader->open_arena);
    arena_free(&leader->arena);
    *leader = (struct leader){0};
}

static void ask_all(struct leader *leader, const struct state_message *message)
{
    memset(leader->has_answered, 0, (size_t)leader->nodes * sizeof(bool));
    leader->answers = 0;
    leader->merged = (struct offer){0};
    leader->broadcast(leader->context, message);
}

/* Choosing the step */

/* The newest first, and within one snapshot by the first rank. */
static int compare_holdings(const void *a, const void *b)
{
    const struct holding *x = a;
    const struct holding *y = b;
    if (snapshot_compare(x->id, y->id))
        return snapshot_compare(y->id, x->id);
    if (x->id.nonce != y->id.nonce)
        return COMPARE(x->id.nonce, y->id.nonce);
    if (x->id.fingerprint != y->id.fingerprint)
        return COMPARE(x->id.fingerprint, y->id.fingerprint);
    return COMPARE(x->first_rank, y->first_rank);
}

/* Of one snapshot's sorted holdings, those that make it whole: in memory, or else in the
 * directory. Empty if there are none. */
static struct holdings whole_sources(struct arena *arena, const struct holding *group, int count)
{
    struct holdings in_memory = {0};
    struct holdings saved = {0};
    int covered = 0;
    bool has_shared = false;
    for (const struct holding *holding = group; holding < group + count; holding++) {
        if (holding->node == IN_DIRECTORY && saved.count == 0 && holding->shared_parts)
            holdings_add(&saved, arena, *holding);
        if (holding->node < 0)
            continue;
        holdings_add(&in_memory, arena, *holding);
        has_shared |= holding->shared_parts > 0;
        if (holding->first_rank <= covered && holding->first_rank + holding->ranks > covered)
            covered = holding->first_rank + holding->ranks;
    }
    return has_shared && covered == in_memory.items->world_size ? in_memory : saved;
}

/* A later step of the same run has the failing one in its past. */
static bool is_rejected(const struct holdings *sources, struct snapshot_id id)
{
    for (int i = 0; i < sources->count; i++) {
        struct snapshot_id other = sources->items[i].id;
        if (sources->items[i].node == REJECTED && other.run == id.run && other.nonce == id.nonce &&
            other.step <= id.step)
            return true;
    }
    return false;
}

static bool is_confirmed(const struct holdings *whole)
{
    for (int i = 0; i < whole->count; i++)
        if (whole->items[i].is_confirmed)
            return true;
    return false;
}

/* The newest step that is whole, with two exceptions. One that keeps failing is taken only in place
 * of a fresh start. And one whose round never ended may lack its replicas, so it does not replace
 * a step that has them. */
static struct holdings choose(struct leader *leader, const char **note)
{
    const struct holdings *sources = &leader->sources;
    struct holdings rejected = {0};
    struct holdings chosen = {0};
    for (int first = 0, end = 0; first < sources->count; first = end) {
        struct snapshot_id id = sources->items[first].id;
        while (end < sources->count && snapshot_equal(sources->items[end].id, id))
            end++;
        struct holdings whole = whole_sources(&leader->arena, &sources->items[first], end - first);
        if (whole.count == 0 || is_rejected(sources, id)) {
            rejected = rejected.count || chosen.count ? rejected : whole;
            continue;
        }
        if (chosen.count == 0 || is_confirmed(&whole))
            chosen = whole;
        if (leader->nodes == 1 || is_confirmed(&whole) || whole.items->node == IN_DIRECTORY)
            break;
    }
    if (chosen.count > 0 && rejected.count > 0)
        *note = arena_printf(&leader->arena,
                             "the script keeps failing at once after step %" PRId64
                             ", so the job goes back",
                             rejected.items->id.step);
    return chosen.count ? chosen : rejected;
}

static void send_plan(struct leader *leader)
{
    struct state_message *plan = &leader->plan;
    plan->text = leader->damage;
    plan->holdings = choose(leader, &plan->text);
    plan->id = plan->holdings.count ? plan->holdings.items->id : (struct snapshot_id){0};
    plan->is_fatal = plan->holdings.count == 0 && leader->damage;
    for (int i = 0; i < plan->holdings.count; i++)
        plan->holdings.items[i].id = (struct snapshot_id){0};
    leader->phase = plan->is_fatal ? LEADER_OVER : LEADER_RESTORING;
    leader->must_plan_again = false;
    ask_all(leader, plan);
}

static void begin_run(struct leader *leader, millis now)
{
    arena_free(&leader->arena);
    leader->arena = leader->open_arena;
    leader->open_arena = (struct arena){0};
    struct state_message *plan = &leader->plan;
    *plan = (struct state_message){
        .kind = STATE_PLAN, .nonce = leader->nonce++, .run = 1, .shares_directory = true};
    leader->sources = (struct holdings){0};
    leader->damage = NULL;
    leader->is_stopping = false;
    leader->save_interval = leader->opens[0].save_interval;
    leader->save_at = NEVER;
    for (int node = 0; node < leader->nodes; node++) {
        const struct state_message *open = &leader->opens[node];
        leader->has_opened[node] = false;
        leader->save_at = clock_earlier(leader->save_at, now + open->save_in);
        leader->damage = leader->damage ? leader->damage : open->text;
        plan->run = open->run >= plan->run ? open->run + 1 : plan->run;
        plan->shares_directory &= open->identity == leader->opens[0].identity;
        strlist_add(&leader->arena, &plan->addresses, open->addresses.items[0]);
        for (int i = 0; i < open->holdings.count; i++)
            holdings_add(&leader->sources, &leader->arena, open->holdings.items[i]);
    }
    array_sort(leader->sources.items, leader->sources.count, sizeof(struct holding),
               compare_holdings);
    send_plan(leader);
}

/* Rounds */

static void conclude(struct leader *leader, struct offer outcome)
{
    if (outcome.result == OFFER_SEALED)
        leader->whole = outcome.id;
    leader->phase = outcome.result >= OFFER_NO_MEMORY ? LEADER_OVER : LEADER_RUNNING;
    ask_all(leader, &(struct state_message){.kind = STATE_ROUND, .offer = outcome});
}

/* A node that has opened its state again will not answer. */
static void conclude_if_abandoned(struct leader *leader)
{
    for (int node = 0; leader->phase == LEADER_RUNNING && node < leader->nodes; node++)
        if (leader->has_opened[node] && !leader->has_answered[node])
            conclude(leader, (struct offer){.result = OFFER_LEFT});
}

static void on_open(struct leader *leader, const struct state_message *message, millis now)
{
    struct arena *arena = &leader->open_arena;
    struct state_message *open = &leader->opens[message->node];
    if (leader->has_opened[message->node] || message->addresses.count != 1)
        return;
    const char *text = state_message_format(message, arena);
    state_message_parse(open, arena, text, strlen(text));
    leader->has_opened[message->node] = true;
    conclude_if_abandoned(leader);
    if (!memchr(leader->has_opened, false, (size_t)leader->nodes))
        begin_run(leader, now);
}

static bool note_answer(struct leader *leader, int node)
{
    if (leader->has_answered[node])
        return false;
    leader->has_answered[node] = true;
    leader->answers++;
    return true;
}

static void drop_source(struct leader *leader, int node)
{
    struct holdings *sources = &leader->sources;
    int kept = 0;
    for (int i = 0; i < sources->count; i++)
        if (sources->items[i].node != node ||
            !snapshot_equal(sources->items[i].id, leader->plan.id))
            sources->items[kept++] = sources->items[i];
    sources->count = kept;
}

static void on_verdict(struct leader *leader, const struct state_message *message)
{
    if (leader->phase != LEADER_RESTORING || !note_answer(leader, message->node))
        return;
    if (message->text) {
        leader->damage = arena_strdup(&leader->arena, message->text);
        leader->must_plan_again = true;
        drop_source(leader, message->source);
    }
    if (leader->answers < leader->nodes)
        return;
    if (leader->must_plan_again) {
        send_plan(leader);
        return;
    }
    const struct holdings *restored = &leader->plan.holdings;
    leader->whole = leader->plan.id;
    if (restored->count == 0 || restored->items->node == IN_DIRECTORY)
        leader->saved = leader->whole;
    conclude(leader, (struct offer){0});
}

static void on_offer(struct leader *leader, const struct state_message *message)
{
    if (leader->phase != LEADER_RUNNING || !note_answer(leader, message->node))
        return;
    offer_merge(&leader->merged, message->offer);
    if (leader->answers == leader->nodes || leader->merged.result == OFFER_LEFT) {
        conclude(leader, leader->merged);
        conclude_if_abandoned(leader);
    }
}

void leader_receive(struct leader *leader, const struct state_message *message, millis now)
{
    if (message->node >= leader->nodes)
        return;
    if (message->kind == STATE_OPEN) {
        on_open(leader, message, now);
    } else if (message->kind == STATE_VERDICT) {
        on_verdict(leader, message);
    } else if (message->kind == STATE_OFFER) {
        on_offer(leader, message);
    } else if (message->kind == STATE_STOPPING && !leader->is_stopping) {
        leader->is_stopping = true;
        leader->broadcast(leader->context, &(struct state_message){.kind = STATE_STOPPING});
    }
}

millis leader_wake_at(const struct leader *leader)
{
    bool has_unsaved = leader->phase >= LEADER_RUNNING && leader->whole.run &&
                       !snapshot_equal(leader->whole, leader->saved);
    return has_unsaved ? leader->save_at : NEVER;
}

void leader_tick(struct leader *leader, millis now)
{
    if (now < leader_wake_at(leader))
        return;
    leader->saved = leader->whole;
    leader->save_at = now + leader->save_interval;
    leader->broadcast(leader->context, &(struct state_message){.kind = STATE_SAVE});
}
