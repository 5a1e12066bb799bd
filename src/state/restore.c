#include "state/restore.h"

#include "base/log.h"
#include "ps/checkpoint/saved_file.h"
#include "state/node_conn.h"

#include <inttypes.h>
#include <poll.h>
#include <pthread.h>
#include <sodium.h>
#include <string.h>
#include <unistd.h>

enum {
    /* A node that is lost ends the generation in this time, and that is no damage. */
    CONNECT_TIMEOUT = 10000
};

#define ALL_RANKS_OPEN "all ranks to make their State, with the same directory"
#define ALL_RANKS_RESTORE "all ranks to restore their state"

/* A part in this launcher's memory, or in another node's. */
struct memory_source {
    struct image_file file; /* with no `fd` for another node's */
    struct state_message request;
    int node;
    struct memory_source *connected; /* the first at that node, which has the connection */
    struct data_conn conn;
    pthread_mutex_t lock;
};

/* A stop or an earlier run can send others meanwhile. A plan is always let through. */
static bool receive(const struct restore *restore, enum state_message_kind kind,
                    struct link_message *reply, const char *what, struct error *error)
{
    while (launcher_link_receive(restore->link, reply, what, error)) {
        if (reply->message.kind == kind || reply->message.kind == STATE_PLAN)
            return true;
        link_message_free(reply);
    }
    return false;
}

/* Sources in memory */

static bool ask_node(struct memory_source *source, void *to, uint64_t length, uint64_t at,
                     uint64_t *size, struct error *error)
{
    struct data_conn *conn = &source->connected->conn;
    struct arena arena = {0};
    struct state_message reply = {0};
    struct state_message request = source->request;
    request.at = at;
    request.bytes[0] = length;
    pthread_mutex_lock(&source->connected->lock);
    bool ok = node_conn_send(conn, &request, error) &&
              node_conn_receive(conn, &reply, &arena, error) &&
              node_conn_receive_bytes(conn, to, -1, length, error);
    pthread_mutex_unlock(&source->connected->lock);
    *size = reply.bytes[0];
    if (!ok)
        error_set(error, error->kind, "cannot read %s: %s", source->file.name,
                  arena_strdup(&arena, error->message));
    arena_free(&arena);
    return ok;
}

static bool read_from_node(void *context, void *to, uint64_t length, uint64_t at,
                           struct error *error)
{
    return ask_node(context, to, length, at, &(uint64_t){0}, error);
}

static bool connect_to_node(struct restore *restore, struct memory_source *source,
                            const struct state_message *location, struct error *error)
{
    for (int i = 0; i < restore->memory_count; i++)
        if (restore->in_memory[i]->node == source->node && restore->in_memory[i]->conn.fd >= 0)
            source->connected = restore->in_memory[i];
    if (source->connected)
        return true;
    struct token token = {.given = location->has_token};
    const char *digest = location->token ? location->token : "";
    sodium_hex2bin(token.digest, sizeof token.digest, digest, strlen(digest), NULL, NULL, NULL);
    for (struct long_wait wait = wait_begin(CONNECT_TIMEOUT);
         !node_conn_connect(&source->conn, location->text, &token, error);
         poll(NULL, 0, WAIT_SLICE_MS))
        if (error->kind != ERROR_UNAVAILABLE || wait_timed_out(&wait))
            return fail(error, error->kind, "cannot read %s at %s: %s", source->file.name,
                        location->text, arena_strdup(&restore->arena, error->message));
    source->connected = source;
    return true;
}

static bool open_in_memory(void *context, struct part_id part, struct image_source *image,
                           struct error *error)
{
    struct restore *restore = context;
    struct link_message reply;
    launcher_link_send(restore->link, (struct state_message){.kind = STATE_LOCATE, .part = part});
    if (!receive(restore, STATE_LOCATION, &reply, "the launcher", error)) {
        link_message_free(&reply);
        return false;
    }
    const struct state_message *location = &reply.message;
    struct memory_source *source = arena_alloc(&restore->arena, 1, sizeof *source);
    *source = (struct memory_source){
        .file = {.fd = reply.fds[0],
                 .name = arena_printf(&restore->arena, "%s of step %" PRId64 " in node %d's memory",
                                      part_name(&restore->arena, part), restore->source.id.step,
                                      location->source)},
        .request = {.kind = STATE_READ,
                    .key = location->key,
                    .id = restore->source.id,
                    .part = part},
        .node = location->source,
        .conn.fd = -1,
        .lock = PTHREAD_MUTEX_INITIALIZER};
    reply.fds[0] = -1;
    *ARRAY_ADD(&restore->arena, restore->in_memory, restore->memory_count) = source;
    restore->nodes[part.kind][part.index] = source->node;
    *image = (struct image_source){.read = image_read_file,
                                   .context = &source->file,
                                   .bytes = location->bytes[0],
                                   .name = source->file.name};
    bool ok = true;
    if (location->text) {
        image->read = read_from_node;
        image->context = source;
        ok = connect_to_node(restore, source, location, error) &&
             ask_node(source, NULL, 0, 0, &image->bytes, error);
    }
    link_message_free(&reply);
    return ok;
}

/* Trying a source */

static void close_source(struct restore *restore)
{
    reader_close(&restore->reader);
    saved_parts_close(&restore->saved);
    for (int i = 0; i < restore->memory_count; i++) {
        if (restore->in_memory[i]->file.fd >= 0)
            close(restore->in_memory[i]->file.fd);
        data_conn_close(&restore->in_memory[i]->conn);
    }
    restore->in_memory = NULL;
    restore->memory_count = 0;
}

static bool open_save(struct restore *restore, struct error *error)
{
    const struct saved_snapshot *saved = &restore->manifest.snapshot;
    if (!directory_find(&restore->manifest, &restore->arena, restore->dir, restore->source.id,
                        error))
        return false;
    bool checks_all = restore->link->fd < 0 && restore->rank.count > 1;
    for (int i = 0; checks_all && i < saved->shared_parts + saved->world_size; i++)
        if (!saved_file_read(restore->dir, &saved->files[i], (struct saved_file_reader){0}, error))
            return false;
    restore->saved.manifest = &restore->manifest;
    return reader_open(&restore->reader,
                       saved_parts_setup(&restore->saved, restore->rank.index, restore->rank.count),
                       error);
}

static bool open_source(struct restore *restore, struct error *error)
{
    const struct holding *source = &restore->source;
    if (source->node == IN_DIRECTORY)
        return open_save(restore, error);
    struct reader_setup setup = {
        .id = source->id,
        .part_counts = {[PART_SHARED] = source->shared_parts, [PART_RANK] = source->world_size},
        .rank = restore->rank.index,
        .world_size = restore->rank.count,
        .open_part = open_in_memory,
        .context = restore};
    for (int kind = 0; kind < PART_KIND_COUNT; kind++)
        restore->nodes[kind] =
            arena_alloc(&restore->arena, (size_t)setup.part_counts[kind], sizeof(int));
    return reader_open(&restore->reader, setup, error);
}

/* Returns whether the failure was damage, which another source may not have. */
static bool note_damage(struct restore *restore, const struct error *error)
{
    if (error->kind != ERROR_FAILED && error->kind != ERROR_UNAVAILABLE)
        return false;
    restore->damage = *error;
    return true;
}

/* Choosing a source */

static bool fail_for_damage(const struct restore *restore, const char *damage, struct error *error)
{
    return fail(error, ERROR_FAILED,
                "%s, and there is no older save; to start afresh, move %s out of the way", damage,
                restore->dir);
}

static bool take_plan(struct restore *restore, const struct state_message *plan,
                      struct error *error)
{
    if (plan->is_fatal && !plan->run)
        return fail_invalid(error, "%s", plan->text);
    if (plan->is_fatal)
        return fail_for_damage(restore, plan->text, error);
    restore->source = plan->holdings.count ? plan->holdings.items[0] : (struct holding){0};
    restore->source.id = plan->id;
    restore->run = (struct snapshot_id){.run = plan->run, .nonce = plan->nonce};
    restore->has_plan = true;
    return true;
}

/* The leader answers a verdict with another plan, or with the first round. */
static bool await_leader(struct restore *restore, enum state_message_kind kind, const char *what,
                         struct error *error)
{
    struct link_message reply;
    bool ok = receive(restore, kind, &reply, what, error);
    if (ok && reply.message.kind == STATE_PLAN)
        ok = take_plan(restore, &reply.message, error);
    link_message_free(&reply);
    return ok;
}

static bool take_next_save(struct restore *restore, struct error *error)
{
    const char *damage = restore->damage.kind ? restore->damage.message : restore->saves.damage;
    restore->source = (struct holding){0};
    if (restore->saves_tried < restore->saves.saves.count)
        restore->source = restore->saves.saves.items[restore->saves_tried++];
    else if (damage)
        return fail_for_damage(restore, damage, error);
    if (damage && restore->rank.index == 0)
        log_warning("%s; trying the save of step %" PRId64, damage, restore->source.id.step);
    return true;
}

bool restore_end(struct restore *restore, bool *is_restored, struct error *error)
{
    struct state_message verdict = {.kind = STATE_VERDICT, .source = IN_DIRECTORY};
    if (restore->damage.kind) {
        verdict.text = restore->damage.message;
        verdict.part = restore->reader.failed_part;
        if (restore->source.node != IN_DIRECTORY)
            verdict.source = restore->nodes[verdict.part.kind][verdict.part.index];
    }
    close_source(restore);
    restore->has_plan = false;
    if (restore->link->fd >= 0) {
        launcher_link_send(restore->link, verdict);
        if (!await_leader(restore, STATE_ROUND, ALL_RANKS_RESTORE, error))
            return false;
    }
    *is_restored = !restore->has_plan && !restore->damage.kind;
    restore->run.step = *is_restored ? restore->source.id.step : 0;
    if (*is_restored && restore->run.step && restore->link->fd < 0 && restore->rank.index == 0)
        log_info("restored step %" PRId64 " from %s", restore->run.step, restore->dir);
    return true;
}

bool restore_begin(struct restore *restore, const lb_saved_state **saved, struct error *error)
{
    for (bool is_restored = false; !is_restored;) {
        if (!restore->has_plan &&
            !(restore->link->fd >= 0 ? await_leader(restore, STATE_PLAN, ALL_RANKS_OPEN, error)
                                     : take_next_save(restore, error)))
            return false;
        restore->damage = (struct error){0};
        if (restore->source.id.run && open_source(restore, error)) {
            *saved = &restore->reader.saved;
            return true;
        }
        if (restore->source.id.run && !note_damage(restore, error))
            return false;
        if (!restore_end(restore, &is_restored, error))
            return false;
    }
    *saved = NULL;
    return true;
}

bool restore_read(struct restore *restore, const lb_tensor *tensors, size_t count,
                  struct error *error)
{
    if (restore->damage.kind || reader_read(&restore->reader, tensors, count, error))
        return true;
    return note_damage(restore, error);
}

bool restore_open(struct restore *restore, const struct launcher_link *link, const char *dir,
                  struct part_id rank, struct state_message open, struct error *error)
{
    *restore = (struct restore){.link = link, .dir = dir, .rank = rank};
    if (!directory_list(&restore->saves, &restore->arena, dir, error))
        return false;
    if (restore->saves.set_aside && rank.index == 0)
        log_warning("step %" PRId64
                    " is passed over, since a script kept failing at once after it; "
                    "to go on from it, rename %s to " MANIFEST_NAME,
                    restore->saves.set_aside_step, restore->saves.set_aside);
    restore->run = (struct snapshot_id){.run = restore->saves.last_run + 1, .nonce = open.nonce};
    open.kind = STATE_OPEN;
    open.holdings = restore->saves.saves;
    open.run = restore->saves.last_run;
    open.text = restore->saves.damage;
    launcher_link_send(link, open);
    return true;
}

void restore_free(struct restore *restore)
{
    close_source(restore);
    arena_free(&restore->arena);
}
