#include "submit/backend_file.h"

#include "base/log.h"
#include "base/text.h"
#include "job/spec.h"
#include "submit/back_end.h"

#include <string.h>
#include <strings.h>

#define BACK_END_NAMES "local, ssh, slurm or kubernetes"

enum {
    MAX_ROLE_COUNT = 1 << 20,
    MAX_DEVICES = 4096,
};

/* PaddleRec's older files keep the key under `engine`. */
static const struct value *map_with_backend(const struct value *file)
{
    return value_get(file, "backend") ? file : value_get(file, "engine");
}

static const char *implied_by_flags(const struct submit_request *request)
{
    return request->hosts || request->hostfile ? "ssh" : request->image ? "kubernetes" : NULL;
}

const struct back_end *request_back_end(const struct submit_request *request)
{
    const struct value *named = value_get(map_with_backend(request->backend), "backend");
    const char *name = request->on ? request->on : named ? named->text : implied_by_flags(request);
    return name ? back_end_named(name) : NULL;
}

static bool choose_by_file(struct submission *submission, struct error *error)
{
    const struct value *map = map_with_backend(submission->file);
    struct fields fields = fields_read_yaml(map, submission->arena, error);
    const char *name = NULL;
    field_text(&fields, "backend", &name);
    if (!fields_ok(&fields))
        return false;
    if (!name && !submission->request->on)
        return fail_invalid(error,
                            "%s: backend: is missing; it is " BACK_END_NAMES ", or PaddleCloud",
                            submission->file->file);
    submission->back_end = name ? back_end_named(name) : NULL;
    if (!name || submission->back_end || strcasecmp(name, "PaddleCloud") == 0)
        return true;
    return value_fail(value_get(map, "backend"), error,
                      "expected " BACK_END_NAMES ", or PaddleCloud, not '%.60s'%s", name,
                      strcasecmp(name, "k8s") == 0 ? "; write kubernetes" : "");
}

static bool choose_back_end(struct submission *submission, struct error *error)
{
    const struct submit_request *request = submission->request;
    if (submission->file && !choose_by_file(submission, error))
        return false;
    const char *on = request->on || submission->file ? request->on : implied_by_flags(request);
    if (on)
        submission->back_end = back_end_named(on);
    if (on && !submission->back_end)
        return fail_invalid(error, "--on: expected " BACK_END_NAMES ", not '%s'", on);
    if (!on && !submission->file)
        return fail_invalid(error,
                            "a job for a cluster needs -b BACKEND.yaml, or --on " BACK_END_NAMES);
    return true;
}

static void warn_of_unused_flag(const struct submission *submission, const char *flag,
                                const char *value, const struct back_end *owner)
{
    if (value && submission->back_end != owner)
        log_warning("%s has no effect here; it is for --on %s", flag, owner->name);
}

/* Those that decide which code is loaded, and those that Longboat controls a job with. */
static bool is_reserved_variable(const char *name)
{
    /* clang-format off */
    static const char *const names[] = {
        "PATH", "HOME", "SHELL", "USER", "LOGNAME", "PWD", "IFS", "ENV", "BASH_ENV", "SHELLOPTS",
        "BASHOPTS", "PS4", "CDPATH", "ZDOTDIR", "GCONV_PATH", "LOCPATH", "NLSPATH", "GLIBC_TUNABLES",
        "HOSTALIASES", "RES_OPTIONS", "PYTHONPATH", "PYTHONHOME", "PYTHONSTARTUP", "PYTHONUSERBASE",
        "PYTHONEXECUTABLE", "PYTHONPLATLIBDIR", "PYTHON_EXEC", "PERL5LIB", "PERL5OPT",
        "NODE_OPTIONS", "XDG_STATE_HOME", "KUBECONFIG", "LONGBOAT_TOKEN", "LONGBOAT_CONFIG",
        "LONGBOAT_SUBMISSION", "LONGBOAT_LIBRARY", "LONGBOAT_CALLING_PYTHON", NULL};
    /* clang-format on */
    static const char *const prefixes[] = {"LD_", "BASH_FUNC_", "SSH_", "SLURM_", NULL};
    return text_starts_any(name, prefixes) || text_is_among(name, names) ||
           text_is_among(name, assignment_variables);
}

bool submission_set_variable(struct submission *submission, const struct value *source,
                             const char *name, const char *text, struct error *error)
{
    if (!*name || strchr(name, '='))
        return value_fail(source, error, "'%.60s' cannot be the name of a variable", name);
    if (is_reserved_variable(name))
        return value_fail(
            source, error,
            "a backend file cannot set %s; to choose an environment, use the keys python or setup",
            name);
    env_set(&submission->job.variables, name, text);
    return true;
}

/* They arrive as they were typed: NCCL would not know "True" for "on", nor 1.1 for 1.10. */
static bool read_variables(struct submission *submission, const struct value *env,
                           struct error *error)
{
    for (int i = 0; env && i < env->count; i++) {
        const struct value *value = env->items[i];
        if (!value_is_scalar(value))
            return value_fail(value, error, "expected text; put it in quotes");
        if (!submission_set_variable(submission, value, value->key, value->text ? value->text : "",
                                     error))
            return false;
    }
    return true;
}

static const char *const own_keys[] = {
    "backend", "job_name", "nodes",      "servers",   "trainers", "workers", "cpus",
    "gpus",    "memory",   "files",      "start_cmd", "launcher", "env",     "directory",
    "python",  "setup",    "split_data", "local",     "ssh",      "slurm",   "kubernetes"};
static const char *const paddlerec_keys[] = {"cluster_type", "config", "submit", "engine"};

bool backend_file_owns(const char *key)
{
    for (size_t i = 0; i < COUNT_OF(own_keys); i++)
        if (text_equal(key, own_keys[i]))
            return true;
    return false;
}

/* The section that a key at the top was probably meant for, or NULL. */
static const char *section_for(const char *key)
{
    static const struct {
        const char *key, *section;
    } keys[] = {
        {"partition", "slurm"},    {"account", "slurm"},
        {"qos", "slurm"},          {"time", "slurm"},
        {"hosts", "ssh"},          {"hostfile", "ssh"},
        {"image", "kubernetes"},   {"namespace", "kubernetes"},
        {"context", "kubernetes"}, {"volumes", "kubernetes"},
    };
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (text_equal(key, keys[i].key))
            return keys[i].section;
    return NULL;
}

/* Other keys are allowed, as in PaddleRec, so one that is nearly ours gets only a warning. */
static void warn_of_misplaced_keys(const struct value *file)
{
    static const char *const launcher_options[] = {"max_restart",  "max-restart", "hang_timeout",
                                                   "hang-timeout", "standby",     NULL};
    for (int i = 0; file && i < file->count; i++) {
        const struct value *value = file->items[i];
        struct suggestion best = {0};
        for (size_t j = 0; j < COUNT_OF(own_keys); j++)
            suggestion_consider(&best, value->key, own_keys[j]);
        for (size_t j = 0; j < COUNT_OF(paddlerec_keys); j++)
            suggestion_consider(&best, value->key, paddlerec_keys[j]);
        if (section_for(value->key))
            log_warning("warning: %s:%d: %s has no effect at the top; indent it under '%s:'",
                        value->file, value->line, value->key, section_for(value->key));
        else if (text_starts_any(value->key, launcher_options))
            log_warning("warning: %s:%d: %s has no effect as a key; write 'launcher: --%s ...'",
                        value->file, value->line, value->key, value->key);
        else if (best.word && !text_equal(best.word, value->key))
            log_warning("warning: %s:%d: %s is not a key that Longboat reads; did you mean '%s'?",
                        value->file, value->line, value->key, best.word);
    }
}

static bool read_common_keys(struct submission *submission, struct error *error)
{
    struct fields file = fields_read_yaml(submission->file, submission->arena, error);
    struct node_job *job = &submission->job;
    struct topology *topology = &job->topology;
    const char *nodes = NULL;
    warn_of_misplaced_keys(submission->file);
    submission->start_cmd = value_get(submission->file, "start_cmd");
    submission->files = value_get(submission->file, "files");
    field_text(&file, "job_name", &submission->name);
    field_text(&file, "nodes", &nodes);
    struct node_count count = {0};
    if (nodes && !node_count_parse(file.arena, nodes, &count))
        field_fail(&file, "nodes", NODE_COUNT_FORMS);
    topology->min_nodes = count.min;
    topology->nodes = count.max;
    topology->sizes = count.sizes;
    field_int(&file, "servers", &topology->servers, 1, MAX_ROLE_COUNT);
    field_int(&file, "trainers", &topology->trainers, 1, MAX_ROLE_COUNT);
    field_int(&file, "workers", &topology->workers, 1, MAX_WORKERS);
    field_int(&file, "cpus", &submission->resources.cpus, 1, MAX_DEVICES);
    field_int(&file, "gpus", &submission->resources.gpus, 0, MAX_DEVICES);
    field_text(&file, "memory", &submission->resources.memory);
    field_words(&file, "launcher", &submission->launcher_options);
    field_text(&file, "directory", &job->directory);
    field_text(&file, "python", &job->python);
    field_text(&file, "setup", &job->setup);
    const struct value *env = field_object(&file, "env").map;
    if (!fields_ok(&file))
        return false;
    return read_variables(submission, env, error);
}

bool submission_read_backend_file(struct submission *submission,
                                  const struct submit_request *request, bool for_cluster,
                                  struct error *error)
{
    *submission = (struct submission){
        .arena = request->arena,
        .request = request,
        .back_end = for_cluster ? NULL : &local_back_end,
        .file = for_cluster ? request->backend : NULL,
        .job.variables.arena = request->arena,
        .image = request->image,
    };
    if (!for_cluster)
        return true;
    if (!choose_back_end(submission, error))
        return false;
    warn_of_unused_flag(submission, "--hosts", request->hosts, &ssh_back_end);
    warn_of_unused_flag(submission, "--hostfile", request->hostfile, &ssh_back_end);
    warn_of_unused_flag(submission, "--image", request->image, &kubernetes_back_end);
    return read_common_keys(submission, error);
}
