#include "rendezvous/message.h"

#include "base/net/connection.h"

#include <endian.h>
#include <signal.h>
#include <string.h>

#define MAX_TIME ((int64_t)1 << 50)

enum {
    SHORT_TEXT = 300,
    LONG_TEXT = 1000,
    MAX_PORT_LIST = MAX_WORKERS * 6,
    MAX_TESTIMONY = MAX_FRAME_TO_COORDINATOR - 4096,
    MAX_TO_NODE = MAX_FRAME_TO_NODE - 4096,
};

/* One description of each message serves both ways, so that the two cannot drift apart. */
struct codec {
    struct buffer *out; /* or NULL, to read `in` */
    struct frame in;
    bool failed;
};

static const char *take(struct codec *codec, size_t length)
{
    const char *start = codec->in.data;
    codec->failed |= length > codec->in.length;
    if (codec->failed)
        return NULL;
    codec->in = (struct frame){start + length, codec->in.length - length};
    return start;
}

static void wide(struct codec *codec, int64_t *value, int64_t min, int64_t max)
{
    uint64_t bytes = htobe64((uint64_t)*value);
    if (codec->out) {
        buffer_append(codec->out, &bytes, sizeof bytes);
        return;
    }
    const char *start = take(codec, sizeof bytes);
    if (start)
        memcpy(&bytes, start, sizeof bytes);
    *value = (int64_t)be64toh(bytes);
    codec->failed |= *value < min || *value > max;
}

static void number(struct codec *codec, int *value, int min, int max)
{
    int64_t widened = *value;
    wide(codec, &widened, min, max);
    *value = codec->failed ? 0 : (int)widened;
}

static void flag(struct codec *codec, bool *value)
{
    int bit = *value;
    number(codec, &bit, 0, 1);
    *value = bit;
}

static void duration(struct codec *codec, millis *value)
{
    wide(codec, value, 0, MAX_TIME);
}

static bool is_control(char byte)
{
    return (unsigned char)byte < ' ';
}

static void write_text(struct buffer *out, const char *value, size_t longest)
{
    size_t start = out->length;
    buffer_append(out, value, strnlen(value, longest));
    for (size_t i = start; i < out->length; i++)
        if (is_control(out->data[i]))
            out->data[i] = '?';
    buffer_append(out, "", 1);
}

static void text(struct codec *codec, const char **value, size_t longest)
{
    if (codec->out) {
        write_text(codec->out, *value ? *value : "", longest);
        return;
    }
    size_t length = 0;
    while (length < codec->in.length && !is_control(codec->in.data[length]))
        length++;
    *value = take(codec, length + 1);
    codec->failed = codec->failed || length > longest || (*value)[length] != '\0';
}

static void counts(struct codec *codec, struct role_counts *value, int max)
{
    for (int role = 0; role < ROLE_COUNT; role++)
        number(codec, &value->of[role], 0, max);
    codec->failed |= role_first_rank(value, ROLE_COUNT) > max;
}

static void terms(struct codec *codec, struct job_config *value)
{
    text(codec, &value->job_id, SHORT_TEXT);
    text(codec, &value->dialect, SHORT_TEXT);
    text(codec, &value->scope, SHORT_TEXT);
    number(codec, &value->min_nodes, 1, MAX_NODES);
    number(codec, &value->max_nodes, value->min_nodes, MAX_NODES);
    text(codec, &value->node_names, LONG_TEXT);
    flag(codec, &value->sort_by_address);
    flag(codec, &value->replaceable);
    duration(codec, &value->node_timeout);
    duration(codec, &value->last_call);
    number(codec, &value->restarts.max_restarts, 0, MAX_RESTARTS);
    duration(codec, &value->restarts.backoff);
    text(codec, &value->restarts.fatal_statuses, LONG_TEXT);
    number(codec, &value->restarts.rerun_status, 0, MAX_EXIT_STATUS);
    number(codec, &value->restarts.failure_status, 0, MAX_EXIT_STATUS);
    duration(codec, &value->restarts.steady_after);
    number(codec, &value->max_node_failures, 0, MAX_RESTARTS);
}

static void history(struct codec *codec, struct last_generation *value)
{
    number(codec, &value->generation, -1, LAST_GENERATION);
    number(codec, &value->restarts, 0, MAX_RESTARTS);
    number(codec, &value->nodes, 0, MAX_NODES);
    number(codec, &value->node_rank, -1, value->nodes - 1);
    number(codec, &value->host_rank, -1, value->nodes - 1);
    flag(codec, &value->running);
    duration(codec, &value->node_timeout);
    flag(codec, &value->etcd_failed);
}

static void hello(struct codec *codec, struct hello *value)
{
    terms(codec, &value->terms);
    history(codec, &value->history);
    wide(codec, &value->identity, INT64_MIN, INT64_MAX);
    flag(codec, &value->returning);
    text(codec, &value->host, SHORT_TEXT);
    text(codec, &value->address, SHORT_TEXT);
    flag(codec, &value->address_is_given);
    number(codec, &value->beacon_port, 0, MAX_PORT);
    counts(codec, &value->counts, MAX_WORKERS);
    number(codec, &value->rank, -1, value->terms.max_nodes - 1);
    flag(codec, &value->needs_node_list);
    duration(codec, &value->patience);
}

static void placement(struct codec *codec, struct placement *value)
{
    number(codec, &value->generation, 0, LAST_GENERATION);
    number(codec, &value->restarts, 0, MAX_RESTARTS);
    number(codec, &value->max_restarts, 0, MAX_RESTARTS);
    number(codec, &value->nodes, 1, MAX_NODES);
    number(codec, &value->node_rank, 0, value->nodes - 1);
    number(codec, &value->trainer_nodes, 0, value->nodes);
    number(codec, &value->trainer_node_rank, 0, value->trainer_nodes);
    counts(codec, &value->totals, MAX_RANKS);
    counts(codec, &value->before, MAX_RANKS);
    text(codec, &value->address, SHORT_TEXT);
    text(codec, &value->store, SHORT_TEXT);
    text(codec, &value->barrier, SHORT_TEXT);
    text(codec, &value->node_list, MAX_TO_NODE);
}

static void decision(struct codec *codec, struct decision *value)
{
    int outcome = (int)value->outcome;
    number(codec, &outcome, 0, OUTCOME_COUNT - 1);
    value->outcome = (enum outcome)outcome;
    number(codec, &value->status, 0, MAX_EXIT_STATUS);
    number(codec, &value->restarts, 0, MAX_RESTARTS);
    text(codec, &value->findings, MAX_TO_NODE);
}

static void resume_note(struct codec *codec, struct resume_note *value)
{
    wide(codec, &value->job, INT64_MIN, INT64_MAX);
    wide(codec, &value->run, INT64_MIN, INT64_MAX);
    wide(codec, &value->serial, 0, INT64_MAX);
    text(codec, &value->state, MAX_RESUME_NOTE);
}

static void stop_cause(struct codec *codec, enum stop_cause *value)
{
    int cause = (int)*value;
    number(codec, &cause, 0, STOP_CAUSES - 1);
    *value = (enum stop_cause)cause;
}

static void node_report(struct codec *codec, struct node_report *value)
{
    number(codec, &value->claim, 0, CAUSE_NONE);
    number(codec, &value->status, 0, MAX_EXIT_STATUS);
    text(codec, &value->findings, MAX_TESTIMONY);
    text(codec, &value->lost_save, LONG_TEXT);
    flag(codec, &value->needs_lost_save);
    flag(codec, &value->servers_lived);
}

static void body(struct codec *codec, struct message *message)
{
    switch (message->kind) {
    case MESSAGE_HELLO:
        hello(codec, &message->hello);
        break;
    case MESSAGE_READY:
        number(codec, &message->offer.store_port, 0, MAX_PORT);
        number(codec, &message->offer.barrier_port, 0, MAX_PORT);
        text(codec, &message->offer.ports, MAX_PORT_LIST);
        resume_note(codec, &message->offer.resume);
        break;
    case MESSAGE_CHECKED:
        text(codec, &message->blocked, SHORT_TEXT);
        break;
    case MESSAGE_ENDED:
        node_report(codec, &message->node_report);
        break;
    case MESSAGE_PROGRESS:
        flag(codec, &message->needs_coordinator);
        break;
    case MESSAGE_LEASE:
        duration(codec, &message->lease.length);
        duration(codec, &message->lease.node_timeout);
        flag(codec, &message->lease.hosted);
        flag(codec, &message->lease.replaceable);
        number(codec, &message->lease.max_restarts, 0, MAX_RESTARTS);
        break;
    case MESSAGE_SPARE:
        history(codec, &message->history);
        break;
    case MESSAGE_PLAN:
        placement(codec, &message->placement);
        number(codec, &message->host_rank, -1, message->placement.nodes - 1);
        text(codec, &message->neighbour, SHORT_TEXT);
        resume_note(codec, &message->resume);
        break;
    case MESSAGE_TABLES:
        resume_note(codec, &message->resume);
        number(codec, &message->trainer, 0, MAX_RANKS);
        break;
    case MESSAGE_HUNG:
    case MESSAGE_MODULES:
    case MESSAGE_QUERY:
    case MESSAGE_QUERY_REPLY:
    case MESSAGE_DONE:
        text(codec, &message->document, MAX_TESTIMONY);
        break;
    case MESSAGE_STOP:
        decision(codec, &message->decision);
        stop_cause(codec, &message->stop_cause);
        break;
    case MESSAGE_LEAVING:
    case MESSAGE_RESTART:
    case MESSAGE_END:
        decision(codec, &message->decision);
        break;
    default:
        break;
    }
}

static void transcribe(struct codec *codec, struct message *message)
{
    int kind = (int)message->kind;
    number(codec, &kind, MESSAGE_HELLO, MESSAGE_KINDS - 1);
    message->kind = codec->failed ? MESSAGE_KINDS : (enum message_kind)kind;
    number(codec, &message->generation, -1, LAST_GENERATION);
    number(codec, &message->value, 0, NSIG - 1);
    duration(codec, &message->stamp);
    text(codec, &message->text, LONG_TEXT);
    body(codec, message);
}

void message_encode(const struct message *message, struct buffer *bytes)
{
    struct message copy = *message;
    transcribe(&(struct codec){.out = bytes}, &copy);
}

bool message_decode(struct frame frame, struct message *message)
{
    struct codec codec = {.in = frame};
    memset(message, 0, sizeof *message);
    transcribe(&codec, message);
    /* What follows is left for later releases to add to. */
    return !codec.failed;
}

void message_send(struct connection *connection, const struct message *message)
{
    struct buffer bytes = {0};
    message_encode(message, &bytes);
    connection_send(connection, (struct frame){bytes.data, bytes.length});
    buffer_free(&bytes);
}
