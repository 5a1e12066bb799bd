/* The keys of a backend file that mean the same for every back end. */
#include "submit/backend_file.h"

#include "base/log.h"
#include "base/range.h"
#include "base/text.h"
#include "job/spec.h"
#include "submit/back_end.h"
#include "submit/settings.h"

#include <string.h>
#include <strings.h>

#define BACK_END_NAMES "local, ssh, slurm or kubernetes"

enum {
    MAX_OF_A_ROLE = 1 << 20,
    MAX_DEVICES = 4096,
};

/* PaddleRec's older files keep the key under `engine`. */
static const struct value *holder_of_backend(const struct value *file)
{
    return value_get(file, "backend") ? file : value_get(file, "engine");
}

static const char *implied_by_flags(const struct submit_request *request)
{
    return request->hosts || request->hostfile ? "ssh" : request->image ? "kubernetes" : NULL;
}

const struct back_end *request_back_end(const struct submit_request *request)
{
    const struct value *named = value_get(holder_of_backend(request->backend), "backend");
    const char *name = request->on ? request->on : named ? named->text : implied_by_flags(request);
    return name ? back_end_named(name) : NULL;
}

static bool choose_by_file(struct submission *submission, struct error *error)
{
    const struct value *file = holder_of_backend(submission->file);
    const struct value *named = value_get(file, "backend");
    const char *name = NULL;
    if (!setting_text(file, "backend", &name, error))
        return false;
    if (!name)
        return submission->request->on ||
               fail_invalid(error,
                            "%s: backend: is missing; it is " BACK_END_NAMES ", or PaddleCloud",
                            submission->file->file);
    submission->back_end = back_end_named(name);
    if (submission->back_end || strcasecmp(name, "PaddleCloud") == 0)
        return true;
    return value_refuse(named, error, "expected " BACK_END_NAMES ", or PaddleCloud, not '%.60s'%s",
                        name, strcasecmp(name, "k8s") == 0 ? "; write kubernetes" : "");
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
    return on || submission->file ||
           fail_invalid(error,
                        "a job for a cluster needs -b BACKEND.yaml, or --on " BACK_END_NAMES);
}

static void warn_of_idle_flag(const struct submission *submission, const char *flag,
                              const char *value, const struct back_end *owner)
{
    if (value && submission->back_end != owner)
        log_warning("%s has no effect here; it is for --on %s", flag, owner->name);
}

static void warn_of_idle_flags(const struct submission *submission)
{
    const struct submit_request *request = submission->request;
    warn_of_idle_flag(submission, "--hosts", request->hosts, &ssh_back_end);
    warn_of_idle_flag(submission, "--hostfile", request->hostfile, &ssh_back_end);
    warn_of_idle_flag(submission, "--image", request->image, &kubernetes_back_end);
}

static bool read_shape(const struct value *file, struct topology *topology, struct error *error)
{
    const char *nodes = NULL;
    if (!setting_text(file, "nodes", &nodes, error))
        return false;
    if (nodes && !range_parse(nodes, ':', 1, MAX_NODES, &topology->min_nodes, &topology->nodes))
        return value_refuse(value_get(file, "nodes"), error,
                            "expected a number up to %d, or MIN:MAX, not '%.60s'", MAX_NODES,
                            nodes);
    return setting_int(file, "servers", 1, MAX_OF_A_ROLE, &topology->servers, error) &&
           setting_int(file, "trainers", 1, MAX_OF_A_ROLE, &topology->trainers, error) &&
           setting_int(file, "workers", 1, MAX_WORKERS, &topology->workers, error);
}

static bool read_needs(const struct value *file, struct resources *resources, struct error *error)
{
    return setting_int(file, "cpus", 1, MAX_DEVICES, &resources->cpus, error) &&
           setting_int(file, "gpus", 0, MAX_DEVICES, &resources->gpus, error) &&
           setting_text(file, "memory", &resources->memory, error);
}

bool submission_set_variable(struct submission *submission, const struct value *source,
                             const char *name, const char *text, struct error *error)
{
    if (!*name || strchr(name, '='))
        return value_refuse(source, error, "'%.60s' cannot be the name of a variable", name);
    if (variable_is_guarded(name))
        return value_refuse(source, error,
                            "a backend file cannot set %s; to choose an environment, use the keys "
                            "python or setup",
                            name);
    env_set(&submission->job.variables, name, text);
    return true;
}

/* They arrive as they were typed: NCCL would not know "True" for "on", nor 1.1 for 1.10. */
static bool read_variables(struct submission *submission, struct error *error)
{
    const struct value *env = NULL;
    if (!setting_section(submission->file, "env", &env, error))
        return false;
    for (int i = 0; env && i < env->count; i++) {
        const struct value *value = env->items[i];
        if (value->kind == VALUE_LIST || value->kind == VALUE_MAP)
            return value_refuse(value, error, "expected text; put it in quotes");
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
    } homes[] = {
        {"partition", "slurm"},    {"account", "slurm"},
        {"qos", "slurm"},          {"time", "slurm"},
        {"hosts", "ssh"},          {"hostfile", "ssh"},
        {"image", "kubernetes"},   {"namespace", "kubernetes"},
        {"context", "kubernetes"}, {"volumes", "kubernetes"},
    };
    for (size_t i = 0; i < COUNT_OF(homes); i++)
        if (text_equal(key, homes[i].key))
            return homes[i].section;
    return NULL;
}

static bool is_launchers_option(const char *key)
{
    static const char *const starts[] = {"max_restart",  "max-restart", "hang_timeout",
                                         "hang-timeout", "standby",     NULL};
    return text_starts_any(key, starts);
}

/* Other keys are allowed, as in PaddleRec, so one that is nearly ours gets only a warning. */
static void warn_of_near_misses(const struct value *file)
{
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
        else if (is_launchers_option(value->key))
            log_warning("warning: %s:%d: %s has no effect as a key; write 'launcher: --%s ...'",
                        value->file, value->line, value->key, value->key);
        else if (best.word && !text_equal(best.word, value->key))
            log_warning("warning: %s:%d: %s is not a key that Longboat reads; did you mean '%s'?",
                        value->file, value->line, value->key, best.word);
    }
}

static bool read_common_keys(struct submission *submission, struct error *error)
{
    const struct value *file = submission->file;
    struct node_job *job = &submission->job;
    warn_of_near_misses(file);
    submission->start_cmd = value_get(file, "start_cmd");
    submission->files = value_get(file, "files");
    return setting_text(file, "job_name", &submission->name, error) &&
           read_shape(file, &job->topology, error) &&
           read_needs(file, &submission->resources, error) && read_variables(submission, error) &&
           setting_words(submission->arena, file, "launcher", &submission->launcher_options,
                         error) &&
           setting_text(file, "directory", &job->directory, error) &&
           setting_text(file, "python", &job->python, error) &&
           setting_text(file, "setup", &job->setup, error);
}

bool submission_begin(struct submission *submission, const struct submit_request *request,
                      bool for_cluster, struct error *error)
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
    warn_of_idle_flags(submission);
    return read_common_keys(submission, error);
}
