#include "observe/metrics/exposition.h"

#include "base/array.h"
#include "base/text.h"

enum {
    /* Each is a series of its own. */
    MAX_LOSSES_SHOWN = 16
};

/* The format wants all samples of one metric together, so each collects its own. */
struct metric_family {
    const char *name;
    struct buffer text;
};

struct metrics_writer {
    struct arena arena;
    struct metric_family *families;
    int count;
    const char *labels; /* for the samples that follow */
};

/* A counter's name ends with "_total". */
static void add(struct metrics_writer *writer, const char *name, double value, const char *help)
{
    if (!(value >= 0))
        return;
    int index = 0;
    while (index < writer->count && !text_equal(writer->families[index].name, name))
        index++;
    if (index == writer->count) {
        struct metric_family *family = ARRAY_ADD(&writer->arena, writer->families, writer->count);
        family->name = name;
        buffer_printf(&family->text, "# HELP longboat_%s %s\n# TYPE longboat_%s %s\n", name, help,
                      name, text_ends(name, "_total") ? "counter" : "gauge");
    }
    buffer_printf(&writer->families[index].text,
                  *writer->labels ? "longboat_%s{%s} %.15g\n" : "longboat_%s%s %.15g\n", name,
                  writer->labels, value);
}

static const char *label(struct metrics_writer *writer, const char *name, const char *value)
{
    struct buffer text = {0};
    buffer_printf(&text, "%s=\"", name);
    for (const char *at = value ? text_as_utf8(&writer->arena, value) : ""; *at; at++) {
        if (*at == '\n')
            buffer_add(&text, "\\n");
        else if (*at == '\\' || *at == '"')
            buffer_printf(&text, "\\%c", *at);
        else /* The format has no escape for other control characters. */
            buffer_append(&text, (unsigned char)*at < ' ' ? "?" : at, 1);
    }
    buffer_add(&text, "\"");
    return buffer_finish(&text, &writer->arena);
}

static void add_node(struct metrics_writer *writer, const struct node_status *node)
{
    writer->labels =
        arena_printf(&writer->arena, "%s,%s,%s,%s,%s", label(writer, "name", node->name),
                     label(writer, "job_id", node->job_id), label(writer, "script", node->script),
                     label(writer, "host", node->host), label(writer, "version", LONGBOAT_VERSION));
    add(writer, "job_info", 1, "The job that this launcher serves.");
    for (enum run_state state = 0; state <= RUN_SET_ASIDE; state++) {
        writer->labels = label(writer, "state", run_state_names[state]);
        add(writer, "state", state == node->state, "1 for the state that this node is in.");
    }
    writer->labels = "";
    add(writer, "start_time_seconds", node->started,
        "When this launcher started, since the epoch.");
    add(writer, "generation", node->generation,
        "The generation that this node is in, or was in last.");
    add(writer, "node_rank", node->node_rank, "This node's rank.");
    add(writer, "nodes", node->nodes, "The nodes in the generation.");
    add(writer, "restarts_total", node->restarts, "Restarts that count against the limit.");
    add(writer, "max_restarts", node->max_restarts, "The limit on restarts.");
    add(writer, "progress_age_seconds", node->progress_age,
        "Time since this node's workers last made progress.");
    add(writer, "standby_memory_bytes", (double)node->standby_memory_bytes,
        "Resident memory of this node's standbys.");
    add(writer, "standbys_ready", node->standbys_ready,
        "Standbys on this node that could take over now.");
}

static void add_training_state(struct metrics_writer *writer, const struct state_status *state)
{
    writer->labels = "";
    add(writer, "committed_step", (double)state->step,
        "The last step that all ranks on this node have committed.");
    add(writer, "memory_step", (double)state->memory_step,
        "The last step that is whole in memory.");
    add(writer, "disk_step", (double)state->disk_step,
        "The last step in the checkpoint directory.");
    add(writer, "snapshot_memory_bytes", (double)state->memory_bytes,
        "Memory of this node's snapshots of the training state.");
    add(writer, "last_save_failed", state->save_error != NULL,
        "1 if the last save of the training state failed.");
}

static void add_lost_steps(struct metrics_writer *writer, const struct job_history *history)
{
    writer->labels = "";
    add(writer, "lost_steps_total", (double)history->lost_steps,
        "Steps that were made and not kept.");
    /* A new coordinator numbers the generations from 0 again, and a series may appear only once. */
    int below = INT_MAX;
    for (int i = history->generation_count, shown = 0; i-- > 0 && shown < MAX_LOSSES_SHOWN;) {
        const struct generation_record *generation = &history->generations[i];
        if (generation->state.lost_steps < 0 || generation->number >= below)
            continue;
        below = generation->number;
        shown++;
        writer->labels = arena_printf(&writer->arena, "generation=\"%d\"", generation->number);
        add(writer, "generation_lost_steps", (double)generation->state.lost_steps,
            "Steps that the end of a recent generation cost.");
    }
}

static void add_history(struct metrics_writer *writer, const struct job_history *history)
{
    int failures[REASON_UNKNOWN + 1] = {0};
    for (int i = 0; i < history->generation_count; i++)
        if (history->generations[i].failure)
            failures[history->generations[i].failure->cause.reason]++;
    /* All reasons are there from the start, or increase() would miss the first failure of each. */
    for (enum failure_reason reason = 0; reason < REASON_UNKNOWN; reason++) {
        writer->labels = label(writer, "reason", failure_reason_name(reason));
        add(writer, "failures_total", failures[reason], "Failures of the job, by their reason.");
    }
    writer->labels = "";
    add(writer, "membership_changes_total", history->incidents[INCIDENT_MEMBERSHIP_CHANGE].count,
        "Changes of membership that this node heard of.");
    add(writer, "server_restarts_total", history->incidents[INCIDENT_SERVER_RESTART].count,
        "Parameter servers restarted alone on this node.");
    add(writer, "wall_seconds", history->end - history->start, "Time since this launcher started.");
    add(writer, "training_seconds", history->seconds[TIME_TRAINING],
        "The part of that time that was spent training.");
    add(writer, "training_ratio", history_training_share(history),
        "That part as a share, without steps that were lost.");
    for (enum time_use use = 0; use < TIME_USE_COUNT; use++) {
        writer->labels = label(writer, "to", time_use_names[use]);
        if (use != TIME_TRAINING && use != TIME_STOPPING &&
            (use != TIME_LOST_STEPS || history->state.dir))
            add(writer, "lost_seconds", history->seconds[use], "Time not spent training here.");
    }
    add_lost_steps(writer, history);
}

static void add_server(struct metrics_writer *writer, const struct server_status *server)
{
    add(writer, "server_rows", (double)server->rows, "Rows in the parameter server's tables.");
    add(writer, "server_table_bytes", (double)server->bytes,
        "Memory of the parameter server's tables.");
    add(writer, "server_pulled_keys_total", (double)server->pulled_keys,
        "Keys that were pulled from the server.");
    add(writer, "server_pushed_keys_total", (double)server->pushed_keys,
        "Keys that were pushed to the server.");
    add(writer, "server_last_save_age_seconds", server->last_save_age,
        "Since the server's last good save began.");
    add(writer, "server_failed_saves_total", server->failed_saves,
        "Periodic saves that have failed.");
}

static void add_rank(struct metrics_writer *writer, const struct rank_status *rank)
{
    writer->labels = arena_printf(&writer->arena, "rank=\"%d\",%s", rank->rank,
                                  label(writer, "role", rank->role));
    add(writer, "rank_up", rank->state != RANK_EXITED, "1 until the worker has exited.");
    if (rank->standby)
        add(writer, "rank_standby_ready", text_equal(rank->standby, "ready"),
            "1 while a standby is ready to take over.");
    add(writer, "rank_cpu_seconds_total", rank->cpu_seconds,
        "CPU time of the worker and its children.");
    add(writer, "rank_memory_bytes", (double)rank->memory_bytes,
        "Resident memory of the worker and its children.");
    add(writer, "rank_step", (double)rank->step, "The step of the worker's last heartbeat.");
    add(writer, "rank_steps_per_second", rank->steps_per_second, "The worker's recent pace.");
    add(writer, "rank_heartbeat_age_seconds", rank->heartbeat_age,
        "Time since the worker's last heartbeat.");
    add(writer, "rank_output_age_seconds", rank->output_age,
        "Time since the worker's last output.");
    if (rank->server)
        add_server(writer, rank->server);
    if (!rank->section)
        return;
    writer->labels = arena_printf(&writer->arena, "%s,%s", writer->labels,
                                  label(writer, "section", rank->section));
    add(writer, "rank_section_seconds", rank->section_age,
        "Time since the worker began the section that it is in.");
}

static void add_gpu(struct metrics_writer *writer, const struct gpu_sample *gpu)
{
    writer->labels =
        arena_printf(&writer->arena, "gpu=\"%d\",%s,%s", gpu->index,
                     label(writer, "uuid", gpu->uuid), label(writer, "model", gpu->name));
    add(writer, "gpu_busy_ratio", gpu->busy_percent / 100.0,
        "The share of recent time that the GPU was busy.");
    add(writer, "gpu_memory_used_bytes", (double)gpu->memory_used_bytes,
        "The GPU's memory in use.");
    add(writer, "gpu_memory_capacity_bytes", (double)gpu->memory_total_bytes,
        "All of the GPU's memory.");
}

void metrics_write(struct buffer *text, const struct node_status *node,
                   const struct job_history *history)
{
    struct metrics_writer writer = {0};
    add_node(&writer, node);
    if (node->training_state.dir)
        add_training_state(&writer, &node->training_state);
    if (history)
        add_history(&writer, history);
    for (int i = 0; i < node->rank_count; i++)
        add_rank(&writer, &node->ranks[i]);
    for (int i = 0; i < node->straggler_count; i++) {
        writer.labels = arena_printf(&writer.arena, "rank=\"%d\"", node->stragglers[i].rank);
        add(&writer, "rank_late_seconds", node->stragglers[i].seconds,
            "How far a persistently late rank lags at each step.");
    }
    for (int i = 0; i < node->gpu_count; i++)
        add_gpu(&writer, &node->gpus[i]);
    for (int i = 0; i < writer.count; i++) {
        buffer_add(text, buffer_text(&writer.families[i].text));
        buffer_free(&writer.families[i].text);
    }
    arena_free(&writer.arena);
}
