#include "rendezvous/findings.h"

#include "base/json.h"
#include "base/range.h"
#include "base/text.h"
#include "rendezvous/suspects.h"

#include <stdio.h>

#define MAX_AGE (INT64_C(1) << 48)

enum {
    /* So that the merged findings fit in a message. */
    MAX_ERRORS = 2048
};

enum group {
    FOLLOWED,
    ALSO_FAILED,
    STOPPED,
    GROUP_COUNT,
};

static const char *const group_names[GROUP_COUNT] = {"followed", "also_failed", "stopped"};

static const char *reason_in(const json_t *findings)
{
    return json_get_text(json_object_get(findings, "cause"), "reason");
}

/* Whether it names a victim only, for want of anything better. */
static bool is_unexplained(const json_t *findings)
{
    return text_equal(reason_in(findings), "lost_peer") ||
           text_equal(reason_in(findings), "timed_out");
}

static void add_ranks(struct buffer groups[GROUP_COUNT], const json_t *findings)
{
    for (int group = 0; group < GROUP_COUNT; group++) {
        buffer_add(&groups[group], ",");
        buffer_add(&groups[group], json_get_text(findings, group_names[group]));
    }
}

/* The worker that a node took for the cause, and that is not. */
static void add_claimant(struct buffer groups[GROUP_COUNT], const json_t *findings, int claim)
{
    if (claim != CAUSE_NONE && !text_equal(reason_in(findings), "left_early"))
        buffer_printf(&groups[claim <= CAUSE_UNKNOWN_ERROR ? ALSO_FAILED : FOLLOWED], ",%d",
                      json_get_int(json_object_get(findings, "cause"), "rank"));
}

void findings_add_error(json_t *errors, const char *ranks, const char *exception)
{
    struct arena arena = {0};
    exception =
        exception && json_array_size(errors) < MAX_ERRORS ? text_as_utf8(&arena, exception) : "";
    size_t at = 0;
    while (at < json_array_size(errors) &&
           !text_equal(json_get_text(json_array_get(errors, at), "exception"), exception))
        at++;
    if (at == json_array_size(errors))
        json_array_append_new(
            errors, json_pack("{so}", "exception", json_text(*exception ? exception : NULL)));
    json_t *entry = json_array_get(errors, at);
    const char *all = arena_printf(&arena, "%s,%s", json_get_text(entry, "ranks"), ranks);
    json_object_set_new(entry, "ranks", json_text(ranges_tidy(&arena, all)));
    arena_free(&arena);
}

static void add_errors(json_t *errors, const json_t *findings)
{
    const json_t *entries = json_object_get(findings, "errors");
    for (size_t i = 0; i < json_array_size(entries); i++)
        findings_add_error(errors, json_get_text(json_array_get(entries, i), "ranks"),
                           json_get_text(json_array_get(entries, i), "exception"));
}

static void add_claimants_error(json_t *errors, const json_t *findings, int claim)
{
    const json_t *cause = json_object_get(findings, "cause");
    const char *exception = json_get_text(cause, "exception");
    char rank[16];
    snprintf(rank, sizeof rank, "%d", json_get_int(cause, "rank"));
    if (claim <= CAUSE_UNKNOWN_ERROR || (claim == CAUSE_BROKEN_CONNECTION && *exception))
        findings_add_error(errors, rank, exception);
}

static void look_for_leaver(json_t *merged, const json_t *other, struct buffer groups[GROUP_COUNT])
{
    json_t *leaver = json_object_get(other, "leaver");
    json_t *cause = json_object_get(merged, "cause");
    if (!json_is_object(leaver))
        return;
    add_claimant(groups, merged, CAUSE_VICTIM);
    /* The victim's error stays, as the witness's. */
    json_object_del(cause, "peak_memory");
    json_object_del(cause, "was_stopped");
    json_object_update(cause, leaver);
}

static json_t *parse(const struct node_report *node_report)
{
    return node_report->findings ? json_loads(node_report->findings, 0, NULL) : NULL;
}

json_t *findings_merge(const struct node_report *testimonies, int count, int best)
{
    json_t *merged = parse(&testimonies[best]);
    if (!json_is_object(json_object_get(merged, "cause"))) {
        json_decref(merged);
        return NULL;
    }
    struct buffer groups[GROUP_COUNT] = {0};
    json_t *errors = json_array();
    json_t *candidates = json_array();
    add_ranks(groups, merged);
    add_errors(errors, merged);
    json_array_extend(candidates, json_object_get(merged, "candidates"));
    for (int i = 0; i < count; i++) {
        json_t *other = i == best ? NULL : parse(&testimonies[i]);
        if (!other)
            continue;
        add_ranks(groups, other);
        add_claimant(groups, other, testimonies[i].claim);
        add_claimants_error(errors, other, testimonies[i].claim);
        add_errors(errors, other);
        json_array_extend(candidates, json_object_get(other, "candidates"));
        if (is_unexplained(merged))
            look_for_leaver(merged, other, groups);
        json_decref(other);
    }
    struct arena arena = {0};
    for (int group = 0; group < GROUP_COUNT; group++)
        json_object_set_new(merged, group_names[group],
                            json_text(ranges_tidy(&arena, buffer_finish(&groups[group], &arena))));
    arena_free(&arena);
    json_object_del(merged, "leaver");
    json_object_del(merged, "revivals");
    json_object_del(merged, "evidence");
    json_object_del(merged, "candidates");
    json_object_set_new(merged, "errors", errors);
    json_object_set_new(merged, "suspect",
                        is_unexplained(merged) ? suspects_choose(candidates) : json_null());
    json_decref(candidates);
    return merged;
}

void findings_set_evidence(json_t *findings, const struct evidence *evidence, millis now)
{
    json_object_set_new(
        findings, "evidence",
        json_pack("{sI sI sb sb}", "most_age", (json_int_t)(now - evidence->began_after),
                  "least_age", (json_int_t)(now - evidence->began_by), "is_silent",
                  evidence->is_silent, "is_proven_victim", evidence->is_proven_victim));
}

static millis time_of(const struct node_report *node_report, const json_t *evidence,
                      const char *key)
{
    json_int_t age = json_integer_value(json_object_get(evidence, key));
    return node_report->heard_at - (age > 0 && age < MAX_AGE ? age : 0);
}

struct evidence findings_evidence(const struct node_report *node_report)
{
    struct evidence evidence = {.claim = (enum cause_priority)node_report->claim};
    json_t *findings = node_report->claim == CAUSE_NONE ? NULL : parse(node_report);
    const json_t *told = json_object_get(findings, "evidence");
    if (told) {
        evidence.began_after = time_of(node_report, told, "most_age");
        evidence.began_by = time_of(node_report, told, "least_age");
        evidence.is_silent = json_is_true(json_object_get(told, "is_silent"));
        evidence.is_proven_victim = json_is_true(json_object_get(told, "is_proven_victim"));
    }
    json_decref(findings);
    return evidence;
}

bool findings_name_lingering_rank(const struct node_report *node_report)
{
    json_t *findings = parse(node_report);
    bool lingers = text_equal(reason_in(findings), "stuck_raising");
    json_decref(findings);
    return lingers;
}

int findings_add_revivals(const struct node_report *testimonies, int count, int restarts)
{
    for (int i = 0; i < count; i++) {
        json_t *findings = parse(&testimonies[i]);
        int revivals = json_get_int(findings, "revivals");
        restarts += revivals > 0 && revivals <= MAX_RESTARTS - restarts ? revivals : 0;
        json_decref(findings);
    }
    return restarts;
}
