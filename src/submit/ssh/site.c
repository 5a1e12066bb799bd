#include "submit/ssh/site.h"

#include "base/files.h"
#include "base/text.h"
#include "submit/settings.h"

#include <string.h>

enum {
    /* sshd begins to drop connections at 10 that have yet to log in, and a jump host sees all. */
    PARALLEL_LOGINS = 8,
    MAX_PARALLEL_LOGINS = 1024,
    LOGIN_TIMEOUT = 20000,
    LINK_TIMEOUT = 60000,
    SHORTEST_TIMEOUT = 1000,
};

static bool read_list(struct arena *arena, const char *source, const char *text,
                      struct hosts *hosts, struct error *error)
{
    return hosts_parse(arena, source, false, text, strlen(text), hosts, error);
}

static bool read_listed(struct arena *arena, const struct value *list, struct hosts *hosts,
                        struct error *error)
{
    struct strlist entries = {0};
    int count = list->kind == VALUE_LIST ? list->count : 1;
    for (int i = 0; i < count; i++) {
        const struct value *entry = list->kind == VALUE_LIST ? list->items[i] : list;
        if (entry->kind == VALUE_LIST || entry->kind == VALUE_MAP)
            return value_refuse(entry, error, "expected a host, such as \"gpu1 slots=4\"");
        strlist_add(arena, &entries, entry->text ? entry->text : "");
    }
    return read_list(arena, arena_printf(arena, "%s:%d: %s", list->file, list->line, list->path),
                     strlist_join(arena, &entries, "\n"), hosts, error);
}

static bool read_hosts(const struct submit_request *request, const struct value *section,
                       struct hosts *hosts, struct error *error)
{
    struct arena *arena = request->arena;
    const struct value *list = value_get(section, "hosts");
    const char *path = NULL;
    if (request->hosts && request->hostfile)
        return fail_invalid(error, "give --hosts or --hostfile, and not both");
    if (request->hosts)
        return read_list(arena, "--hosts", request->hosts, hosts, error);
    if (request->hostfile)
        return hosts_read_file(arena, request->hostfile, hosts, error);
    if (!setting_text(section, "hostfile", &path, error))
        return false;
    if (list && path)
        return value_refuse(list, error, "give hosts or a hostfile, and not both");
    if (list)
        return read_listed(arena, list, hosts, error);
    return path
               ? hosts_read_file(arena, path, hosts, error)
               : fail_invalid(error, "the ssh back end needs hosts: give --hosts or --hostfile, or "
                                     "ssh.hosts or ssh.hostfile in the backend file");
}

static bool read_timeout(const struct value *section, const char *key, millis *timeout,
                         struct error *error)
{
    return setting_seconds(section, key, timeout, error) &&
           (*timeout >= SHORTEST_TIMEOUT ||
            value_refuse(value_get(section, key), error, "expected 1 second or more"));
}

static bool read_command(struct arena *arena, const struct value *section, struct strlist *command,
                         struct error *error)
{
    if (!setting_words(arena, section, "command", command, error))
        return false;
    if (command->count == 0)
        strlist_add(arena, command, "ssh");
    return setting_words(arena, section, "options", command, error);
}

static bool fit_shape(struct topology *topology, int hosts, struct error *error)
{
    int fewest = topology->min_nodes ? topology->min_nodes : topology->nodes;
    if (fewest > hosts)
        return fail_invalid(error, "the job needs %d nodes, and only %d host%s given", fewest,
                            hosts, hosts == 1 ? " is" : "s are");
    if (!topology->nodes)
        topology->min_nodes = hosts;
    if (!topology->nodes || topology->nodes > hosts)
        topology->nodes = hosts;
    return true;
}

bool site_read(struct submission *submission, const struct value *section, struct site *site,
               struct error *error)
{
    static const char *const keys[] = {"hosts",         "hostfile",     "command",
                                       "options",       "folder",       "parallel",
                                       "login_timeout", "link_timeout", NULL};
    *site = (struct site){.dir = "~/longboat-jobs",
                          .parallel = PARALLEL_LOGINS,
                          .login_timeout = LOGIN_TIMEOUT,
                          .link_timeout = LINK_TIMEOUT};
    if (!settings_refuse_others(section, keys, error) ||
        !read_command(submission->arena, section, &site->command, error) ||
        !setting_text(section, "folder", &site->dir, error) ||
        !setting_int(section, "parallel", 1, MAX_PARALLEL_LOGINS, &site->parallel, error) ||
        !read_timeout(section, "login_timeout", &site->login_timeout, error) ||
        !read_timeout(section, "link_timeout", &site->link_timeout, error))
        return false;
    if (strpbrk(site->dir, ":;"))
        return value_refuse(value_get(section, "folder"), error,
                            "it goes on the workers' search paths, and so can have no ':' or ';'");
    if (text_starts(site->dir, "~/") || text_equal(site->dir, "~"))
        site->dir += 1 + strspn(site->dir + 1, "/");
    return read_hosts(submission->request, section, &site->hosts, error) &&
           fit_shape(&submission->job.topology, site->hosts.count, error);
}

/* Elsewhere each node has a rank or a role of its own, which a spare could take from it. */
bool job_takes_any_hosts(const struct node_job *job)
{
    return job->topology.min_nodes < job->topology.nodes && !job->topology.servers &&
           !job->lists_nodes;
}

struct site site_of(const struct submission *submission)
{
    const struct node_job *job = &submission->job;
    struct site site = *(const struct site *)submission->settings;
    site.hosts.count = job_takes_any_hosts(job) ? site.hosts.count : job->topology.nodes;
    site.id = job->id;
    site.min_nodes = job->topology.min_nodes;
    site.has_lifelines = site.hosts.count > 1 && !job->uses_etcd && !job->lists_nodes;
    return site;
}

void site_note(const struct site *site, struct job_record *job_record)
{
    json_t *hosts = json_array(), *command = json_texts(&site->command);
    for (int i = 0; i < site->hosts.count; i++)
        json_array_append_new(hosts,
                              json_text(host_entry(job_record->arena, &site->hosts.items[i])));
    json_object_update_new(
        job_record->place,
        json_pack("{so so so so ss si sI sI si sb}", "hosts", hosts, "command", command, "from",
                  json_text(path_absolute(job_record->arena, ".")), "folder", json_text(site->dir),
                  "release", site->release, "parallel", site->parallel, "login_timeout",
                  (json_int_t)site->login_timeout, "link_timeout", (json_int_t)site->link_timeout,
                  "fewest_nodes", site->min_nodes, "has_lifelines", site->has_lifelines));
}

bool site_recall(const struct job_record *job_record, struct site *site, struct error *error)
{
    struct arena *arena = job_record->arena;
    const json_t *place = job_record->place;
    struct strlist entries = json_get_texts(arena, place, "hosts");
    *site = (struct site){
        .command = json_get_texts(arena, place, "command"),
        .dir = json_get_text(place, "folder"),
        .parallel = json_get_int(place, "parallel"),
        .login_timeout = json_integer_value(json_object_get(place, "login_timeout")),
        .link_timeout = json_integer_value(json_object_get(place, "link_timeout")),
        .from = json_get_text(place, "from"),
        .id = job_record->id,
        .release = json_get_text(place, "release"),
        .min_nodes = json_get_int(place, "fewest_nodes"),
        .has_lifelines = json_is_true(json_object_get(place, "has_lifelines")),
    };
    if (site->command.count == 0 || site->parallel < 1 || site->link_timeout < SHORTEST_TIMEOUT)
        return fail_invalid(error, "the receipt of job %s is damaged", job_record->id);
    return read_list(arena, "the job's receipt", strlist_join(arena, &entries, "\n"), &site->hosts,
                     error);
}

struct strlist site_login(struct arena *arena, const struct site *site, const struct host *host)
{
    /* The first value that ssh gets counts, so the user's options override these. A login that
     * became a master would take other sessions with it when it ends. */
    static const char *const for_openssh[] = {"-T", "-oBatchMode=yes", "-oControlMaster=no",
                                              "-oClearAllForwardings=yes", "-oRemoteCommand=none"};
    struct strlist words = {0};
    const char *program = site->command.items[0];
    bool is_openssh = text_equal(program, "ssh") || text_ends(program, "/ssh");
    strlist_extend(arena, &words, &site->command);
    for (size_t i = 0; is_openssh && i < COUNT_OF(for_openssh); i++)
        strlist_add(arena, &words, for_openssh[i]);
    if (host->port)
        strlist_add(arena, &words, arena_printf(arena, "-p%d", host->port));
    strlist_add(arena, &words,
                host->user ? arena_printf(arena, "%s@%s", host->user, host->name) : host->name);
    /* All that the login shell sees, which may be csh or fish. */
    strlist_add(arena, &words, "exec /bin/sh");
    return words;
}
