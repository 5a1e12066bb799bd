#include "submit/launcher_argv.h"

#include "base/log.h"
#include "base/range.h"
#include "base/text.h"
#include "job/paddle/paddle.h"
#include "job/paddle/ps.h"
#include "job/torchrun/torchrun.h"

#include <string.h>
#include <strings.h>

static const struct option_value *named(const struct launcher_argv *line, const char *name)
{
    return option(&line->options, name);
}

static bool has(const struct launcher_argv *line, const char *name)
{
    return named(line, name)->source && !text_is_blank(named(line, name)->text);
}

static bool is_one_of(const struct launcher_argv *line, const struct option_value *value,
                      const char *names)
{
    struct strlist list = strlist_split(line->options.arena, names, ' ');
    for (int i = 0; i < list.count; i++)
        if (named(line, list.items[i]) == value)
            return true;
    return false;
}

static bool has_legacy_etcd(const struct launcher_argv *line)
{
    return !line->is_torchrun && has(line, "elastic_server");
}

static bool lists_nodes(const struct launcher_argv *line)
{
    return !line->is_torchrun && (has(line, "servers") || has_legacy_etcd(line) ||
                                  (has(line, "ips") && !has(line, "master")));
}

static bool uses_etcd(const struct launcher_argv *line)
{
    const char *text = named(line, line->is_torchrun ? "rdzv-backend" : "master")->text;
    return text && strncasecmp(text, "etcd", strlen("etcd")) == 0 &&
           (line->is_torchrun || strstr(text, "://"));
}

static bool read_size(const struct launcher_argv *line, struct topology *topology,
                      struct error *error)
{
    const struct option_value *size = named(line, has_legacy_etcd(line) ? "np" : "nnodes");
    int fewest, most;
    if (!size->source || strcasecmp(size->text, "auto") == 0)
        return true;
    if (!range_parse(size->text, ':', 1, MAX_NODES, &fewest, &most))
        return option_fail(size, error, "a number of nodes, or MIN:MAX");
    if (!topology->nodes) {
        topology->min_nodes = fewest;
        topology->nodes = most;
    } else if (most != topology->nodes) {
        log_info("the backend file asks for %d node%s, which overrides %s %s", topology->nodes,
                 plural(topology->nodes), size->source, size->text);
    }
    return true;
}

static bool parse(struct arena *arena, struct launcher_argv *line, const struct strlist *words,
                  struct error *error)
{
    const char *const nothing[] = {NULL};
    return options_parse(&line->options, arena,
                         line->is_torchrun ? torchrun_options : paddle_options,
                         words->count ? words->items : nothing, error);
}

bool line_read(struct arena *arena, const struct strlist *words, const struct strlist *more,
               struct launcher_argv *line, struct topology *topology, struct error *error)
{
    const char *command = words->count ? words->items[0] : "";
    line->is_torchrun = text_equal(command, "torchrun");
    if (!line->is_torchrun && !text_equal(command, "run"))
        return fail_invalid(
            error,
            "the line to submit starts with run or torchrun, not '%s'; try 'longboat "
            "submit ... -- run %s'",
            command,
            text_starts(command, "python") && words->count > 1 ? words->items[1] : command);
    if (!parse(arena, line, more, error))
        return fail_invalid(error, "the backend file's launcher options: %s",
                            arena_strdup(arena, error->message));
    if (line->options.operands.count > 0)
        return fail_invalid(error, "the backend file's launcher options: '%s' is no option",
                            line->options.operands.items[0]);
    struct strlist all = {0};
    for (int i = 0; i < more->count; i++)
        strlist_add(arena, &all, more->items[i]);
    for (int i = 1; i < words->count; i++)
        strlist_add(arena, &all, words->items[i]);
    if (!parse(arena, line, &all, error))
        return false;
    if (line->options.operands.count == 0 || named(line, "help")->source)
        return fail_invalid(
            error, "the line to submit needs a script to run; see 'longboat %s --help'", command);
    if (named(line, "dry-run")->source)
        return fail_invalid(error, "--dry-run goes before the '--', as an option of submit");
    return read_size(line, topology, error);
}

const char *line_python_file(const struct launcher_argv *line)
{
    const char *script = line->options.operands.items[0];
    bool is_searched_for =
        line->is_torchrun && (named(line, "module")->number || named(line, "no-python")->number);
    return text_ends(script, ".py") && !is_searched_for ? script : NULL;
}

static int count_given(const struct launcher_argv *line, const char *name)
{
    int count = 1;
    return !has(line, name) || text_to_int(named(line, name)->text, 0, MAX_WORKERS, &count) ? count
                                                                                            : 0;
}

static bool wants_servers(const struct launcher_argv *line)
{
    return !line->is_torchrun && paddle_wants_ps(&line->options);
}

void line_fold_nodes(const struct launcher_argv *line, struct topology *topology)
{
    int nodes = topology->nodes;
    topology->nodes = topology->min_nodes = 1;
    if (nodes <= 1 || topology->servers || lists_nodes(line))
        return;
    log_info("the job's %d nodes run as one on this machine", nodes);
    if (wants_servers(line)) {
        topology->servers = nodes * count_given(line, "server_num");
        topology->trainers = nodes * count_given(line, "trainer_num");
    } else {
        topology->workers =
            nodes * (topology->workers ? topology->workers : count_given(line, "nproc_per_node"));
    }
}

static bool is_legacy(const struct launcher_argv *line)
{
    return !line->is_torchrun && paddle_is_legacy_line(&line->options);
}

static bool check_shape(const struct launcher_argv *line, const struct topology *topology,
                        struct error *error)
{
    if (topology->servers && (line->is_torchrun || is_legacy(line) || lists_nodes(line)))
        return fail_invalid(error,
                            "the backend file's servers and trainers need a line of 'longboat "
                            "run' with no lists and no legacy option; else give only its nodes");
    if (topology->workers && !topology->servers && wants_servers(line))
        return fail_invalid(error,
                            "the backend file's workers are those of a collective job; give this "
                            "one servers and trainers");
    if (topology->nodes > 1 && is_legacy(line) && !lists_nodes(line))
        return fail_invalid(error,
                            "the nodes of Paddle's older launchers do not find each other; list "
                            "them with --ips, or leave out --compat and the legacy options");
    return true;
}

static bool is_given_by_seat(const struct launcher_argv *line, const struct option_value *value,
                             const struct node_job *job)
{
    if ((job->topology.servers && is_one_of(line, value, "server_num trainer_num")) ||
        ((job->topology.servers || job->topology.workers) &&
         is_one_of(line, value, "nproc_per_node")))
        return true;
    if (job->lists_nodes)
        return false;
    if (line->is_torchrun)
        return is_one_of(line, value,
                         "nnodes standalone master-addr master-port node-rank local-addr") ||
               (!job->uses_etcd && is_one_of(line, value, "rdzv-backend rdzv-endpoint"));
    /* An RPC job wants a --master even where it does not open it. */
    return is_one_of(line, value, "nnodes rank host ips") ||
           (!job->uses_etcd && job->topology.nodes > 1 && is_one_of(line, value, "master"));
}

bool line_hand_over(const struct launcher_argv *line, struct node_job *job, struct error *error)
{
    struct arena *arena = line->options.arena;
    if (!check_shape(line, &job->topology, error))
        return false;
    job->command = line->is_torchrun ? "torchrun" : "run";
    job->operands = line->options.operands;
    job->lists_nodes = lists_nodes(line);
    job->uses_etcd = uses_etcd(line);
    for (int i = 0; i < line->options.count; i++) {
        const struct option_value *value = &line->options.values[i];
        if (value->source && !is_given_by_seat(line, value, job))
            strlist_add(arena, &job->options, option_value_as_word(arena, value));
    }
    const char *name = line->is_torchrun ? "rdzv-id" : "job_id";
    if (job->topology.nodes > 1 && !is_legacy(line) && !has(line, name))
        strlist_add(arena, &job->options, arena_printf(arena, "--%s=%s", name, job->id));
    return true;
}

static struct launcher_argv *read_again(struct arena *arena, const struct node_job *job)
{
    struct launcher_argv *line = arena_alloc(arena, 1, sizeof *line);
    line->is_torchrun = text_equal(job->command, "torchrun");
    parse(arena, line, &job->options, &(struct error){0}); /* as it has been once before */
    return line;
}

struct options *line_of_job(struct arena *arena, const struct node_job *job)
{
    return &read_again(arena, job)->options;
}

bool line_counts_workers(struct arena *arena, const struct node_job *job)
{
    const struct launcher_argv *line = read_again(arena, job);
    return job->topology.workers || job->topology.servers || has(line, "nproc_per_node") ||
           (!line->is_torchrun && has(line, "devices")) || wants_servers(line) || is_legacy(line);
}
