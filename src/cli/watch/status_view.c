#include "cli/watch/status_view.h"

#include "base/range.h"
#include "base/signals.h"
#include "base/text.h"
#include "cli/watch/format.h"
#include "job/restarts.h"

#include <math.h>
#include <string.h>

enum {
    MAX_RESTARTS_SHOWN = 8,
    MAX_ROWS_SHOWN = 16,
    LABEL_WIDTH = 10,
    /* A rank with no heartbeat for this long gets a note. */
    QUIET_SECONDS = 60,
};

/* These three, like those of format.h, give an empty text for an unknown value. */

static const char *printable(const struct status_view *view, const char *text)
{
    return text ? text_printable_line(view->arena, text) : "";
}

static const char *integer(const struct status_view *view, int64_t number)
{
    return number < 0 ? "" : arena_printf(view->arena, "%lld", (long long)number);
}

static const char *percent(const struct status_view *view, double number)
{
    return number >= 0 ? arena_printf(view->arena, "%.0f%%", fmin(number, 1e8)) : "";
}

PRINTF_LIKE(2) static void write_paragraph(const struct status_view *view, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    write_wrapped(view->out, arena_vprintf(view->arena, format, arguments), 0, view->width);
    va_end(arguments);
}

/* The lines at the top. */

static void write_line(const struct status_view *view, const char *label, const char *text)
{
    if (!*text)
        return;
    buffer_printf(view->out, "%-*s", LABEL_WIDTH, label);
    write_wrapped(view->out, text, LABEL_WIDTH, view->width);
}

static const char *short_state(const struct status_view *view, const struct job_status *job)
{
    if (job->state == RUN_ELSEWHERE)
        return arena_printf(view->arena, "on %s", printable(view, job->host));
    if (job->outcome)
        return format_outcome(view->arena, job->outcome, job->exit_status);
    return run_state_names[job->state];
}

/* Its --name, or else its id. Empty for the dialects' default ids, which mean nothing to a user. */
static const char *chosen_label(const struct status_view *view, const struct job_status *job)
{
    if (job->job_name)
        return printable(view, job->job_name);
    const char *id = printable(view, job->job_id);
    bool is_uuid = strlen(id) == 36 && id[8] == '-' && id[23] == '-';
    return is_uuid || text_equal(id, "default") || text_equal(id, "none") ? "" : id;
}

static const char *lifetime(const struct status_view *view, const struct job_status *job)
{
    double end = isnan(job->ended) ? clock_wall() : job->ended;
    return format_duration(view->arena, fmax(end - job->started, 0));
}

static const char *long_state(const struct status_view *view, const struct job_status *job)
{
    struct arena *arena = view->arena;
    const char *state = job->state == RUN_WAITING ? "waiting for nodes" : short_state(view, job);
    const char *started = format_time(arena, job->started), *ended = format_time(arena, job->ended);
    if (job->state == RUN_KILLED)
        return arena_printf(
            arena, "killed: its launcher is gone and recorded no end; started %s, last event %s",
            started, ended);
    if (job->state == RUN_ELSEWHERE)
        return arena_printf(arena,
                            "started %s %s, with no end on record; it can be asked only there",
                            started, state);
    if (!*started)
        return state;
    if (*ended)
        return arena_printf(arena, "%s at %s, after %s", state, ended, lifetime(view, job));
    return arena_printf(arena, "%s; started %s, %s ago", state, started, lifetime(view, job));
}

/* The job's rate is its slowest rank's, which says little if the others do not wait for it. */
static const char *step_rate(const struct status_view *view, const struct job_status *job)
{
    const char *lowest = format_si(view->arena, job->steps_per_second);
    double highest = 0;
    for (int i = 0; i < job->rank_count; i++)
        highest = fmax(highest, job->ranks[i].steps_per_second);
    if (highest <= 2 * job->steps_per_second)
        return lowest;
    return arena_printf(view->arena, "%s to %s", lowest, format_si(view->arena, highest));
}

static const char *progress(const struct status_view *view, const struct job_status *job)
{
    struct arena *arena = view->arena;
    struct strlist parts = {0};
    if (job->generation >= 0)
        strlist_add(arena, &parts, arena_printf(arena, "generation %d", job->generation));
    if (job->active_ranks > 0)
        strlist_add(arena, &parts,
                    arena_printf(arena, "%d rank%s on %d node%s", job->active_ranks,
                                 plural(job->active_ranks), job->active_nodes,
                                 plural(job->active_nodes)));
    if (job->step >= 0)
        strlist_add(arena, &parts, arena_printf(arena, "step %s", integer(view, job->step)));
    if (!isnan(job->steps_per_second))
        strlist_add(arena, &parts, arena_printf(arena, "%s steps a second", step_rate(view, job)));
    return strlist_join(arena, &parts, ", ");
}

static const char *last_progress(const struct status_view *view, const struct job_status *job)
{
    if (isnan(job->progress_age))
        return job->state == RUN_RUNNING && job->active_ranks > 0 ? "no progress yet" : "";
    const char *section = "";
    for (int i = 0; i < job->rank_count && !*section; i++)
        section = printable(view, job->ranks[i].section);
    return arena_printf(view->arena, "last progress %s ago%s%s",
                        format_duration(view->arena, job->progress_age),
                        *section ? ", in section " : "", section);
}

static const char *restart_budget(const struct status_view *view, const struct job_status *job)
{
    int allowed = job->max_restarts > 0 ? job->max_restarts : 0;
    if (job->restart_count == 0 && allowed == 0)
        return "";
    if (job->restart_window > 0 && job->restart_window < INT_MAX)
        return arena_printf(view->arena, "%d so far; %d are allowed%s", job->counted_restarts,
                            allowed,
                            restart_window_text(view->arena, (millis)(job->restart_window * 1000)));
    if (job->restart_count <= job->counted_restarts)
        return arena_printf(view->arena, "%d of %d allowed", job->counted_restarts, allowed);
    return arena_printf(view->arena, "%d, which used %d of the %d allowed", job->restart_count,
                        job->counted_restarts, allowed);
}

static const char *step_in(const struct status_view *view, int64_t step, const char *place)
{
    if (step < 0)
        return arena_printf(view->arena, "no step %s", place);
    return arena_printf(view->arena, "step %s %s", integer(view, step), place);
}

static void write_training_state(const struct status_view *view, const struct job_status *job)
{
    struct arena *arena = view->arena;
    const struct state_status *state = &job->training_state;
    if (!state->dir)
        return;
    const char *size =
        state->memory_bytes > 0
            ? arena_printf(arena, " (%s)", format_bytes(arena, (double)state->memory_bytes))
            : "";
    write_line(view, "kept",
               arena_printf(arena, "%s%s, %s in %s",
                            step_in(view, state->memory_step,
                                    isnan(job->ended) ? "in memory" : "in memory at the end"),
                            size, step_in(view, state->disk_step, "on disk"),
                            printable(view, state->dir)));
    if (state->save_error)
        write_line(
            view, "",
            arena_printf(arena, "the last save failed: %s", printable(view, state->save_error)));
    if (job->lost_steps >= 0 && job->training_share >= 0)
        write_line(view, "",
                   arena_printf(arena, "%.1f%% of the time went into new steps; %s step%s lost",
                                100 * job->training_share, integer(view, job->lost_steps),
                                job->lost_steps == 1 ? " was" : "s were"));
}

static const char *submission_line(const struct status_view *view,
                                   const struct submission_status *submission)
{
    const char *detail = printable(view, submission->detail);
    return arena_printf(view->arena, "%s as %s: %s%s%s",
                        format_time(view->arena, submission->submitted),
                        printable(view, submission->id), printable(view, submission->where),
                        *detail ? "; " : "", detail);
}

static void write_header(const struct status_view *view, const struct job_status *job)
{
    const char *name = printable(view, job->name), *id = chosen_label(view, job);
    write_line(view, "job", *id ? arena_printf(view->arena, "%s (%s)", name, id) : name);
    write_line(view, "script", printable(view, job->script));
    if (job->submission)
        write_line(view, "submitted", submission_line(view, job->submission));
    write_line(view, "state", long_state(view, job));
    if (job->node_sizes)
        write_line(view, "sizes",
                   arena_printf(view->arena, "%s nodes", printable(view, job->node_sizes)));
    write_line(view, "cause", printable(view, job->cause));
    if (!text_equal(job->error, job->cause))
        write_line(view, "error", printable(view, job->error));
    write_line(view, "progress", progress(view, job));
    write_line(view, "", last_progress(view, job));
    write_training_state(view, job);
    write_line(view, "restarts", restart_budget(view, job));
    if (job->node_count == 1)
        write_line(view, "files", printable(view, job->nodes[0].dir));
    const char *label = isnan(job->ended) ? "no answer" : "missing";
    for (int i = 0; i < job->missing.count; i++)
        write_line(view, i == 0 ? label : "", printable(view, job->missing.items[i]));
}

/* The tables. */

/* The sum is NAN until a known value has been added. */
static double add_known(double sum, double value)
{
    if (!(value >= 0))
        return sum;
    return isnan(sum) ? value : sum + value;
}

static void add_node_usage(const struct status_view *view, struct text_table *table,
                           const struct job_status *job, const struct node_status *node)
{
    struct arena *arena = view->arena;
    struct strlist ranks = {0};
    double cpu = NAN, busy = NAN, memory = add_known(NAN, (double)node->standby_memory_bytes);
    for (int i = 0; node->node_rank >= 0 && i < job->rank_count; i++) {
        const struct rank_status *rank = &job->ranks[i];
        if (rank->node_rank != node->node_rank)
            continue;
        strlist_add(arena, &ranks, integer(view, rank->rank));
        cpu = add_known(cpu, rank->cpu_percent);
        memory = add_known(memory, (double)rank->memory_bytes);
    }
    for (int i = 0; i < node->gpu_count; i++)
        busy = add_known(busy, (double)node->gpus[i].busy_percent / node->gpu_count);
    text_table_add(table, ranges_normalize(arena, strlist_join(arena, &ranks, ",")),
                   percent(view, cpu), format_bytes(arena, memory), percent(view, busy));
}

static const char *node_number(const struct status_view *view, const struct node_status *node)
{
    return node->node_rank < 0 ? "-" : integer(view, node->node_rank);
}

static void write_nodes(const struct status_view *view, const struct job_status *job)
{
    struct text_table table =
        text_table_new(view->arena, ">NODE|HOST|>PID|STATE|RANKS|>CPU|>MEMORY|>GPU|NOTE");
    for (int i = 0; i < job->node_count; i++) {
        const struct node_status *node = &job->nodes[i];
        const char *note = printable(view, node->why);
        if (!*note && node->standbys_ready > 0)
            note = arena_printf(view->arena, "%d standby%s ready", node->standbys_ready,
                                plural(node->standbys_ready));
        text_table_add(&table, node_number(view, node), printable(view, node->host),
                       integer(view, node->pid),
                       node->state == RUN_SET_ASIDE ? "set aside" : run_state_names[node->state]);
        add_node_usage(view, &table, job, node);
        text_table_add(&table, note);
    }
    text_table_write(&table, view->out, view->width);
}

static const char *rank_state_text(const struct status_view *view, const struct rank_status *rank)
{
    if (rank->state != RANK_EXITED)
        return rank_state_names[rank->state];
    if (rank->signal > 0)
        return arena_printf(view->arena, "died of %s", signal_name(rank->signal));
    return arena_printf(view->arena, "exited %s", integer(view, rank->exit_code));
}

static const char *rank_section(const struct status_view *view, const struct rank_status *rank)
{
    if (text_is_blank(rank->section))
        return "";
    const char *timeout = format_duration(view->arena, rank->section_timeout);
    return arena_printf(view->arena, "%s, %s%s%s", printable(view, rank->section),
                        format_duration(view->arena, rank->section_age), *timeout ? " of " : "",
                        timeout);
}

static const char *rank_note(const struct status_view *view, const struct rank_status *rank)
{
    struct arena *arena = view->arena;
    if (!isnan(rank->late_seconds))
        return arena_printf(arena, "late by %s", format_duration(arena, rank->late_seconds));
    if (rank->heartbeat_age >= QUIET_SECONDS && rank->state != RANK_EXITED)
        return arena_printf(arena, "no step for %s", format_duration(arena, rank->heartbeat_age));
    return "";
}

/* Boyer and Moore's majority vote: the state of most ranks, if most are in one. */
static const char *majority_state(const struct status_view *view, const struct job_status *job)
{
    const char *candidate = "";
    for (int i = 0, lead = 0; i < job->rank_count; i++) {
        const char *state = rank_state_text(view, &job->ranks[i]);
        if (lead == 0)
            candidate = state;
        lead += text_equal(state, candidate) ? 1 : -1;
    }
    return candidate;
}

static void add_rank(const struct status_view *view, struct text_table *table,
                     const struct rank_status *rank, bool shows_node)
{
    const char *role = "";
    if (rank->role && !text_equal(rank->role, role_name(ROLE_TRAINER)))
        role = arena_printf(view->arena, "%s %s", printable(view, rank->role),
                            integer(view, rank->index));
    text_table_add(table, integer(view, rank->rank), role,
                   shows_node ? integer(view, rank->node_rank) : "", integer(view, rank->pid),
                   rank_state_text(view, rank), percent(view, rank->cpu_percent),
                   format_bytes(view->arena, (double)rank->memory_bytes), integer(view, rank->step),
                   format_si(view->arena, rank->steps_per_second), rank_section(view, rank),
                   printable(view, rank->standby), rank_note(view, rank));
}

static void write_ranks(const struct status_view *view, const struct job_status *job)
{
    bool is_cut = job->rank_count > MAX_ROWS_SHOWN && !view->shows_all && !view->ranks->text;
    const char *usual = majority_state(view, job);
    struct text_table table = text_table_new(
        view->arena,
        ">RANK|ROLE|>NODE|>PID|STATE|>CPU|>MEMORY|>STEP|>STEPS/S|SECTION|STANDBY|NOTE");
    int shown = 0;
    for (int i = 0; i < job->rank_count && !(is_cut && shown == MAX_ROWS_SHOWN); i++) {
        const struct rank_status *rank = &job->ranks[i];
        bool stands_out = !text_equal(rank_state_text(view, rank), usual) || *rank_note(view, rank);
        if (!rank_choice_has(view->ranks, rank->rank) || (is_cut && i > 0 && !stands_out))
            continue;
        add_rank(view, &table, rank, job->node_count > 1);
        shown++;
    }
    text_table_write(&table, view->out, view->width);
    if (!is_cut)
        return;
    const char *state = shown < MAX_ROWS_SHOWN ? arena_printf(view->arena, " (%s)", usual) : "";
    write_paragraph(view, "%d more ranks%s; --rank LIST or --all shows them.",
                    job->rank_count - shown, state);
}

static void write_servers(const struct status_view *view, const struct job_status *job)
{
    struct arena *arena = view->arena;
    struct text_table table = text_table_new(
        arena, ">SERVER|>ROWS|>SIZE|>KEYS PULLED/S|>KEYS PUSHED/S|>LAST SAVE|>FAILED SAVES");
    const char *save_error = "";
    for (int i = 0; i < job->rank_count; i++) {
        const struct server_status *server = job->ranks[i].server;
        if (!server || !rank_choice_has(view->ranks, job->ranks[i].rank))
            continue;
        const char *age = format_duration(arena, server->last_save_age);
        text_table_add(&table, integer(view, job->ranks[i].index), integer(view, server->rows),
                       format_bytes(arena, (double)server->bytes),
                       format_si(arena, (double)server->pulled_keys_per_second),
                       format_si(arena, (double)server->pushed_keys_per_second),
                       *age ? arena_printf(arena, "%s ago", age) : "",
                       server->failed_saves ? integer(view, server->failed_saves) : "");
        if (!*save_error)
            save_error = printable(view, server->save_error);
    }
    text_table_write(&table, view->out, view->width);
    if (*save_error)
        write_paragraph(view, "The latest periodic save failed: %s", save_error);
}

/* Too many are left to the nodes' table, which has each node's mean. */
static void write_gpus(const struct status_view *view, const struct job_status *job)
{
    struct text_table table = text_table_new(view->arena, ">GPU|>NODE|>BUSY|>MEMORY|>OF|NAME");
    int count = 0;
    for (int i = 0; i < job->node_count; i++) {
        const struct node_status *node = &job->nodes[i];
        count += node->gpu_count;
        for (int j = 0; j < node->gpu_count; j++) {
            const struct gpu_sample *gpu = &node->gpus[j];
            text_table_add(&table, integer(view, gpu->index),
                           job->node_count > 1 ? node_number(view, node) : "",
                           percent(view, gpu->busy_percent),
                           format_bytes(view->arena, (double)gpu->memory_used_bytes),
                           format_bytes(view->arena, (double)gpu->memory_total_bytes),
                           printable(view, gpu->name));
        }
    }
    if (count <= MAX_ROWS_SHOWN || view->shows_all)
        text_table_write(&table, view->out, view->width);
}

static void write_restarts(const struct status_view *view, const struct job_status *job)
{
    struct arena *arena = view->arena;
    bool is_cut = job->restart_count > MAX_RESTARTS_SHOWN && !view->shows_all;
    int first = is_cut ? job->restart_count - MAX_RESTARTS_SHOWN : 0;
    struct text_table table = text_table_new(arena, "RESTART|>FROM GEN|>TOOK|>STEPS LOST|CAUSE");
    for (int i = first; i < job->restart_count; i++) {
        const struct restart_status *restart = &job->restarts[i];
        const char *took = format_duration(arena, restart->recovery);
        if (text_equal(restart->recovery_until, progress_sign_names[SIGN_OUTPUT]))
            took = arena_printf(arena, "%s to first output", took);
        text_table_add(&table, format_time(arena, restart->time),
                       integer(view, restart->generation), took, integer(view, restart->lost_steps),
                       printable(view, restart->cause));
    }
    text_table_write(&table, view->out, view->width);
    if (is_cut)
        write_paragraph(view, "--all shows the %d earlier one%s.", first, plural(first));
}

void status_view_job(const struct status_view *view, const struct job_status *job)
{
    write_header(view, job);
    write_nodes(view, job);
    write_ranks(view, job);
    write_servers(view, job);
    write_gpus(view, job);
    write_restarts(view, job);
}

/* The list of jobs. */

static void write_jobs(const struct status_view *view, const struct job_list *list)
{
    struct text_table table =
        text_table_new(view->arena, "JOB|NAME|STATE|STARTED|>TIME|>RANKS|>GEN|>STEP|>QUIET|SCRIPT");
    for (int i = 0; i < list->job_count; i++) {
        const struct job_status *job = &list->jobs[i];
        const char *script = printable(view, job->script), *slash = strrchr(script, '/');
        text_table_add(&table, printable(view, job->name), chosen_label(view, job),
                       short_state(view, job), format_time(view->arena, job->started),
                       job->state == RUN_ELSEWHERE ? "" : lifetime(view, job),
                       integer(view, job->active_ranks), integer(view, job->generation),
                       integer(view, job->step), format_duration(view->arena, job->progress_age),
                       slash ? slash + 1 : script);
    }
    text_table_write(&table, view->out, view->width);
}

static void write_submissions(const struct status_view *view, const struct job_list *list)
{
    struct text_table table = text_table_new(view->arena, "SUBMITTED JOB|TO|AT|LAST SEEN|SCRIPT");
    for (int i = 0; i < list->submission_count; i++) {
        const struct submission_status *job = &list->submissions[i];
        const char *end = "not ended";
        if (job->exit_status >= 0)
            end = arena_printf(view->arena, "ended with status %d", job->exit_status);
        text_table_add(&table, printable(view, job->id), printable(view, job->back_end),
                       format_time(view->arena, job->submitted), end, printable(view, job->script));
    }
    text_table_write(&table, view->out, view->width);
}

void status_view_list(const struct status_view *view, const struct job_list *list)
{
    bool any_runs = false;
    for (int i = 0; i < list->job_count; i++) {
        enum run_state state = list->jobs[i].state;
        any_runs |= state != RUN_ENDED && state != RUN_KILLED && state != RUN_ELSEWHERE;
    }
    if (!any_runs)
        write_paragraph(view, "None of your jobs is running on this machine.%s",
                        list->job_count > 0 && !view->shows_all ? " The latest:" : "");
    write_jobs(view, list);
    write_submissions(view, list);
    if (!view->shows_hint || list->job_count == 0)
        return;
    const char *dash = strrchr(printable(view, list->jobs[list->job_count - 1].name), '-');
    if (dash) {
        buffer_add(view->out, "\n");
        write_paragraph(view, "For more on one: longboat status %s", dash + 1);
    }
}
