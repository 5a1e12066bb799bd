/* `longboat serve`: a parameter server with no script around it. */
#include "base/log.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/opt_info.h"
#include "job/secrets.h"
#include "ps/fleet/fleet.h"
#include "ps/fleet/signals.h"

#include <signal.h>
#include <unistd.h>

static const struct option_def definitions[] = {
    {"listen port", .value = "[HOST:]PORT",
     .help = "Where a lone server listens: on HOST's address only, on all for 0.0.0.0, and "
             "otherwise on loopback. Port 0, the default, is a free one."},
    {"servers", .value = "LIST",
     .help = "All servers as HOST:PORT,HOST:PORT, in the order that workers are given."},
    {"index", .kind = OPTION_INTEGER, .value = "N", .max = MAX_SERVERS - 1,
     .help = "This server's index in --servers, from 0."},
    {"threads", .kind = OPTION_INTEGER, .value = "N", .min = 1, .max = MAX_SHARDS,
     .help = "Threads for the tables. Otherwise one for each core, up to 16."},
    {"memory-limit", .value = "SIZE", .help = "For this server's sparse tables, such as 32GiB."},
    {"root", .kind = OPTION_PATH, .value = "DIR",
     .help = "Saves and loads stay under it. Otherwise the working directory."},
    {"checkpoint-dir", .kind = OPTION_PATH, .value = "DIR",
     .help = "Resume from this directory, and save to it when told to end."},
    {"checkpoint-interval", .kind = OPTION_SECONDS, .value = "SECONDS",
     .help = "Also save to it this often."},
    {"help", .letter = 'h', .kind = OPTION_SWITCH, .help = "Show this help."},
    {0},
};

static const struct option_group group = {NULL, definitions, TIER_NATIVE};

static bool read_settings(struct ps_settings *settings, const struct options *options,
                          struct error *error)
{
    const struct option_value *limit = option(options, "memory-limit");
    if (!opt_info_read(settings, options, error))
        return false;
    if (limit->text && !size_parse(limit->text, &settings->memory_limit))
        return option_fail(limit, error, "a size such as 32GiB");
    if (option(options, "threads")->text)
        settings->threads = (int)option(options, "threads")->number;
    if (option(options, "root")->text)
        settings->root = option(options, "root")->text;
    if (option(options, "checkpoint-dir")->text)
        settings->checkpoints.dir = option(options, "checkpoint-dir")->text;
    if (option(options, "checkpoint-interval")->text)
        settings->checkpoints.interval = option(options, "checkpoint-interval")->number;
    return ps_settings_check(settings, error);
}

static bool read_lone_endpoint(struct fleet_role *role, struct arena *arena,
                               const struct option_value *address, struct error *error)
{
    struct endpoint *own = role->endpoints = arena_alloc(arena, 1, sizeof *own);
    role->servers = 1;
    role->binds_host = true;
    own->host = "127.0.0.1";
    if (!address->text || text_to_int(address->text, 0, MAX_PORT, &own->port))
        return true;
    if (!endpoint_parse(arena, address->text, own) || own->port < 0 ||
        !host_is_valid_or_ipv6(own->host))
        return option_fail(address, error, "a port, or HOST:PORT");
    return true;
}

static bool read_role(struct fleet_role *role, const struct options *options, const struct env *env,
                      struct error *error)
{
    const struct option_value *address = option(options, "listen");
    const struct option_value *servers = option(options, "servers");
    const struct option_value *index = option(options, "index");
    if (!address->text && !servers->text && env_get_or(env, "TRAINING_ROLE", NULL)) {
        if (!fleet_role_read(role, options->arena, env, error))
            return false;
        if (!role->is_server)
            return fail_invalid(error,
                                "this process was started as a trainer, and serve is for servers");
        return true;
    }
    *role = (struct fleet_role){
        .kind = ROLE_STANDALONE, .is_server = true, .index = (int)index->number};
    if ((address->text && servers->text) || !servers->text != !index->text)
        return fail_invalid(error,
                            "give --listen for a lone server, or both --servers and --index");
    if (!servers->text)
        return read_lone_endpoint(role, options->arena, address, error);
    if (!fleet_role_read_servers(role, options->arena, servers->text, servers->source, error))
        return false;
    if (role->index >= role->servers)
        return option_fail(index, error, "an index into --servers, from 0");
    return true;
}

static bool start(lb_fleet *fleet, const struct options *options, struct error *error)
{
    struct env env = env_from(options->arena, environ);
    struct fleet_role *role = &fleet->role;
    if (options->operands.count > 0)
        return fail_invalid(
            error, "serve runs no script, and '%s' is no option; the tables come from --config",
            options->operands.items[0]);
    if (!read_settings(&fleet->settings, options, error) ||
        !read_role(role, options, &env, error) ||
        !secret_read_token(options, &env, &role->token, error) ||
        !fleet_start_serving(fleet, error))
        return false;
    struct endpoint own = role->endpoints[role->index];
    if (!role->token && role->kind != ROLE_IN_JOB)
        log_warning(
            "this server has no token, as asked, so anyone who can reach it can read and change "
            "its tables");
    log_info("serving %d table%s at %s", fleet->settings.config.table_count,
             plural(fleet->settings.config.table_count),
             endpoint_format(options->arena, own.host, own.port));
    return true;
}

/* As a container's first process, this one would otherwise ignore it. */
static void exit_on_signal(int number)
{
    // NOLINTNEXTLINE(bugprone-signal-handler): it reads an atomic flag
    _exit(signals_save_has_failed() ? STATUS_INTERNAL : STATUS_SIGNAL_BASE + number);
}

static int serve(struct invocation *invocation)
{
    struct error error;
    lb_fleet *fleet = fleet_new();
    signal(SIGPIPE, SIG_IGN);
    signal(SIGTERM, exit_on_signal);
    signal(SIGINT, exit_on_signal);
    signal(SIGQUIT, exit_on_signal);
    if (signal(SIGHUP, exit_on_signal) == SIG_IGN) /* nohup */
        signal(SIGHUP, SIG_IGN);
    int status = start(fleet, &invocation->options, &error) ? 0 : error_report(&error);
    while (status == 0 && fleet->role.kind != ROLE_IN_JOB)
        pause();
    if (status == 0 && lb_stop(fleet) != LB_OK) {
        log_error("%s", lb_last_error());
        status = STATUS_INTERNAL;
    }
    lb_fleet_close(fleet);
    return status;
}

const struct cli_command serve_command = {
    .name = "serve",
    .operands = "",
    .summary = "Run a parameter server with no script",
    .description = "Serves the tables of --config until it is told to end. Started as a server of "
                   "a job, it takes its index from the launcher and ends with the workers. Options "
                   "override the file.",
    .options =
        (const struct option_group *const[]){&opt_info_options, &group, &token_options, NULL},
    .run = serve,
};
