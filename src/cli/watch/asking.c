/* Reaching a job through whichever of its launchers is left. */
#include "cli/watch/jobs.h"

struct request {
    enum query_kind topic;
    const json_t *question;
    const enum control_action *order; /* or NULL */
    json_t *reply;
};

static bool send_to(const struct job_address *address, struct request *request, struct error *error)
{
    if (request->order)
        return control_client_send_action(address, *request->order, error);
    request->reply = control_client_query(address, request->topic, request->question, false, error);
    return request->reply != NULL;
}

static bool send_request(struct job *job, struct request *request, struct error *error)
{
    bool heard = false;
    error_set(error, ERROR_NOT_FOUND, "job %s has ended", job->name);
    if (job->coordinator.token) {
        if (send_to(&job->coordinator, request, error))
            return job->is_running = true;
        heard = error->kind != ERROR_NOT_FOUND;
        if (heard && request->order)
            return false; /* as below */
    }
    for (int i = 0; i < job->launchers.count; i++) {
        struct launcher *launcher = job->launchers.items[i];
        struct error trouble;
        if (launcher->state == LAUNCHER_RUNNING &&
            send_to(&(struct job_address){.control = launcher->control}, request, &trouble))
            return true;
        bool was_running = launcher->state == LAUNCHER_RUNNING;
        if (was_running)
            launcher_refresh(job->arena, launcher);
        if (launcher->state != LAUNCHER_RUNNING)
            continue;
        heard = true;
        *error = trouble;
        if (request->order)
            break; /* it may have been taken all the same, and must not count twice */
    }
    job->is_running = heard;
    return false;
}

static struct launchers launchers_nearby(const struct job *job)
{
    struct launchers nearby = launchers_of_user(job->arena);
    const char *logs =
        job->launchers.count ? launcher_log_dir(job->arena, job->launchers.items[0]) : NULL;
    struct launchers logged = logs ? launchers_under(job->arena, logs) : (struct launchers){0};
    for (int i = 0; i < logged.count; i++)
        launchers_add(job->arena, &nearby, logged.items[i]);
    return nearby;
}

/* They give another way in when a node leaves, and the end of the story once the job is over. */
static void adopt_launchers(struct job *job, const json_t *answers)
{
    struct launchers nearby = {0};
    bool has_looked = false;
    for (size_t i = 0; i < json_array_size(answers); i++) {
        const char *name = json_get_text(json_array_get(answers, i), "name");
        if (launchers_find(&job->launchers, name) || strlist_find(&job->sought, name) >= 0)
            continue;
        strlist_add(job->arena, &job->sought, arena_strdup(job->arena, name));
        if (!has_looked)
            nearby = launchers_nearby(job);
        has_looked = true;
        if (launchers_find(&nearby, name))
            launchers_add(job->arena, &job->launchers, launchers_find(&nearby, name));
    }
}

json_t *job_query(struct job *job, enum query_kind topic, const json_t *question,
                  struct error *error)
{
    struct request request = {.topic = topic, .question = question};
    send_request(job, &request, error);
    adopt_launchers(job, json_object_get(request.reply, "answers"));
    return request.reply;
}

bool job_send_action(struct job *job, enum control_action order, struct error *error)
{
    return send_request(job, &(struct request){.order = &order}, error);
}

json_t *missing_nodes(const json_t *reply)
{
    const json_t *given = json_object_get(reply, "missing");
    json_t *missing = json_array();
    for (size_t i = 0; i < json_array_size(given); i++) {
        const char *node = json_string_value(json_array_get(given, i));
        json_array_append_new(missing, json_text(node ? node : "a node"));
    }
    return missing;
}

json_t *query_names_only(void)
{
    return json_pack("{ss}", "only", "nobody");
}
