#include "submit/ssh/config.h"

#include "base/files.h"
#include "base/shell_words.h"
#include "base/subprocess.h"
#include "base/text.h"
#include "submit/launcher_argv.h"

#include <string.h>

enum {
    /* sshd begins to drop connections at 10 that have yet to log in, and a jump host sees all. */
    PARALLEL_LOGINS = 8,
    MAX_PARALLEL_LOGINS = 1024,
    LOGIN_TIMEOUT = 20000,
    LINK_TIMEOUT = 60000,
    MIN_TIMEOUT = 1000,
};

static bool parse_list(struct arena *arena, const char *source, const char *text,
                       struct hosts *hosts, struct error *error)
{
    return hosts_parse(arena, source, false, text, strlen(text), hosts, error);
}

static bool read_hosts_key(struct arena *arena, const struct value *list, struct hosts *hosts,
                           struct error *error)
{
    struct strlist entries = {0};
    int count = list->kind == VALUE_LIST ? list->count : 1;
    for (int i = 0; i < count; i++) {
        const struct value *entry = list->kind == VALUE_LIST ? list->items[i] : list;
        if (!value_is_scalar(entry))
            return value_fail(entry, error, "expected a host, such as \"gpu1 slots=4\"");
        strlist_add(arena, &entries, entry->text ? entry->text : "");
    }
    return parse_list(arena, arena_printf(arena, "%s:%d: %s", list->file, list->line, list->path),
                      strlist_join(arena, &entries, "\n"), hosts, error);
}

static bool read_hosts(const struct submit_request *request, const struct value *list,
                       const char *hostfile, struct hosts *hosts, struct error *error)
{
    struct arena *arena = request->arena;
    if (request->chosen_hosts) {
        *hosts = *request->chosen_hosts;
        return true;
    }
    if (request->hosts && request->hostfile)
        return fail_invalid(error, "give --hosts or --hostfile, and not both");
    if (request->hosts)
        return parse_list(arena, "--hosts", request->hosts, hosts, error);
    if (request->hostfile)
        return hosts_read_file(arena, request->hostfile, hosts, error);
    if (list && hostfile)
        return value_fail(list, error, "give hosts or a hostfile, and not both");
    if (list)
        return read_hosts_key(arena, list, hosts, error);
    if (hostfile)
        return hosts_read_file(arena, hostfile, hosts, error);
    return fail_invalid(error, "the ssh back end needs hosts: give --hosts or --hostfile, or "
                               "ssh.hosts or ssh.hostfile in the backend file");
}

static void field_timeout(struct fields *section, const char *key, millis *timeout)
{
    field_duration(section, key, timeout);
    if (*timeout < MIN_TIMEOUT)
        field_fail(section, key, "1 second or more");
}

bool ssh_config_read(struct submission *submission, struct fields *section,
                     struct ssh_config *config, struct error *error)
{
    *config = (struct ssh_config){.root = "~/longboat-jobs",
                                  .parallel = PARALLEL_LOGINS,
                                  .login_timeout = LOGIN_TIMEOUT,
                                  .link_timeout = LINK_TIMEOUT};
    const struct value *list = field_yaml(section, "hosts");
    const char *hostfile = NULL;
    field_text(section, "hostfile", &hostfile);
    field_words(section, "command", &config->command);
    if (config->command.count == 0)
        strlist_add(submission->arena, &config->command, "ssh");
    field_words(section, "options", &config->command);
    strlist_extend(submission->arena, &config->command, &submission->request->ssh_options);
    field_text(section, "folder", &config->root);
    if (strpbrk(config->root, ":;"))
        field_fail(section, "folder", "a path with no ':' or ';', since it goes on search paths");
    field_int(section, "parallel", &config->parallel, 1, MAX_PARALLEL_LOGINS);
    field_timeout(section, "login_timeout", &config->login_timeout);
    field_timeout(section, "link_timeout", &config->link_timeout);
    fields_reject_unknown(section);
    if (!fields_ok(section) ||
        !read_hosts(submission->request, list, hostfile, &config->hosts, error))
        return false;
    if (text_starts(config->root, "~/") || text_equal(config->root, "~"))
        config->root += 1 + strspn(config->root + 1, "/");

    struct topology *topology = &submission->job.topology;
    int hosts = config->hosts.count;
    int needed = topology->min_nodes ? topology->min_nodes : topology->nodes;
    if (needed > hosts)
        return fail_invalid(error, "the job needs %d nodes, and only %d host%s given", needed,
                            hosts, hosts == 1 ? " is" : "s are");
    if (!topology->nodes)
        topology->min_nodes = hosts;
    if (!topology->nodes || topology->nodes > hosts)
        topology->nodes = hosts;
    return true;
}

/* In other jobs each node has a rank or a role of its own, which a spare could take from it. */
bool job_takes_any_hosts(const struct node_job *job)
{
    return job->topology.min_nodes < job->topology.nodes && !job->topology.servers &&
           !job->lists_nodes;
}

void ssh_config_fit(struct ssh_config *config, const struct node_job *job)
{
    if (!job_takes_any_hosts(job))
        config->hosts.count = job->topology.nodes;
    config->id = job->id;
    config->min_nodes = job->topology.min_nodes;
    config->has_coordinator = config->hosts.count > 1 && node_job_first_node_coordinates(job);
}

const char *ssh_slots_option(struct arena *arena, const struct node_job *job,
                             const struct host *host)
{
    if (host->devices)
        return arena_printf(arena, "--slots=%s", host->devices);
    if (!host->slots || launcher_has_worker_count(arena, job))
        return NULL;
    return arena_printf(arena, "--%s=%d", worker_count_option(job->command), host->slots);
}

static void config_fields(struct fields *fields, struct ssh_config *config, struct strlist *hosts)
{
    field_strings(fields, "hosts", hosts);
    field_strings(fields, "command", &config->command);
    field_text(fields, "from", &config->submit_dir);
    field_text(fields, "folder", &config->root);
    field_text(fields, "release", &config->release);
    field_int(fields, "parallel", &config->parallel, 1, MAX_PARALLEL_LOGINS);
    field_int64(fields, "login_timeout", &config->login_timeout, MIN_TIMEOUT, INT64_MAX);
    field_int64(fields, "link_timeout", &config->link_timeout, MIN_TIMEOUT, INT64_MAX);
    field_int(fields, "fewest_nodes", &config->min_nodes, 0, INT_MAX);
    field_bool(fields, "has_lifelines", &config->has_coordinator);
}

json_t *ssh_config_to_json(struct arena *arena, const struct ssh_config *config)
{
    struct fields fields = fields_write_json();
    struct ssh_config copy = *config;
    struct strlist hosts = {0};
    copy.submit_dir = path_absolute(arena, ".");
    for (int i = 0; i < config->hosts.count; i++)
        strlist_add(arena, &hosts, host_entry(arena, &config->hosts.items[i]));
    config_fields(&fields, &copy, &hosts);
    return fields.object;
}

bool ssh_config_load(const struct job_record *record, struct ssh_config *config,
                     struct error *error)
{
    struct arena *arena = record->arena;
    struct fields fields = fields_read_json(record->location, "place", arena, error);
    struct strlist hosts = {0};
    *config = (struct ssh_config){.id = record->id, .root = "", .release = ""};
    config_fields(&fields, config, &hosts);
    if (!fields_ok(&fields) || config->command.count == 0 || !config->parallel ||
        !config->link_timeout)
        return fail_invalid(error, "the record of job %s is damaged", record->id);
    return parse_list(arena, "the job's record", strlist_join(arena, &hosts, "\n"), &config->hosts,
                      error);
}

struct strlist ssh_login_argv(struct arena *arena, const struct ssh_config *config, int node)
{
    const struct host *host = &config->hosts.items[node];
    const char *program = config->command.items[0];
    struct strlist argv = {0};
    strlist_extend(arena, &argv, &config->command);
    /* The first value that ssh gets counts, so the user's options override these. A login that
     * became a master would take other sessions with it when it ends. */
    if (text_equal(program, "ssh") || text_ends(program, "/ssh"))
        argv_extend(arena, &argv,
                    ARGV("-T", "-oBatchMode=yes", "-oControlMaster=no", "-oClearAllForwardings=yes",
                         "-oRemoteCommand=none"));
    if (host->port)
        argv_printf(arena, &argv, "-p%d", host->port);
    argv_printf(arena, &argv, "%s%s%s", host->user ? host->user : "", host->user ? "@" : "",
                host->name);
    /* All that the login shell sees, which may be csh or fish. */
    strlist_add(arena, &argv, "exec /bin/sh");
    return argv;
}

/* Being stopped or timing out may only have followed from another node's failure. */
static int failure_priority(int status)
{
    return status == 0 ? 0 : status == STATUS_STOPPED ? 1 : status == STATUS_TIMED_OUT ? 2 : 3;
}

int ssh_job_status(const struct ssh_config *config, const struct launcher_status *launchers)
{
    int successes = 0, failure = 0;
    bool has_loss = false, was_cancelled = false;
    for (int i = 0; i < config->hosts.count; i++) {
        has_loss |= launchers[i].state == LAUNCHER_LOST;
        was_cancelled |= launchers[i].was_cancelled;
        if (launchers[i].state != LAUNCHER_EXITED)
            continue;
        successes += launchers[i].status == 0;
        if (failure_priority(launchers[i].status) > failure_priority(failure))
            failure = launchers[i].status;
    }
    /* Launchers with a coordinator agree on the status, except for those that left the job early.
     * In a job of a fixed size, node 0 may time out if another has failed before it joined. */
    bool is_fixed = config->min_nodes == config->hosts.count;
    int status = failure ? failure : STATUS_INTERNAL;
    if (config->has_coordinator && launchers[0].state == LAUNCHER_EXITED) {
        if (!is_fixed || launchers[0].status != STATUS_TIMED_OUT)
            status = launchers[0].status;
    } else if (successes >= (config->has_coordinator ? 1 : config->min_nodes)) {
        status = 0;
    }
    /* That signal came from an agent that had lost its session, and not from the user. */
    return has_loss && !was_cancelled && status == STATUS_STOPPED ? STATUS_INTERNAL : status;
}
