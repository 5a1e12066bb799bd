#include "rendezvous/etcd/office.h"

#include "base/json.h"
#include "base/net/lookup.h"

#include <stdio.h>
#include <string.h>

enum {
    FORMAT_VERSION = 1,
    /* For how many seconds nodes that were cut off can learn how the job ended. */
    ENDING_KEPT_FOR = 3600,
    LOOKUP_TIMEOUT = 2000,
};

static json_t *read_request(const char *key)
{
    return json_pack("{s{so}}", "request_range", "key", etcd_bytes(key));
}

static json_t *read_both(const struct office *office)
{
    return json_pack("[oo]", read_request(office->holder_key), read_request(office->record_key));
}

static json_t *write_request(const char *key, json_t *value, int64_t lease)
{
    struct arena arena = {0};
    json_object_set_new(value, "version", json_integer(FORMAT_VERSION));
    json_t *request =
        json_pack("{s{so so so}}", "request_put", "key", etcd_bytes(key), "value",
                  etcd_bytes(json_finish(value, &arena)), "lease", etcd_number(lease));
    arena_free(&arena);
    return request;
}

/* Carries out `requests` only if the holder's key is still at `revision`. */
static json_t *transact(struct office *office, int64_t revision, json_t *requests,
                        struct error *error)
{
    return etcd_call(&office->etcd, "kv/txn",
                     json_pack("{s[{so ss ss so}] so so}", "compare", "key",
                               etcd_bytes(office->holder_key), "target", "MOD", "result", "EQUAL",
                               "mod_revision", etcd_number(revision), "success", requests,
                               "failure", read_both(office)),
                     error);
}

static bool succeeded(const json_t *reply)
{
    return json_is_true(json_object_get(reply, "succeeded"));
}

static int64_t grant_lease(struct office *office, int64_t seconds, struct error *error)
{
    json_t *reply = etcd_call(&office->etcd, "lease/grant",
                              json_pack("{so}", "TTL", etcd_number(seconds)), error);
    int64_t lease = etcd_get_number(reply, "ID");
    json_decref(reply);
    return lease;
}

static bool is_readable(struct etcd_entry entry, const char *key, struct ballot *ballot)
{
    int version = json_get_int(entry.value, "version");
    if (entry.revision == 0 || version == FORMAT_VERSION)
        return true;
    ballot->result = BALLOT_HOPELESS;
    ballot->decision = (struct decision){OUTCOME_REFUSED, STATUS_USAGE};
    return fail_invalid(
        &ballot->error,
        "etcd's key %s is in format version %d, and this Longboat reads version %d; upgrade "
        "it, or choose another job id",
        key, version, FORMAT_VERSION);
}

static int int_within(const json_t *object, const char *key, int min, int max)
{
    json_int_t number = json_integer_value(json_object_get(object, key));
    return number < min ? min : number > max ? max : (int)number;
}

static void read_record(const json_t *record, struct coordinator_setup *setup)
{
    setup->has_record = json_is_integer(json_object_get(record, "generation"));
    setup->record = NO_LAST_GENERATION;
    setup->record.generation = int_within(record, "generation", 0, MAX_GENERATION - 1);
    setup->record.nodes = int_within(record, "nodes", 1, MAX_NODES);
    setup->record.host_rank = int_within(record, "host_rank", -1, setup->record.nodes - 1);
    setup->record.node_timeout = int_within(record, "node_timeout", 0, INT_MAX);
}

static bool read_ending(struct etcd_entry entry, struct candidacy candidacy, struct ballot *ballot)
{
    const json_t *record = entry.value;
    if (entry.revision == 0 && candidacy.alone_for >= (millis)ENDING_KEPT_FOR * 1000) {
        ballot->result = BALLOT_HOPELESS;
        ballot->decision = (struct decision){OUTCOME_TIMED_OUT, STATUS_TIMED_OUT};
        error_set(&ballot->error, ERROR_TIMED_OUT,
                  "etcd no longer knows the job, which has probably ended while this node was out "
                  "of touch for over an hour");
        return true;
    }
    if (!json_is_integer(json_object_get(record, "status")))
        return false;
    int status = int_within(record, "status", 0, MAX_EXIT_STATUS);
    ballot->result = BALLOT_HOPELESS;
    ballot->decision = (struct decision){status ? OUTCOME_FAILED : OUTCOME_SUCCEEDED, status};
    error_set(&ballot->error, status,
              "the job ended with status %d while this node was out of touch", status);
    return true;
}

static bool is_ours(const struct office *office, const json_t *holder)
{
    return etcd_get_number(holder, "node") == office->identity;
}

static void read_holder(const json_t *holder, struct ballot *ballot)
{
    const char *host = json_get_text(holder, "host");
    ballot->result = BALLOT_LOST;
    ballot->port = int_within(holder, "port", 1, MAX_PORT);
    snprintf(ballot->host, sizeof ballot->host, "%s", host_is_valid_or_ipv6(host) ? host : "");
}

bool office_read(const struct office *office, const json_t *reply, struct candidacy candidacy,
                 struct ballot *ballot)
{
    struct etcd_entry holder = etcd_entry_in(reply, 0);
    struct etcd_entry record = etcd_entry_in(reply, 1);
    bool is_dead = holder.revision == 0 || holder.revision == candidacy.dead_revision;
    bool settled = !is_readable(holder, office->holder_key, ballot) ||
                   !is_readable(record, office->record_key, ballot) ||
                   (is_dead && candidacy.is_veteran && read_ending(record, candidacy, ballot));
    if (!settled && !is_dead && !is_ours(office, holder.value)) {
        read_holder(holder.value, ballot);
        settled = true;
    }
    ballot->revision = holder.revision;
    /* A holder grants no lease beyond its own, and removes its key only when nothing runs. */
    ballot->predecessor = (struct coordinator_setup){
        .elected = true, .host_is_dead = is_dead, .leases_are_out = holder.revision == 0};
    read_record(record.value, &ballot->predecessor);
    json_decref(holder.value);
    json_decref(record.value);
    return settled;
}

/* Empty unless that is an address by which other machines could know this one. */
static struct ip route_to(struct arena *arena, const char *url)
{
    const char *scheme_end = strstr(url, "://");
    struct endpoint endpoint;
    struct addresses found = {0};
    if (endpoint_parse(arena, scheme_end ? scheme_end + strlen("://") : url, &endpoint))
        lookup_wait(endpoint.host, LOOKUP_TIMEOUT, &found);
    struct ip own = found.count ? ip_routing_to(found.items[0].text) : (struct ip){0};
    return ip_is_loopback(own.text) ? (struct ip){0} : own;
}

/* An etcd that this node calls on loopback knows by which addresses others call it. */
static struct ip route_to_members(struct office *office, struct arena *arena)
{
    json_t *reply =
        etcd_call(&office->etcd, "cluster/member/list", json_object(), &(struct error){0});
    const json_t *members = json_object_get(reply, "members");
    struct ip own = {0};
    for (size_t i = 0; i < json_array_size(members); i++) {
        const json_t *urls = json_object_get(json_array_get(members, i), "clientURLs");
        for (size_t j = 0; !*own.text && j < json_array_size(urls); j++)
            if (json_is_string(json_array_get(urls, j)))
                own = route_to(arena, json_string_value(json_array_get(urls, j)));
    }
    json_decref(reply);
    return own;
}

/* The others reach etcd too, so they can likely reach the address that routes to it. */
static void name_own_address(struct office *office, struct ballot *ballot)
{
    const struct rdzv_config *rdzv = office->rdzv;
    struct arena arena = {0};
    struct ip own = {0};
    for (int i = 0;
         !rdzv->address && !*own.text && !*office->etcd.cancelled && i < rdzv->etcd.endpoints.count;
         i++)
        own = route_to(&arena, rdzv->etcd.endpoints.items[i]);
    if (!rdzv->address && !*own.text)
        own = route_to_members(office, &arena);
    snprintf(ballot->host, sizeof ballot->host, "%s",
             rdzv->address ? rdzv->address
             : *own.text   ? own.text
                           : "127.0.0.1");
    arena_free(&arena);
}

/* Returns etcd's answer, or NULL if none came. */
static json_t *claim(struct office *office, struct candidacy candidacy, struct ballot *ballot)
{
    name_own_address(office, ballot);
    millis timeout = office->rdzv->node_timeout;
    ballot->authority_until = clock_now() + timeout;
    /* Whoever finds this key gone takes all leases for ended, the last holder's too. */
    millis length = clock_later(timeout, ballot->predecessor.record.node_timeout);
    if (!(office->lease = grant_lease(office, (length + 999) / 1000, &ballot->error)))
        return NULL;
    json_t *requests = read_both(office);
    json_array_append_new(
        requests, write_request(office->holder_key,
                                json_pack("{so ss si}", "node", etcd_number(office->identity),
                                          "host", ballot->host, "port", candidacy.port),
                                office->lease));
    json_t *reply = transact(office, ballot->revision, requests, &ballot->error);
    /* The record is read again, since a whole term of office may have come and gone meanwhile. */
    if (reply && !office_read(office, reply, candidacy, ballot) && succeeded(reply)) {
        ballot->result = BALLOT_WON;
        office->revision = etcd_get_number(json_object_get(reply, "header"), "revision");
    }
    return reply;
}

void office_campaign(struct office *office, struct candidacy candidacy, struct ballot *ballot)
{
    *ballot = (struct ballot){0};
    office->revision = 0;
    error_set(&ballot->error, ERROR_TIMED_OUT, "the election in etcd is not decided");
    json_t *reply = etcd_call(&office->etcd, "kv/txn",
                              json_pack("{so}", "success", read_both(office)), &ballot->error);
    if (reply && !office_read(office, reply, candidacy, ballot)) {
        json_decref(reply);
        reply = claim(office, candidacy, ballot);
    }
    if (!reply && ballot->error.kind == ERROR_INVALID) {
        ballot->result = BALLOT_HOPELESS;
        ballot->decision = (struct decision){OUTCOME_REFUSED, STATUS_USAGE};
    }
    json_decref(reply);
}

static enum tenure tenure_after(json_t *reply)
{
    enum tenure tenure = !reply ? TENURE_UNKNOWN : succeeded(reply) ? TENURE_HELD : TENURE_LOST;
    json_decref(reply);
    return tenure;
}

enum tenure office_renew(struct office *office, struct error *error)
{
    json_t *reply = etcd_call(&office->etcd, "lease/keepalive",
                              json_pack("{so}", "ID", etcd_number(office->lease)), error);
    bool answered = reply != NULL;
    bool alive = etcd_get_number(json_object_get(reply, "result"), "TTL") > 0;
    json_decref(reply);
    if (!alive)
        return answered ? TENURE_LOST : TENURE_UNKNOWN;
    /* A member that is cut off from the rest may still renew a lease, but cannot answer this. */
    return tenure_after(transact(office, office->revision,
                                 json_pack("[o]", read_request(office->holder_key)), error));
}

enum tenure office_record(struct office *office, const struct last_generation *history,
                          struct error *error)
{
    json_t *record = json_pack("{si si si sI}", "generation", history->generation, "nodes",
                               history->nodes, "host_rank", history->host_rank, "node_timeout",
                               (json_int_t)history->node_timeout);
    return tenure_after(transact(office, office->revision,
                                 json_pack("[o]", write_request(office->record_key, record, 0)),
                                 error));
}

void office_resign(struct office *office, struct decision decision, bool idle)
{
    struct error error;
    json_t *requests =
        idle ? json_pack("[{s{so}}]", "request_delete_range", "key", etcd_bytes(office->holder_key))
             : json_array();
    int64_t lease = decision.outcome ? grant_lease(office, ENDING_KEPT_FOR, &error) : 0;
    if (lease)
        json_array_append_new(
            requests,
            write_request(office->record_key, json_pack("{si}", "status", decision.status), lease));
    json_decref(transact(office, office->revision, requests, &error));
}
