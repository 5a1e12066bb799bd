#include "rendezvous/etcd/leader_lease.h"

#include "base/json.h"
#include "base/net/lookup.h"

#include <stdio.h>
#include <string.h>

enum {
    FORMAT_VERSION = 1,
    /* For so long, nodes that were cut off can learn how the job ended. */
    STATUS_TTL_SECONDS = 3600,
    LOOKUP_TIMEOUT = 2000,
};

static json_t *get_request(const char *key)
{
    return json_pack("{s{so}}", "request_range", "key", etcd_bytes(key));
}

static json_t *get_both_keys(const struct leader_lease *lease)
{
    return json_pack("[oo]", get_request(lease->leader_key), get_request(lease->record_key));
}

static json_t *put_request(const char *key, json_t *value, int64_t lease_id)
{
    struct arena arena = {0};
    json_object_set_new(value, "version", json_integer(FORMAT_VERSION));
    json_t *request =
        json_pack("{s{so so so}}", "request_put", "key", etcd_bytes(key), "value",
                  etcd_bytes(json_finish(value, &arena)), "lease", etcd_number(lease_id));
    arena_free(&arena);
    return request;
}

/* Carries out `requests` if the leader key is still at `revision`, and else reads both keys. */
static json_t *transact(struct leader_lease *lease, int64_t revision, json_t *requests,
                        struct error *error)
{
    return etcd_call(&lease->etcd, "kv/txn",
                     json_pack("{s[{so ss ss so}] so so}", "compare", "key",
                               etcd_bytes(lease->leader_key), "target", "MOD", "result", "EQUAL",
                               "mod_revision", etcd_number(revision), "success", requests,
                               "failure", get_both_keys(lease)),
                     error);
}

static bool succeeded(const json_t *reply)
{
    return json_is_true(json_object_get(reply, "succeeded"));
}

/* Returns its id, or 0. */
static int64_t grant_lease(struct etcd *etcd, int64_t seconds, struct error *error)
{
    json_t *reply =
        etcd_call(etcd, "lease/grant", json_pack("{so}", "TTL", etcd_number(seconds)), error);
    int64_t id = etcd_get_number(reply, "ID");
    json_decref(reply);
    return id;
}

/* Reading the keys */

static void give_up(struct campaign_result *result, enum outcome outcome, int status)
{
    result->kind = CAMPAIGN_GIVE_UP;
    result->decision = (struct decision){outcome, status};
}

static bool check_version(struct etcd_entry entry, const char *key, struct campaign_result *result)
{
    int version = json_get_int(entry.value, "version");
    if (entry.revision == 0 || version == FORMAT_VERSION)
        return true;
    give_up(result, OUTCOME_REFUSED, STATUS_USAGE);
    return fail_invalid(
        &result->error,
        "etcd's key %s is in format version %d, and this Longboat reads version %d; upgrade "
        "it, or choose another job id",
        key, version, FORMAT_VERSION);
}

static int get_clamped(const json_t *object, const char *key, int min, int max)
{
    json_int_t number = json_integer_value(json_object_get(object, key));
    if (number < min)
        return min;
    return number > max ? max : (int)number;
}

static void read_record(const json_t *record, struct coordinator_setup *setup)
{
    setup->has_record = json_is_integer(json_object_get(record, "generation"));
    setup->record = NO_LAST_GENERATION;
    setup->record.generation = get_clamped(record, "generation", 0, MAX_GENERATION - 1);
    setup->record.nodes = get_clamped(record, "nodes", 1, MAX_NODES);
    setup->record.host_rank = get_clamped(record, "host_rank", -1, setup->record.nodes - 1);
    setup->record.node_timeout = get_clamped(record, "node_timeout", 0, INT_MAX);
}

/* Returns whether the job has ended. */
static bool read_job_end(struct etcd_entry record, millis searching_for,
                         struct campaign_result *result)
{
    if (record.revision == 0 && searching_for >= (millis)STATUS_TTL_SECONDS * 1000) {
        give_up(result, OUTCOME_TIMED_OUT, STATUS_TIMED_OUT);
        error_set(&result->error, ERROR_TIMED_OUT,
                  "etcd no longer knows the job, which has probably ended while this node was out "
                  "of touch for over an hour");
        return true;
    }
    if (!json_is_integer(json_object_get(record.value, "status")))
        return false;
    int status = get_clamped(record.value, "status", 0, MAX_EXIT_STATUS);
    give_up(result, status ? OUTCOME_FAILED : OUTCOME_SUCCEEDED, status);
    error_set(&result->error, ERROR_FAILED,
              "the job ended with status %d while this node was out of touch", status);
    return true;
}

static bool decide_campaign(const struct leader_lease *lease, struct etcd_entry leader,
                            struct etcd_entry record, struct campaign_request request,
                            struct campaign_result *result)
{
    if (!check_version(leader, lease->leader_key, result) ||
        !check_version(record, lease->record_key, result))
        return true;
    if (result->predecessor.host_is_dead)
        return request.knows_generation && read_job_end(record, request.searching_for, result);
    if (etcd_get_number(leader.value, "node") == lease->identity)
        return false;
    const char *host = json_get_text(leader.value, "host");
    result->kind = CAMPAIGN_LOST;
    result->port = get_clamped(leader.value, "port", 1, MAX_PORT);
    snprintf(result->host, sizeof result->host, "%s", host_is_valid_or_ipv6(host) ? host : "");
    return true;
}

bool leader_lease_read(const struct leader_lease *lease, const json_t *reply,
                       struct campaign_request request, struct campaign_result *result)
{
    struct etcd_entry leader = etcd_entry_in(reply, 0);
    struct etcd_entry record = etcd_entry_in(reply, 1);
    result->revision = leader.revision;
    /* A leader grants no lease beyond its own, and removes its key only when nothing runs. */
    result->predecessor = (struct coordinator_setup){
        .elected = true,
        .host_is_dead = leader.revision == 0 || leader.revision == request.dead_revision,
        .leases_expired = leader.revision == 0};
    read_record(record.value, &result->predecessor);
    bool is_decided = decide_campaign(lease, leader, record, request, result);
    json_decref(leader.value);
    json_decref(record.value);
    return is_decided;
}

/* Choosing the address to publish */

/* This machine's address on the route to `url`. Empty if other machines could not use it. */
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
static struct ip route_to_etcd_members(struct etcd *etcd, struct arena *arena)
{
    json_t *reply = etcd_call(etcd, "cluster/member/list", json_object(), &(struct error){0});
    const json_t *members = json_object_get(reply, "members");
    struct ip own = {0};
    for (size_t i = 0; i < json_array_size(members); i++) {
        struct strlist urls = json_get_texts(arena, json_array_get(members, i), "clientURLs");
        for (int j = 0; !*own.text && j < urls.count; j++)
            own = route_to(arena, urls.items[j]);
    }
    json_decref(reply);
    return own;
}

/* The other nodes reach etcd too, so they can likely reach the address that routes to it. */
static struct ip route_to_etcd(struct etcd *etcd)
{
    const struct strlist *endpoints = &etcd->config->endpoints;
    struct arena arena = {0};
    struct ip own = {0};
    for (int i = 0; !*own.text && !*etcd->cancelled && i < endpoints->count; i++)
        own = route_to(&arena, endpoints->items[i]);
    if (!*own.text)
        own = route_to_etcd_members(etcd, &arena);
    arena_free(&arena);
    return *own.text ? own : (struct ip){"127.0.0.1"};
}

/* Winning the leader key, and keeping it */

/* Returns false if etcd did not answer. */
static bool claim(struct leader_lease *lease, struct campaign_request request,
                  struct campaign_result *result)
{
    const struct rdzv_config *rdzv = lease->rdzv;
    struct ip own = rdzv->address ? (struct ip){0} : route_to_etcd(&lease->etcd);
    snprintf(result->host, sizeof result->host, "%s", rdzv->address ? rdzv->address : own.text);
    result->lease_end = clock_now() + rdzv->node_timeout;
    /* Whoever finds this key gone takes all leases for ended, those of the last leader too. */
    millis length = clock_later(rdzv->node_timeout, result->predecessor.record.node_timeout);
    lease->id = grant_lease(&lease->etcd, (length + 999) / 1000, &result->error);
    if (!lease->id)
        return false;
    json_t *leader = json_pack("{so ss si}", "node", etcd_number(lease->identity), "host",
                               result->host, "port", request.port);
    json_t *requests = get_both_keys(lease);
    json_array_append_new(requests, put_request(lease->leader_key, leader, lease->id));
    json_t *reply = transact(lease, result->revision, requests, &result->error);
    if (!reply)
        return false;
    /* The record is read again, since another leader may have come and gone meanwhile. */
    if (!leader_lease_read(lease, reply, request, result) && succeeded(reply)) {
        result->kind = CAMPAIGN_WON;
        lease->revision = etcd_get_number(json_object_get(reply, "header"), "revision");
    }
    json_decref(reply);
    return true;
}

void leader_lease_campaign(struct leader_lease *lease, struct campaign_request request,
                           struct campaign_result *result)
{
    *result = (struct campaign_result){0};
    lease->revision = 0;
    error_set(&result->error, ERROR_UNAVAILABLE, "the election in etcd is not decided");
    json_t *reply = etcd_call(&lease->etcd, "kv/txn",
                              json_pack("{so}", "success", get_both_keys(lease)), &result->error);
    bool has_answered = reply != NULL;
    if (reply && !leader_lease_read(lease, reply, request, result))
        has_answered = claim(lease, request, result);
    if (!has_answered && result->error.kind != ERROR_UNAVAILABLE)
        give_up(result, OUTCOME_REFUSED, STATUS_USAGE);
    json_decref(reply);
}

static enum leadership transact_as_leader(struct leader_lease *lease, json_t *requests,
                                          struct error *error)
{
    json_t *reply = transact(lease, lease->revision, requests, error);
    if (!reply)
        return LEADERSHIP_UNKNOWN;
    bool is_held = succeeded(reply);
    json_decref(reply);
    return is_held ? LEADERSHIP_HELD : LEADERSHIP_LOST;
}

enum leadership leader_lease_renew(struct leader_lease *lease, struct error *error)
{
    json_t *reply = etcd_call(&lease->etcd, "lease/keepalive",
                              json_pack("{so}", "ID", etcd_number(lease->id)), error);
    if (!reply)
        return LEADERSHIP_UNKNOWN;
    bool is_alive = etcd_get_number(json_object_get(reply, "result"), "TTL") > 0;
    json_decref(reply);
    if (!is_alive)
        return LEADERSHIP_LOST;
    /* An etcd member that is cut off may still renew a lease, but cannot answer this. */
    return transact_as_leader(lease, json_pack("[o]", get_request(lease->leader_key)), error);
}

enum leadership leader_lease_record(struct leader_lease *lease,
                                    const struct last_generation *generation, struct error *error)
{
    json_t *record = json_pack("{si si si sI}", "generation", generation->generation, "nodes",
                               generation->nodes, "host_rank", generation->host_rank,
                               "node_timeout", (json_int_t)generation->node_timeout);
    return transact_as_leader(lease, json_pack("[o]", put_request(lease->record_key, record, 0)),
                              error);
}

void leader_lease_resign(struct leader_lease *lease, struct decision decision, bool is_idle)
{
    struct error error;
    json_t *requests = json_array();
    if (is_idle)
        json_array_append_new(requests, json_pack("{s{so}}", "request_delete_range", "key",
                                                  etcd_bytes(lease->leader_key)));
    int64_t id = decision.outcome ? grant_lease(&lease->etcd, STATUS_TTL_SECONDS, &error) : 0;
    if (id)
        json_array_append_new(
            requests,
            put_request(lease->record_key, json_pack("{si}", "status", decision.status), id));
    transact_as_leader(lease, requests, &error);
}
