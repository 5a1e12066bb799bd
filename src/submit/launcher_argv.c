#include "submit/launcher_argv.h"

#include "base/log.h"
#include "base/range.h"
#include "base/text.h"
#include "job/paddle/paddle.h"
#include "job/paddle/ps.h"
#include "job/rdzv_options.h"
#include "job/torchrun/torchrun.h"

#include <string.h>
#include <strings.h>

static const struct option_value *get_option(const struct launcher_argv *launcher, const char *name)
{
    return option(&launcher->options, name);
}

static bool is_given(const struct launcher_argv *launcher, const char *name)
{
    return get_option(launcher, name)->source && !text_is_blank(get_option(launcher, name)->text);
}

static bool is_one_of(const struct launcher_argv *launcher, const struct option_value *value,
                      const char *names)
{
    struct strlist list = strlist_split(launcher->options.arena, names, ' ');
    for (int i = 0; i < list.count; i++)
        if (get_option(launcher, list.items[i]) == value)
            return true;
    return false;
}

static bool has_legacy_etcd(const struct launcher_argv *launcher)
{
    return !launcher->is_torchrun && is_given(launcher, "elastic_server");
}

static bool lists_nodes(const struct launcher_argv *launcher)
{
    return !launcher->is_torchrun && (is_given(launcher, "servers") || has_legacy_etcd(launcher) ||
                                      (is_given(launcher, "ips") && !is_given(launcher, "master")));
}

static bool uses_etcd(const struct launcher_argv *launcher)
{
    const char *text =
        get_option(launcher, launcher->is_torchrun ? "rdzv-backend" : "master")->text;
    return text && strncasecmp(text, "etcd", strlen("etcd")) == 0 &&
           (launcher->is_torchrun || strstr(text, "://"));
}

static bool read_node_count(const struct launcher_argv *launcher, struct topology *topology,
                            struct error *error)
{
    const struct option_value *size =
        get_option(launcher, has_legacy_etcd(launcher) ? "np" : "nnodes");
    int min, max;
    if (!size->source || strcasecmp(size->text, "auto") == 0)
        return true;
    if (!range_parse(size->text, ':', 1, MAX_NODES, &min, &max))
        return option_fail(size, error, "a number of nodes, or MIN:MAX");
    if (!topology->nodes) {
        topology->min_nodes = min;
        topology->nodes = max;
    } else if (max != topology->nodes) {
        log_info("the backend file asks for %d node%s, which overrides %s %s", topology->nodes,
                 plural(topology->nodes), size->source, size->text);
    }
    return true;
}

static bool parse(struct arena *arena, struct launcher_argv *launcher, const struct strlist *argv,
                  struct error *error)
{
    const char *const nothing[] = {NULL};
    return options_parse(&launcher->options, arena,
                         launcher->is_torchrun ? torchrun_options : paddle_options,
                         argv->count ? argv->items : nothing, error);
}

bool launcher_argv_parse(struct arena *arena, const struct strlist *argv,
                         const struct strlist *defaults, struct launcher_argv *launcher,
                         struct node_job *job, struct error *error)
{
    const char *command = argv->count ? argv->items[0] : "";
    launcher->is_torchrun = text_equal(command, "torchrun");
    if (!launcher->is_torchrun && !text_equal(command, "run"))
        return fail_invalid(
            error,
            "the line to submit starts with run or torchrun, not '%s'; try 'longboat submit ... -- "
            "run %s'",
            command, text_starts(command, "python") && argv->count > 1 ? argv->items[1] : command);
    if (!parse(arena, launcher, defaults, error))
        return fail_invalid(error, "the backend file's launcher options: %s",
                            arena_strdup(arena, error->message));
    if (launcher->options.operands.count > 0)
        return fail_invalid(error, "the backend file's launcher options: '%s' is no option",
                            launcher->options.operands.items[0]);
    struct strlist all = {0};
    strlist_extend(arena, &all, defaults);
    for (int i = 1; i < argv->count; i++)
        strlist_add(arena, &all, argv->items[i]);
    if (!parse(arena, launcher, &all, error))
        return false;
    if (launcher->options.operands.count == 0 || get_option(launcher, "help")->source)
        return fail_invalid(
            error, "the line to submit needs a script to run; see 'longboat %s --help'", command);
    if (get_option(launcher, "dry-run")->source)
        return fail_invalid(error, "--dry-run goes before the '--', as an option of submit");
    job->command = launcher->is_torchrun ? "torchrun" : "run";
    job->operands = launcher->options.operands;
    job->lists_nodes = lists_nodes(launcher);
    job->uses_etcd = uses_etcd(launcher);
    return read_node_count(launcher, &job->topology, error);
}

const char *launcher_argv_python_file(const struct launcher_argv *launcher)
{
    const char *script = launcher->options.operands.items[0];
    bool is_searched_for = launcher->is_torchrun && (get_option(launcher, "module")->number ||
                                                     get_option(launcher, "no-python")->number);
    return text_ends(script, ".py") && !is_searched_for ? script : NULL;
}

static int count_given(const struct launcher_argv *launcher, const char *name)
{
    int count = 1;
    if (is_given(launcher, name) &&
        !text_to_int(get_option(launcher, name)->text, 0, MAX_WORKERS, &count))
        return 0;
    return count;
}

static bool wants_servers(const struct launcher_argv *launcher)
{
    return !launcher->is_torchrun && paddle_wants_ps(&launcher->options);
}

void launcher_argv_merge_nodes(const struct launcher_argv *launcher, struct topology *topology)
{
    int nodes = topology->nodes;
    topology->nodes = topology->min_nodes = 1;
    if (nodes <= 1 || topology->servers || lists_nodes(launcher))
        return;
    log_info("the job's %d nodes run as one on this machine", nodes);
    if (wants_servers(launcher)) {
        topology->servers = nodes * count_given(launcher, "server_num");
        topology->trainers = nodes * count_given(launcher, "trainer_num");
    } else {
        topology->workers = nodes * (topology->workers ? topology->workers
                                                       : count_given(launcher, "nproc_per_node"));
    }
}

static bool is_legacy(const struct launcher_argv *launcher)
{
    return !launcher->is_torchrun && paddle_is_legacy_line(&launcher->options);
}

static bool check_topology(const struct launcher_argv *launcher, const struct topology *topology,
                           struct error *error)
{
    if (topology->servers &&
        (launcher->is_torchrun || is_legacy(launcher) || lists_nodes(launcher)))
        return fail_invalid(error,
                            "the backend file's servers and trainers need a line of 'longboat run' "
                            "with no lists and no legacy option; else give only its nodes");
    if (topology->workers && !topology->servers && wants_servers(launcher))
        return fail_invalid(error, "the backend file's workers are those of a collective job; give "
                                   "this one servers and trainers");
    if (topology->nodes > 1 && is_legacy(launcher) && !lists_nodes(launcher))
        return fail_invalid(error,
                            "the nodes of Paddle's older launchers do not find each other; list "
                            "them with --ips, or leave out --compat and the legacy options");
    return true;
}

static bool differs_by_node(const struct launcher_argv *launcher, const struct option_value *value,
                            const struct node_job *job)
{
    if ((job->topology.servers && is_one_of(launcher, value, "server_num trainer_num")) ||
        ((job->topology.servers || job->topology.workers) &&
         is_one_of(launcher, value, "nproc_per_node")))
        return true;
    if (job->lists_nodes)
        return false;
    if (launcher->is_torchrun)
        return is_one_of(launcher, value,
                         "nnodes standalone master-addr master-port node-rank local-addr") ||
               (!job->uses_etcd && is_one_of(launcher, value, "rdzv-backend rdzv-endpoint"));
    /* An RPC job wants a --master even where it does not open it. */
    return is_one_of(launcher, value, "nnodes rank host ips") ||
           (!job->uses_etcd && job->topology.nodes > 1 && is_one_of(launcher, value, "master"));
}

bool launcher_argv_to_job(const struct launcher_argv *launcher, struct node_job *job,
                          struct error *error)
{
    struct arena *arena = launcher->options.arena;
    if (!check_topology(launcher, &job->topology, error))
        return false;
    for (int i = 0; i < launcher->options.count; i++) {
        const struct option_value *value = &launcher->options.values[i];
        if (value->source && !differs_by_node(launcher, value, job))
            strlist_add(arena, &job->options, option_value_as_word(arena, value));
    }
    const char *name = launcher->is_torchrun ? "rdzv-id" : "job_id";
    if (job->topology.nodes > 1 && !is_legacy(launcher) && !is_given(launcher, name))
        strlist_add(arena, &job->options, arena_printf(arena, "--%s=%s", name, job->id));
    return true;
}

static struct launcher_argv *parse_job_options(struct arena *arena, const struct node_job *job)
{
    struct launcher_argv *launcher = arena_alloc(arena, 1, sizeof *launcher);
    launcher->is_torchrun = text_equal(job->command, "torchrun");
    parse(arena, launcher, &job->options, &(struct error){0}); /* it has been checked */
    return launcher;
}

struct options *launcher_options_of(struct arena *arena, const struct node_job *job)
{
    return &parse_job_options(arena, job)->options;
}

bool launcher_has_worker_count(struct arena *arena, const struct node_job *job)
{
    const struct launcher_argv *launcher = parse_job_options(arena, job);
    return job->topology.workers || job->topology.servers || is_given(launcher, "nproc_per_node") ||
           (!launcher->is_torchrun && is_given(launcher, "devices")) || wants_servers(launcher) ||
           is_legacy(launcher);
}

bool launcher_port_range(struct arena *arena, const struct node_job *job, struct port_range *range,
                         struct error *error)
{
    struct job_spec spec = {.arena = arena};
    bool ok = rdzv_read_port_range(&spec, launcher_options_of(arena, job), error);
    *range = spec.ports.range;
    return ok;
}
