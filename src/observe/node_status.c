#include "observe/node_status.h"

#include <math.h>

const char *const run_state_names[RUN_STATE_COUNT] = {
    [RUN_WAITING] = "waiting",   [RUN_SPARE] = "spare",         [RUN_STARTING] = "starting",
    [RUN_RUNNING] = "running",   [RUN_SUSPENDED] = "suspended", [RUN_STOPPING] = "stopping",
    [RUN_FINISHED] = "finished", [RUN_SET_ASIDE] = "set_aside", [RUN_UNRESPONSIVE] = "unresponsive",
    [RUN_ENDED] = "ended",       [RUN_KILLED] = "killed",       [RUN_ELSEWHERE] = "elsewhere",
    [RUN_QUEUED] = "queued",
};

const char *const rank_state_names[RANK_STATE_COUNT] = {
    [RANK_UNKNOWN] = "unknown", [RANK_RUNNING] = "running",
    [RANK_STOPPED] = "stopped", [RANK_UNINTERRUPTIBLE] = "uninterruptible",
    [RANK_EXITED] = "exited",
};

void optional_text(struct fields *fields, const char *name, const char **value)
{
    if (!fields->writing)
        *value = NULL;
    if (fields->writing && !*value)
        json_object_set_new(fields->object, name, json_null());
    else
        field_text(fields, name, value);
}

void optional_int64(struct fields *fields, const char *name, int64_t *value)
{
    if (!fields->writing)
        *value = -1;
    if (fields->writing && *value < 0)
        json_object_set_new(fields->object, name, json_null());
    else
        field_int64(fields, name, value, 0, INT64_MAX);
}

void optional_int(struct fields *fields, const char *name, int *value)
{
    int64_t wide = *value;
    optional_int64(fields, name, &wide);
    *value = wide <= INT_MAX ? (int)wide : -1;
}

void optional_double(struct fields *fields, const char *name, double *value)
{
    if (!fields->writing)
        *value = NAN;
    if (fields->writing && !(*value >= 0))
        json_object_set_new(fields->object, name, json_null());
    else
        field_double(fields, name, value);
    if (*value < 0)
        *value = NAN;
}

bool optional_object(struct fields *fields, const char *name, const void *object)
{
    if (!fields->writing)
        return json_is_object(field_json(fields, name));
    if (!object)
        json_object_set_new(fields->object, name, json_null());
    return object != NULL;
}

void server_status_fields(struct fields *fields, struct server_status *server)
{
    optional_int64(fields, "rows", &server->rows);
    optional_int64(fields, "bytes", &server->bytes);
    optional_int64(fields, "pulled_keys", &server->pulled_keys);
    optional_int64(fields, "pushed_keys", &server->pushed_keys);
    optional_int64(fields, "pulled_keys_per_second", &server->pulled_keys_per_second);
    optional_int64(fields, "pushed_keys_per_second", &server->pushed_keys_per_second);
    optional_double(fields, "last_save_age", &server->last_save_age);
    optional_int(fields, "failed_saves", &server->failed_saves);
    optional_text(fields, "save_error", &server->save_error);
}

void rank_status_fields(struct fields *fields, struct rank_status *rank)
{
    optional_int(fields, "rank", &rank->rank);
    optional_int(fields, "local_rank", &rank->local_rank);
    optional_text(fields, "role", &rank->role);
    optional_int(fields, "index", &rank->index);
    optional_int(fields, "pid", &rank->pid);
    rank->state = (enum rank_state)field_choice(fields, "state", (int)rank->state, rank_state_names,
                                                RANK_STATE_COUNT);
    optional_int(fields, "exit_code", &rank->exit_code);
    optional_int(fields, "signal", &rank->signal);
    optional_double(fields, "cpu_seconds", &rank->cpu_seconds);
    optional_double(fields, "cpu_percent", &rank->cpu_percent);
    optional_int64(fields, "memory_bytes", &rank->memory_bytes);
    optional_int64(fields, "step", &rank->step);
    optional_double(fields, "steps_per_second", &rank->steps_per_second);
    optional_double(fields, "heartbeat_age", &rank->heartbeat_age);
    optional_double(fields, "output_age", &rank->output_age);
    optional_text(fields, "standby", &rank->standby);
    optional_double(fields, "late_seconds", &rank->late_seconds);
    optional_text(fields, "section", &rank->section);
    optional_double(fields, "section_age", &rank->section_age);
    optional_double(fields, "section_timeout", &rank->section_timeout);
    if (optional_object(fields, "server", rank->server)) {
        if (!fields->writing)
            rank->server = arena_alloc(fields->arena, 1, sizeof *rank->server);
        struct fields server = field_object(fields, "server");
        server_status_fields(&server, rank->server);
    }
    optional_text(fields, "host", &rank->host);
    optional_int(fields, "node_rank", &rank->node_rank);
}

static void gpu_sample_fields(struct fields *fields, struct gpu_sample *gpu)
{
    optional_int(fields, "index", &gpu->index);
    optional_text(fields, "uuid", &gpu->uuid);
    optional_text(fields, "name", &gpu->name);
    optional_int(fields, "busy_percent", &gpu->busy_percent);
    optional_int64(fields, "memory_used_bytes", &gpu->memory_used_bytes);
    optional_int64(fields, "memory_total_bytes", &gpu->memory_total_bytes);
}

static void straggler_fields(struct fields *fields, struct straggler *straggler)
{
    optional_int(fields, "rank", &straggler->rank);
    optional_double(fields, "seconds", &straggler->seconds);
}

void state_status_fields(struct fields *fields, struct state_status *state)
{
    if (!optional_object(fields, "training_state", state->dir)) {
        *state = state_status_none();
        return;
    }
    struct fields members = field_object(fields, "training_state");
    optional_text(&members, "dir", &state->dir);
    optional_int64(&members, "step", &state->step);
    optional_int64(&members, "memory_step", &state->memory_step);
    optional_int64(&members, "disk_step", &state->disk_step);
    optional_int64(&members, "memory_bytes", &state->memory_bytes);
    optional_text(&members, "save_error", &state->save_error);
}

void node_status_public_fields(struct fields *fields, struct node_status *node)
{
    optional_text(fields, "name", &node->name);
    optional_text(fields, "host", &node->host);
    optional_int(fields, "pid", &node->pid);
    optional_int(fields, "node_rank", &node->node_rank);
    node->state = (enum run_state)field_choice(fields, "state", (int)node->state, run_state_names,
                                               RUN_STATE_COUNT);
    optional_text(fields, "why", &node->why);
    optional_text(fields, "folder", &node->dir);
    optional_int(fields, "standbys_ready", &node->standbys_ready);
    optional_int64(fields, "standby_memory_bytes", &node->standby_memory_bytes);
    STATUS_LIST(fields, "gpus", node->gpus, node->gpu_count, gpu_sample_fields);
    state_status_fields(fields, &node->training_state);
}

static void node_status_fields(struct fields *fields, struct node_status *node)
{
    node_status_public_fields(fields, node);
    optional_text(fields, "job_name", &node->job_name);
    optional_text(fields, "job_id", &node->job_id);
    optional_text(fields, "script", &node->script);
    optional_double(fields, "started", &node->started);
    optional_int(fields, "generation", &node->generation);
    optional_int(fields, "nodes", &node->nodes);
    optional_int(fields, "restarts", &node->restarts);
    optional_int(fields, "max_restarts", &node->max_restarts);
    optional_double(fields, "progress_age", &node->progress_age);
    optional_double(fields, "section_change_age", &node->section_change_age);
    field_bool(fields, "has_servers", &node->has_servers);
    field_bool(fields, "restart_drops_updates", &node->restart_drops_updates);
    STATUS_LIST(fields, "ranks", node->ranks, node->rank_count, rank_status_fields);
    struct straggler *stragglers = (struct straggler *)node->stragglers; /* writing changes none */
    STATUS_LIST(fields, "stragglers", stragglers, node->straggler_count, straggler_fields);
    node->stragglers = stragglers;
}

struct rank_status rank_status_unknown(struct arena *arena)
{
    struct error ignored;
    struct rank_status rank = {0};
    struct fields none = fields_read_json(NULL, "rank", arena, &ignored);
    rank_status_fields(&none, &rank);
    return rank;
}

struct state_status state_status_none(void)
{
    return (struct state_status){
        .step = -1, .memory_step = -1, .disk_step = -1, .memory_bytes = -1};
}

/* As unsigned numbers, so that an unknown one is the higher. */
static int64_t lower_step(int64_t a, int64_t b)
{
    return (uint64_t)a < (uint64_t)b ? a : b;
}

struct state_status state_status_of_job(const struct status_reply *reply,
                                        struct state_status recorded)
{
    struct state_status job = state_status_none();
    int generation = -1;
    for (int i = 0; reply && i < reply->node_count; i++) {
        const struct node_status *node = &reply->nodes[i];
        const struct state_status *own = &node->training_state;
        if (!own->dir || node->generation < generation)
            continue;
        if (!job.dir || node->generation > generation) {
            job = *own;
            generation = node->generation;
            continue;
        }
        job.step = lower_step(job.step, own->step);
        job.memory_step = lower_step(job.memory_step, own->memory_step);
        /* A save is complete as soon as any node has seen that. */
        job.disk_step = own->disk_step > job.disk_step ? own->disk_step : job.disk_step;
        if (__builtin_add_overflow(job.memory_bytes, own->memory_bytes, &job.memory_bytes))
            job.memory_bytes = -1;
        job.save_error = job.save_error ? job.save_error : own->save_error;
    }
    return job.dir ? job : recorded;
}

json_t *node_status_to_json(const struct node_status *node)
{
    struct fields fields = fields_write_json();
    struct node_status copy = *node;
    node_status_fields(&fields, &copy);
    return fields.object;
}

struct status_reply *status_reply_from_json(struct arena *arena, json_t *json)
{
    struct error ignored;
    struct fields fields = fields_read_json(json, "status", arena, &ignored);
    struct status_reply *reply = arena_alloc(arena, 1, sizeof *reply);
    STATUS_LIST(&fields, "answers", reply->nodes, reply->node_count, node_status_fields);
    field_strings(&fields, "missing", &reply->missing);
    return reply;
}
