#include "submit/launcher_argv.h"

#include "base/buffer.h"
#include "base/log.h"
#include "base/shell_words.h"
#include "base/text.h"
#include "job/deepspeed/deepspeed.h"
#include "job/deepspeed/exports.h"
#include "job/paddle/paddle.h"
#include "job/paddle/ps.h"
#include "job/rdzv_options.h"
#include "job/torchrun/torchrun.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

static bool is_paddle(const struct launcher_argv *launcher)
{
    return text_equal(launcher->command, "run");
}

static bool is_deepspeed(const struct launcher_argv *launcher)
{
    return text_equal(launcher->command, "deepspeed");
}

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
    return is_paddle(launcher) && is_given(launcher, "elastic_server");
}

static bool lists_nodes(const struct launcher_argv *launcher)
{
    return is_paddle(launcher) && (is_given(launcher, "servers") || has_legacy_etcd(launcher) ||
                                   (is_given(launcher, "ips") && !is_given(launcher, "master")));
}

static bool uses_etcd(const struct launcher_argv *launcher)
{
    bool has_backend = !is_paddle(launcher) && !is_deepspeed(launcher);
    const char *endpoint = is_paddle(launcher) ? "master" : "rdzv-endpoint";
    const char *text = get_option(launcher, has_backend ? "rdzv-backend" : endpoint)->text;
    return text && strncasecmp(text, "etcd", strlen("etcd")) == 0 &&
           (has_backend || strstr(text, "://"));
}

static bool read_node_count(const struct launcher_argv *launcher, struct topology *topology,
                            struct error *error)
{
    const struct option_value *size =
        get_option(launcher, has_legacy_etcd(launcher) ? "np" : "nnodes");
    if (is_deepspeed(launcher) && get_option(launcher, "num_nodes")->number > 0)
        size = get_option(launcher, "num_nodes");
    struct node_count count;
    if (!size->source || strcasecmp(size->text, "auto") == 0)
        return true;
    if (!node_count_parse(launcher->options.arena, size->text, &count))
        return option_fail(size, error, NODE_COUNT_FORMS);
    if (!topology->nodes) {
        topology->min_nodes = count.min;
        topology->nodes = count.max;
        topology->sizes = count.sizes;
    } else if (count.sizes && !topology->sizes) {
        /* The file says how many nodes to get, and the list which sizes the script can run on. */
        if (topology->nodes < count.min)
            return fail_invalid(error, "the backend file asks for %d node%s, too few for %s %s",
                                topology->nodes, plural(topology->nodes), size->source, size->text);
        topology->min_nodes = count.min;
        topology->sizes = count.sizes;
    } else if (count.max != topology->nodes) {
        log_info("the backend file asks for %d node%s, which overrides %s %s", topology->nodes,
                 plural(topology->nodes), size->source, size->text);
    }
    return true;
}

static bool parse(struct arena *arena, struct launcher_argv *launcher, const struct strlist *argv,
                  struct error *error)
{
    const char *const nothing[] = {NULL};
    const struct option_group *const *table = is_paddle(launcher)      ? paddle_options
                                              : is_deepspeed(launcher) ? deepspeed_options
                                                                       : torchrun_options;
    return options_parse(&launcher->options, arena, table, argv->count ? argv->items : nothing,
                         error);
}

/* The back end chooses the hosts and reaches them. */
static bool check_deepspeed_line(const struct launcher_argv *launcher, struct error *error)
{
    const struct option_value *hostfile = get_option(launcher, "hostfile");
    for (int i = 0; i < launcher->options.count; i++) {
        const struct option_value *value = &launcher->options.values[i];
        if (!value->source || text_is_blank(value->text))
            continue;
        bool names_hosts = is_one_of(launcher, value, "include exclude") &&
                           (!text_starts(value->text, "localhost") || strchr(value->text, '@'));
        if (names_hosts || (value == hostfile && !deepspeed_is_no_hostfile(value->text)) ||
            is_one_of(launcher, value, "ssh_port venv_script force_multi launcher_args"))
            return fail_invalid(error,
                                "%s is for the hosts that 'longboat deepspeed' starts itself; run "
                                "that with no 'submit', or leave the hosts to the back end",
                                value->source);
    }
    return true;
}

bool launcher_argv_parse(struct arena *arena, const struct strlist *argv,
                         const struct strlist *defaults, struct launcher_argv *launcher,
                         struct node_job *job, struct error *error)
{
    const char *command = argv->count ? argv->items[0] : "";
    launcher->command = command;
    if (!is_launcher_command(command))
        return fail_invalid(
            error,
            "the line to submit starts with run, torchrun or deepspeed, not '%s'; try 'longboat "
            "submit ... -- run %s'",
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
    if (!parse(arena, launcher, &all, error) ||
        !options_inherit(&launcher->options, getenv(OPTIONS_VARIABLE), paddle_options, error))
        return false;
    if (launcher->options.operands.count == 0 || get_option(launcher, "help")->source)
        return fail_invalid(
            error, "the line to submit needs a script to run; see 'longboat %s --help'", command);
    if (get_option(launcher, "dry-run")->number)
        return fail_invalid(error, "--dry-run goes before the '--', as an option of submit");
    if (is_deepspeed(launcher) && !check_deepspeed_line(launcher, error))
        return false;
    job->command = command;
    job->operands = launcher->options.operands;
    job->lists_nodes = lists_nodes(launcher);
    job->uses_etcd = uses_etcd(launcher);
    return read_node_count(launcher, &job->topology, error);
}

const char *launcher_argv_python_file(const struct launcher_argv *launcher)
{
    const char *script = launcher->options.operands.items[0];
    bool is_searched_for = !is_paddle(launcher) && (get_option(launcher, "module")->number ||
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
    return is_paddle(launcher) && paddle_wants_ps(&launcher->options);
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
        topology->workers =
            nodes * (topology->workers
                         ? topology->workers
                         : count_given(launcher, worker_count_option(launcher->command)));
    }
}

static bool is_legacy(const struct launcher_argv *launcher)
{
    return is_paddle(launcher) && paddle_is_legacy_line(&launcher->options);
}

static bool check_topology(const struct launcher_argv *launcher, const struct topology *topology,
                           struct error *error)
{
    if (topology->servers && (!is_paddle(launcher) || is_legacy(launcher) || lists_nodes(launcher)))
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

/* Those that give the number of workers on a node. */
static const char *worker_options(const struct launcher_argv *launcher)
{
    return is_deepspeed(launcher) ? "num_gpus include exclude slots" : "nproc_per_node";
}

static bool differs_by_node(const struct launcher_argv *launcher, const struct option_value *value,
                            const struct node_job *job)
{
    if ((job->topology.servers && is_one_of(launcher, value, "server_num trainer_num")) ||
        ((job->topology.servers || job->topology.workers) &&
         is_one_of(launcher, value, worker_options(launcher))))
        return true;
    if (job->lists_nodes)
        return false;
    if (is_deepspeed(launcher))
        return is_one_of(launcher, value,
                         "nnodes num_nodes master_addr node_rank local-addr hostfile no_ssh") ||
               (!job->uses_etcd && is_one_of(launcher, value, "rdzv-endpoint"));
    if (!is_paddle(launcher))
        return is_one_of(launcher, value,
                         "nnodes standalone master-addr master-port node-rank local-addr") ||
               (!job->uses_etcd && is_one_of(launcher, value, "rdzv-backend rdzv-endpoint"));
    /* An RPC job wants a --master even where it does not open it. */
    return is_one_of(launcher, value, "nnodes rank host ips") ||
           (!job->uses_etcd && job->topology.nodes > 1 && is_one_of(launcher, value, "master"));
}

/* The command gets the submitter's value of each variable that it names and the node lacks. */
static const char *with_its_variables(struct arena *arena, const char *command)
{
    struct buffer text = {0};
    for (const char *at = command; (at = strchr(at, '$'));) {
        at += 1 + (at[1] == '{');
        const char *name = arena_strndup(arena, at, shell_name_length(at));
        const char *value = *name ? getenv(name) : NULL;
        if (value && text_equal(text_as_utf8(arena, value), value))
            buffer_printf(&text, "[ \"${%s+set}\" ] || export %s=%s; ", name, name,
                          text_shell_quote(arena, value));
    }
    buffer_add(&text, command);
    return buffer_finish(&text, arena);
}

/* An inherited option stays one, so that a node passes it over where it has no effect. The ssh back
 * end has a --rejoin-timeout of its own to override. */
static void add_options(const struct launcher_argv *launcher, struct node_job *job)
{
    struct arena *arena = launcher->options.arena;
    struct strlist inherited = {0};
    for (int i = 0; i < launcher->options.count; i++) {
        const struct option_value *given = &launcher->options.values[i];
        struct option_value value = *given;
        if (!value.source || differs_by_node(launcher, given, job))
            continue;
        if (is_one_of(launcher, given, "on-event"))
            value.text = with_its_variables(arena, value.text);
        bool is_flag = !value.is_inherited || is_one_of(launcher, given, "on-event rejoin-timeout");
        strlist_add(arena, is_flag ? &job->options : &inherited,
                    option_value_as_word(arena, &value));
    }
    job->variables.arena = arena;
    if (inherited.count > 0)
        env_set(&job->variables, SUBMITTED_OPTIONS_VARIABLE, shell_words_join(arena, &inherited));
}

bool launcher_argv_to_job(const struct launcher_argv *launcher, struct node_job *job,
                          struct error *error)
{
    struct arena *arena = launcher->options.arena;
    if (!check_topology(launcher, &job->topology, error))
        return false;
    add_options(launcher, job);
    if (is_deepspeed(launcher)) /* a node may have a /job/hostfile */
        strlist_add(arena, &job->options, "--hostfile=none");
    const char *name = is_paddle(launcher) ? "job_id" : "rdzv-id";
    if (job->topology.nodes > 1 && !is_legacy(launcher) && !is_given(launcher, name))
        strlist_add(arena, &job->options, arena_printf(arena, "--%s=%s", name, job->id));
    return true;
}

static struct launcher_argv *parse_job_options(struct arena *arena, const struct node_job *job)
{
    struct launcher_argv *launcher = arena_alloc(arena, 1, sizeof *launcher);
    launcher->command = job->command;
    struct error ignored; /* they have been checked */
    parse(arena, launcher, &job->options, &ignored);
    options_inherit(&launcher->options, env_get(&job->variables, SUBMITTED_OPTIONS_VARIABLE),
                    paddle_options, &ignored);
    return launcher;
}

struct options *launcher_options_of(struct arena *arena, const struct node_job *job)
{
    return &parse_job_options(arena, job)->options;
}

bool launcher_has_worker_count(struct arena *arena, const struct node_job *job)
{
    const struct launcher_argv *launcher = parse_job_options(arena, job);
    struct strlist names = strlist_split(arena, worker_options(launcher), ' ');
    for (int i = 0; i < names.count; i++)
        if (is_given(launcher, names.items[i]))
            return true;
    return job->topology.workers || job->topology.servers ||
           (is_paddle(launcher) && is_given(launcher, "devices")) || wants_servers(launcher) ||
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
