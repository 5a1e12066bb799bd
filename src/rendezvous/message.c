#include "rendezvous/message.h"

#include "base/net/connection.h"
#include "base/text.h"

#include <endian.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#define MAX_DURATION ((int64_t)1 << 50)

enum {
    SHORT_TEXT_BYTES = 300,
    LONG_TEXT_BYTES = 1000,
    MAX_PORT_LIST_BYTES = MAX_WORKERS * 6,
    MAX_TEXT_TO_COORDINATOR = MAX_FRAME_TO_COORDINATOR - 4096,
    MAX_TEXT_TO_NODE = MAX_FRAME_TO_NODE - 4096,
};

/* Each code_*() function both encodes and decodes, so that the two cannot drift apart. */
struct message_codec {
    struct buffer *out; /* or NULL, to decode `in` */
    struct frame in;
    struct arena *arena;
    bool failed;
};

static const char *consume(struct message_codec *codec, size_t length)
{
    const char *start = codec->in.data;
    codec->failed |= length > codec->in.length;
    if (codec->failed)
        return NULL;
    codec->in = (struct frame){start + length, codec->in.length - length};
    return start;
}

static void code_int64(struct message_codec *codec, int64_t *value, int64_t min, int64_t max)
{
    uint64_t bytes = htobe64((uint64_t)*value);
    if (codec->out) {
        buffer_append(codec->out, &bytes, sizeof bytes);
        return;
    }
    const char *start = consume(codec, sizeof bytes);
    if (start)
        memcpy(&bytes, start, sizeof bytes);
    *value = (int64_t)be64toh(bytes);
    codec->failed |= *value < min || *value > max;
}

static void code_int(struct message_codec *codec, int *value, int min, int max)
{
    int64_t wide = *value;
    code_int64(codec, &wide, min, max);
    *value = codec->failed ? 0 : (int)wide;
}

/* For enums and booleans: returns the value, which is below `count`. */
static int code_choice(struct message_codec *codec, int value, int count)
{
    code_int(codec, &value, 0, count - 1);
    return value;
}

static void code_bool(struct message_codec *codec, bool *value)
{
    *value = code_choice(codec, *value, 2);
}

static void code_duration(struct message_codec *codec, millis *value)
{
    code_int64(codec, value, 0, MAX_DURATION);
}

static bool is_control(char byte)
{
    return (unsigned char)byte < ' ';
}

static void code_text(struct message_codec *codec, const char **value, size_t max_length)
{
    if (codec->out) {
        size_t length = *value ? strnlen(*value, max_length) : 0;
        char *copy = buffer_extend(codec->out, length + 1);
        for (size_t i = 0; i < length; i++)
            copy[i] = (char)(is_control((*value)[i]) ? '?' : (*value)[i]);
        copy[length] = '\0';
        return;
    }
    size_t length = 0;
    while (length < codec->in.length && !is_control(codec->in.data[length]))
        length++;
    *value = consume(codec, length + 1);
    codec->failed = codec->failed || length > max_length || (*value)[length] != '\0';
}

/* NULL for an empty text, and for one that is not JSON. */
static json_t *decode_json(struct message_codec *codec, size_t max_length)
{
    const char *text = NULL;
    code_text(codec, &text, max_length);
    return codec->failed || !*text ? NULL : json_loads(text, 0, NULL);
}

static void code_failure(struct message_codec *codec, const struct failure **value,
                         size_t max_length)
{
    if (codec->out) {
        const char *text = *value ? json_finish(failure_to_json(*value), codec->arena) : NULL;
        code_text(codec, &text, max_length);
        return;
    }
    json_t *json = decode_json(codec, max_length);
    if (!json)
        return;
    struct failure *failure = arena_alloc(codec->arena, 1, sizeof *failure);
    failure_from_json(codec->arena, json, failure);
    json_decref(json);
    *value = failure;
}

/* JSON that was cut short would read as a success, so what the job can do without goes first. */
static const char *node_failure_text(struct arena *arena, struct node_failure node)
{
    const char *text = json_finish(node_failure_to_json(&node), arena);
    if (strlen(text) <= MAX_TEXT_TO_COORDINATOR)
        return text;
    node.candidate_count = node.failure.error_count = 0;
    return json_finish(node_failure_to_json(&node), arena);
}

static void code_node_failure(struct message_codec *codec, const struct node_failure **value)
{
    if (!code_choice(codec, *value != NULL, 2))
        return;
    if (codec->out) {
        const char *text = *value ? node_failure_text(codec->arena, **value) : NULL;
        code_text(codec, &text, MAX_TEXT_TO_COORDINATOR);
        return;
    }
    json_t *json = decode_json(codec, MAX_TEXT_TO_COORDINATOR);
    struct node_failure *node = arena_alloc(codec->arena, 1, sizeof *node);
    node_failure_from_json(codec->arena, json, node);
    codec->failed |= !json;
    json_decref(json);
    *value = node;
}

static void code_role_counts(struct message_codec *codec, struct role_counts *value, int max)
{
    for (int role = 0; role < ROLE_COUNT; role++)
        code_int(codec, &value->of[role], 0, max);
    codec->failed |= role_first_rank(value, ROLE_COUNT) > max;
}

static void code_recent_restarts(struct message_codec *codec, struct recent_restarts *value)
{
    code_int(codec, &value->count, 0, MAX_RESTART_GROUPS);
    for (int i = 0; i < value->count; i++) {
        code_int(codec, &value->groups[i].restarts, 1, MAX_RESTARTS);
        code_duration(codec, &value->groups[i].until);
    }
}

static void code_early_error(struct message_codec *codec, struct early_error *value)
{
    code_int(codec, &value->status, 0, MAX_EXIT_STATUS);
    if (!value->status)
        return;
    const char *text = value->text;
    code_text(codec, &text, sizeof value->text - 1);
    if (!codec->out && !codec->failed)
        memcpy(value->text, text, strlen(text) + 1);
    code_int(codec, &value->rank, 0, INT_MAX);
    code_int(codec, &value->local_rank, 0, MAX_WORKERS);
    code_int(codec, &value->node_rank, 0, MAX_NODES);
    code_int(codec, &value->pid, 0, INT_MAX);
}

static void code_job_config(struct message_codec *codec, struct job_config *value)
{
    code_text(codec, &value->job_id, SHORT_TEXT_BYTES);
    code_text(codec, &value->dialect, SHORT_TEXT_BYTES);
    code_text(codec, &value->scope, SHORT_TEXT_BYTES);
    code_int(codec, &value->min_nodes, 1, MAX_NODES);
    code_int(codec, &value->max_nodes, value->min_nodes, MAX_NODES);
    code_text(codec, &value->node_sizes, LONG_TEXT_BYTES);
    code_text(codec, &value->node_names, LONG_TEXT_BYTES);
    code_bool(codec, &value->sort_by_address);
    code_bool(codec, &value->sort_by_name);
    code_bool(codec, &value->replaceable);
    code_duration(codec, &value->node_timeout);
    code_duration(codec, &value->last_call);
    code_int(codec, &value->restarts.max_restarts, 0, MAX_RESTARTS);
    code_duration(codec, &value->restarts.window);
    code_bool(codec, &value->restarts.always);
    code_duration(codec, &value->restarts.backoff);
    code_text(codec, &value->restarts.fatal_statuses, LONG_TEXT_BYTES);
    code_int(codec, &value->restarts.rerun_status, 0, MAX_EXIT_STATUS);
    code_int(codec, &value->restarts.failure_status, 0, MAX_EXIT_STATUS);
    code_duration(codec, &value->restarts.steady_after);
    code_int(codec, &value->max_node_failures, 0, MAX_RESTARTS);
}

static void code_last_generation(struct message_codec *codec, struct last_generation *value)
{
    code_int(codec, &value->generation, -1, MAX_GENERATION);
    code_int(codec, &value->restarts, 0, MAX_RESTARTS);
    code_int(codec, &value->nodes, 0, MAX_NODES);
    code_int(codec, &value->node_rank, -1, value->nodes - 1);
    code_int(codec, &value->host_rank, -1, value->nodes - 1);
    code_bool(codec, &value->running);
    code_duration(codec, &value->node_timeout);
    code_bool(codec, &value->etcd_failed);
}

static void code_hello(struct message_codec *codec, struct hello *value)
{
    code_job_config(codec, &value->config);
    code_last_generation(codec, &value->last);
    code_recent_restarts(codec, &value->recent);
    code_int64(codec, &value->identity, INT64_MIN, INT64_MAX);
    code_bool(codec, &value->is_reconnect);
    code_text(codec, &value->host, SHORT_TEXT_BYTES);
    code_text(codec, &value->address, SHORT_TEXT_BYTES);
    code_bool(codec, &value->address_is_given);
    code_text(codec, &value->devices, SHORT_TEXT_BYTES);
    code_int(codec, &value->liveness_port, 0, MAX_PORT);
    code_role_counts(codec, &value->counts, MAX_WORKERS);
    code_int(codec, &value->rank, -1, value->config.max_nodes - 1);
    code_bool(codec, &value->needs_node_list);
    code_bool(codec, &value->runs_events);
    code_duration(codec, &value->join_timeout);
    code_duration(codec, &value->rejoin_timeout);
}

static void code_lease(struct message_codec *codec, struct lease *value)
{
    code_duration(codec, &value->length);
    code_duration(codec, &value->node_timeout);
    code_bool(codec, &value->hosted);
    code_bool(codec, &value->replaceable);
    code_int(codec, &value->max_restarts, 0, MAX_RESTARTS);
    code_duration(codec, &value->restart_window);
}

static void code_placement(struct message_codec *codec, struct placement *value)
{
    code_int(codec, &value->generation, 0, MAX_GENERATION);
    code_int(codec, &value->restarts, 0, MAX_RESTARTS);
    code_int(codec, &value->max_restarts, 0, MAX_RESTARTS);
    code_int(codec, &value->nodes, 1, MAX_NODES);
    code_int(codec, &value->node_rank, 0, value->nodes - 1);
    code_int(codec, &value->trainer_nodes, 0, value->nodes);
    code_int(codec, &value->trainer_node_rank, 0, value->trainer_nodes);
    code_role_counts(codec, &value->totals, MAX_RANKS);
    code_role_counts(codec, &value->before, MAX_RANKS);
    code_text(codec, &value->address, SHORT_TEXT_BYTES);
    code_text(codec, &value->store, SHORT_TEXT_BYTES);
    code_text(codec, &value->barrier, SHORT_TEXT_BYTES);
    code_text(codec, &value->node_list, MAX_TEXT_TO_NODE);
}

static void code_decision(struct message_codec *codec, struct decision *value)
{
    value->outcome = (enum outcome)code_choice(codec, (int)value->outcome, OUTCOME_COUNT);
    code_int(codec, &value->status, 0, MAX_EXIT_STATUS);
    code_int(codec, &value->restarts, 0, MAX_RESTARTS);
    code_failure(codec, &value->failure, MAX_TEXT_TO_NODE);
}

static void code_resume_info(struct message_codec *codec, struct resume_info *value)
{
    code_int64(codec, &value->job, INT64_MIN, INT64_MAX);
    code_int64(codec, &value->run, INT64_MIN, INT64_MAX);
    code_int64(codec, &value->run_id, INT64_MIN, INT64_MAX);
    code_int64(codec, &value->serial, 0, INT64_MAX);
    code_text(codec, &value->state, MAX_RESUME_STATE_BYTES);
}

static void code_node_report(struct message_codec *codec, struct node_report *value)
{
    code_node_failure(codec, &value->failure);
    code_int(codec, &value->server_restarts, 0, MAX_RESTARTS);
    code_recent_restarts(codec, &value->recent_server_restarts);
    code_bool(codec, &value->early.is_ruled_out);
    code_bool(codec, &value->early.may_have_progressed);
    code_early_error(codec, &value->early.error);
    code_role_counts(codec, &value->early.workers, MAX_WORKERS);
    code_bool(codec, &value->holds_state);
    code_text(codec, &value->lost_save, LONG_TEXT_BYTES);
    code_bool(codec, &value->needs_lost_save);
    code_bool(codec, &value->last_saves_begun);
}

static void code_reserved_ports(struct message_codec *codec, struct reserved_ports *value)
{
    code_int(codec, &value->store_port, 0, MAX_PORT);
    code_int(codec, &value->barrier_port, 0, MAX_PORT);
    code_text(codec, &value->worker_ports, MAX_PORT_LIST_BYTES);
}

static void code_plan(struct message_codec *codec, struct message *plan)
{
    code_placement(codec, &plan->placement);
    code_int(codec, &plan->host_rank, -1, plan->placement.nodes - 1);
    code_text(codec, &plan->next_node, SHORT_TEXT_BYTES);
    code_resume_info(codec, &plan->resume);
    code_early_error(codec, &plan->last_error);
    code_bool(codec, &plan->has_run);
}

static void code_stop(struct message_codec *codec, struct message *stop)
{
    code_decision(codec, &stop->decision);
    stop->stop_cause = (enum stop_cause)code_choice(codec, (int)stop->stop_cause, STOP_CAUSE_COUNT);
}

static void code_body(struct message_codec *codec, struct message *message)
{
    switch (message->kind) {
    case MESSAGE_HELLO:
        code_hello(codec, &message->hello);
        break;
    case MESSAGE_LEASE:
        code_lease(codec, &message->lease);
        break;
    case MESSAGE_READY:
        code_reserved_ports(codec, &message->ports);
        code_resume_info(codec, &message->resume);
        break;
    case MESSAGE_SPARE:
        code_last_generation(codec, &message->last);
        code_resume_info(codec, &message->resume);
        break;
    case MESSAGE_PLAN:
        code_plan(codec, message);
        break;
    case MESSAGE_CHECKED:
        code_text(codec, &message->blocked, SHORT_TEXT_BYTES);
        break;
    case MESSAGE_PROGRESS:
        code_bool(codec, &message->needs_coordinator);
        break;
    case MESSAGE_TABLE_EVENT:
        code_resume_info(codec, &message->resume);
        code_int(codec, &message->trainer, 0, MAX_RANKS);
        break;
    case MESSAGE_STATE:
    case MESSAGE_MODULES:
    case MESSAGE_EVENT:
        code_text(codec, &message->payload, MAX_TEXT_TO_COORDINATOR);
        break;
    case MESSAGE_HUNG:
        code_failure(codec, &message->hang, MAX_TEXT_TO_COORDINATOR);
        codec->failed |= !message->hang;
        break;
    case MESSAGE_ENDED:
        code_node_report(codec, &message->node_report);
        break;
    case MESSAGE_STOP:
        code_stop(codec, message);
        break;
    case MESSAGE_LEAVING:
    case MESSAGE_RESTART:
    case MESSAGE_END:
    case MESSAGE_DECISION:
        code_decision(codec, &message->decision);
        break;
    case MESSAGE_QUERY:
    case MESSAGE_CONTROL:
    case MESSAGE_QUERY_REPLY:
    case MESSAGE_DONE:
        code_int64(codec, &message->request_id, 0, INT64_MAX);
        code_text(codec, &message->payload, MAX_TEXT_TO_COORDINATOR);
        break;
    default:
        break;
    }
}

static void code_message(struct message_codec *codec, struct message *message)
{
    int kind = (int)message->kind;
    code_int(codec, &kind, MESSAGE_HELLO, MESSAGE_KIND_COUNT - 1);
    message->kind = codec->failed ? MESSAGE_KIND_COUNT : (enum message_kind)kind;
    code_int(codec, &message->generation, -1, MAX_GENERATION);
    code_int(codec, &message->value, 0, NSIG - 1);
    code_text(codec, &message->text, LONG_TEXT_BYTES);
    if (kind == MESSAGE_HELLO || kind == MESSAGE_PING || kind == MESSAGE_LEASE)
        code_duration(codec, &message->sent_at);
    if (kind == MESSAGE_PLAN || kind == MESSAGE_SPARE || kind == MESSAGE_RESTART)
        code_recent_restarts(codec, &message->recent);
    code_body(codec, message);
}

void message_encode(const struct message *message, struct buffer *bytes)
{
    struct arena arena = {0};
    struct message copy = *message;
    code_message(&(struct message_codec){.out = bytes, .arena = &arena}, &copy);
    arena_free(&arena);
}

bool message_decode(struct frame frame, struct arena *arena, struct message *message)
{
    struct message_codec codec = {.in = frame, .arena = arena};
    memset(message, 0, sizeof *message);
    code_message(&codec, message);
    /* Any bytes that follow are left for later releases to add to. */
    return !codec.failed;
}

void message_send(struct connection *connection, const struct message *message)
{
    struct buffer bytes = {0};
    message_encode(message, &bytes);
    connection_send(connection, (struct frame){bytes.data, bytes.length});
    buffer_free(&bytes);
}

void resume_info_update(struct resume_info *kept, const struct resume_info *other)
{
    bool is_older = kept->state && (text_is_blank(other->state) || other->serial < kept->serial);
    if (!other->job || is_older)
        return;
    char *state = text_is_blank(other->state) ? NULL : xstrdup(other->state);
    free((char *)kept->state);
    *kept = *other;
    kept->state = state;
}

void resume_info_clear(struct resume_info *kept)
{
    free((char *)kept->state);
    *kept = (struct resume_info){0};
}
