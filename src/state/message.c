#include "state/message.h"

#include "base/files.h"
#include "base/net/unix_socket.h"
#include "state/image.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_HOLDINGS = 16 * MAX_STATE_NODES,
};

/* Most members of a message are zero, and those are left out. */
#define OPTIONAL(field, name, value, ...)                 \
    do {                                                  \
        if (!fields->writing || (value))                  \
            field(fields, name, &(value), ##__VA_ARGS__); \
    } while (0)

static int enum_field(struct fields *fields, const char *name, int value, int count)
{
    OPTIONAL(field_int, name, value, 0, count - 1);
    return value;
}

static void id_field(struct fields *fields, const char *name, struct snapshot_id *id)
{
    if (!fields->writing || id->run)
        snapshot_id_fields(field_object(fields, name), id);
}

static void holding_fields(struct fields *fields, struct holding *holding)
{
    id_field(fields, "id", &holding->id);
    OPTIONAL(field_int, "node", holding->node, REJECTED, MAX_STATE_NODES - 1);
    OPTIONAL(field_int, "world", holding->world_size, 0, MAX_WORLD_SIZE);
    OPTIONAL(field_int, "shared", holding->shared_parts, 0, holding->world_size);
    OPTIONAL(field_int, "first", holding->first_rank, 0, holding->world_size);
    OPTIONAL(field_int, "ranks", holding->ranks, 0, holding->world_size - holding->first_rank);
    OPTIONAL(field_bool, "is_confirmed", holding->is_confirmed);
}

static void holdings_field(struct fields *fields, struct holdings *list)
{
    if (fields->writing && list->count == 0)
        return;
    int count = field_list(fields, "holdings", list->count, MAX_HOLDINGS);
    for (int i = 0; i < count && fields_ok(fields); i++) {
        struct fields item = field_item(fields, "holdings", (size_t)i);
        holding_fields(&item, fields->writing ? &list->items[i]
                                              : ARRAY_ADD(fields->arena, list->items, list->count));
    }
}

static void snapshot_fields(struct fields *fields, struct state_message *message)
{
    struct part_id *part = &message->part;
    struct offer *offer = &message->offer;
    id_field(fields, "id", &message->id);
    part->kind = (enum part_kind)enum_field(fields, "part", (int)part->kind, PART_KIND_COUNT);
    OPTIONAL(field_int, "parts", part->count, 0, MAX_WORLD_SIZE);
    OPTIONAL(field_int, "index", part->index, 0, part->count - 1);
    offer->result =
        (enum offer_result)enum_field(fields, "result", (int)offer->result, OFFER_RESULT_COUNT);
    id_field(fields, "offered", &offer->id);
    OPTIONAL(field_int64, "next_step", offer->next_step, 0, INT64_MAX / 2);
    holdings_field(fields, &message->holdings);
}

static void memory_fields(struct fields *fields, struct state_message *message)
{
    OPTIONAL(field_uint64, "bytes", message->bytes[PART_SHARED], 2 * MAX_IMAGE_BYTES);
    OPTIONAL(field_uint64, "rank_bytes", message->bytes[PART_RANK], 2 * MAX_IMAGE_BYTES);
    OPTIONAL(field_uint64, "at", message->at, 2 * MAX_IMAGE_BYTES);
    OPTIONAL(field_int, "slot", message->slots[PART_SHARED], 0, INT32_MAX);
    OPTIONAL(field_int, "rank_slot", message->slots[PART_RANK], 0, INT32_MAX);
    field_text(fields, "live_slots", &message->live_slots);
}

static void session_fields(struct fields *fields, struct state_message *message)
{
    OPTIONAL(field_int, "generation", message->generation, 0, INT32_MAX);
    OPTIONAL(field_hex64, "identity", message->identity);
    OPTIONAL(field_int64, "run", message->run, 0, INT64_MAX / 8);
    OPTIONAL(field_hex64, "nonce", message->nonce);
    OPTIONAL(field_int, "keep", message->keep, 0, MAX_KEPT_SNAPSHOTS);
    OPTIONAL(field_int64, "save_interval", message->save_interval, 0, INT64_MAX / 4);
    OPTIONAL(field_int64, "save_in", message->save_in, 0, INT64_MAX / 4);
}

static void message_fields(struct fields *fields, struct state_message *message)
{
    message->kind =
        (enum state_message_kind)enum_field(fields, "kind", (int)message->kind, STATE_KIND_COUNT);
    OPTIONAL(field_hex64, "key", message->key);
    OPTIONAL(field_int, "node", message->node, 0, MAX_STATE_NODES - 1);
    OPTIONAL(field_int, "source", message->source, IN_DIRECTORY, MAX_STATE_NODES - 1);
    OPTIONAL(field_int64, "sent_at", message->sent_at, 0, INT64_MAX / 4);
    field_text(fields, "text", &message->text);
    field_text(fields, "dir", &message->dir);
    field_text(fields, "token", &message->token);
    if (!fields->writing || message->addresses.count)
        field_strings(fields, "addresses", &message->addresses);
    OPTIONAL(field_bool, "is_extra", message->is_extra);
    OPTIONAL(field_bool, "is_fatal", message->is_fatal);
    OPTIONAL(field_bool, "shares_directory", message->shares_directory);
    OPTIONAL(field_bool, "has_token", message->has_token);
    snapshot_fields(fields, message);
    memory_fields(fields, message);
    session_fields(fields, message);
}

const char *state_message_format(const struct state_message *message, struct arena *arena)
{
    struct fields fields = fields_write_json();
    struct state_message copy = *message;
    message_fields(&fields, &copy);
    return json_finish(fields.object, arena);
}

bool state_message_parse(struct state_message *message, struct arena *arena, const char *text,
                         size_t length)
{
    struct error error;
    *message = (struct state_message){0};
    json_t *json = json_loadb(text, length, 0, NULL);
    struct fields fields = fields_read_json(json, "a message", arena, &error);
    message_fields(&fields, message);
    bool ok = json_is_object(json) && fields_ok(&fields);
    json_decref(json);
    return ok;
}

bool state_message_send(int socket, const struct state_message *message, const int *fds, int count)
{
    struct arena arena = {0};
    const char *text = state_message_format(message, &arena);
    bool ok = unix_socket_send(socket, text, strlen(text), fds, count);
    arena_free(&arena);
    return ok;
}

int state_message_receive(int socket, struct state_message *message, struct arena *arena,
                          int fds[PART_KIND_COUNT])
{
    char text[MAX_STATE_PACKET_BYTES];
    ssize_t length = unix_socket_receive(socket, text, sizeof text, fds, PART_KIND_COUNT);
    if (length < 0 && errno == EAGAIN)
        return 0;
    if (length > 0 && state_message_parse(message, arena, text, (size_t)length))
        return 1;
    for (int i = 0; i < PART_KIND_COUNT; i++)
        if (fds[i] >= 0)
            fds[i] = close_and_fail(fds[i]);
    return -1;
}
