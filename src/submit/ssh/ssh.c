/* The ssh back end: a job on hosts that the user can log in to, and that need no Longboat.
 *
 * start() takes each step on all hosts before the next, and only the last leaves anything behind:
 *
 *   check_hosts      logs in, and checks each host's system (session.c)
 *   ssh_upload       sends Longboat and the files (upload.c), and starts the agents (host.c)
 *   probe_addresses  finds the address at which each node reaches node 0 (peers.c)
 *   launch           has each agent start its launcher
 *
 * The launchers then meet at their coordinator, like those of any job, and it alone decides who is
 * a member. The follow loop shows their output until all have exited. A host stops its launcher if
 * its session is lost, unless the job has been detached. remote_ops.c serves later commands. */
#include "base/address.h"
#include "base/log.h"
#include "base/random.h"
#include "base/shell_words.h"
#include "base/text.h"
#include "submit/follow.h"
#include "submit/interrupts.h"
#include "submit/launcher_argv.h"
#include "submit/output_mux.h"
#include "submit/ssh/remote_ops.h"
#include "submit/ssh/upload.h"

#include <stdio.h>
#include <sys/utsname.h>
#include <unistd.h>

enum {
    NOTICE_DELAY = 5000,
    KILL_TIMEOUT = 10000,
};

struct ssh_job {
    struct submission *submission;
    struct ssh_config config;
    struct release release;
    struct ssh_pool pool;

    struct output_mux *output;
    struct launcher_status *launchers; /* by node */
    struct follower *follower;
    millis ending_since; /* or NEVER, while the job can go on */
    bool is_aborted, is_stopped;
    millis give_up_at; /* on the hosts, after a kill; or NEVER */
};

static bool read_options(struct submission *submission, struct fields *section, struct error *error)
{
    struct ssh_job *job = submission->options = arena_alloc(submission->arena, 1, sizeof *job);
    *job = (struct ssh_job){.submission = submission, .ending_since = NEVER, .give_up_at = NEVER};
    if (!ssh_config_read(submission, section, &job->config, error))
        return false;
    /* Nothing starts a lost host again. The user's own options come later, and so override this. */
    if (submission->job.topology.nodes > 1 && node_job_first_node_coordinates(&submission->job))
        argv_printf(submission->arena, &submission->job.options, "--rejoin-timeout=%g",
                    clock_seconds(job->config.link_timeout));
    return true;
}

static void print(const struct submission *submission)
{
    struct arena *arena = submission->arena;
    struct ssh_job *job = submission->options;
    struct error error;
    ssh_config_fit(&job->config, &submission->job);
    puts("\n# One login to each host");
    for (int node = 0; node < job->config.hosts.count; node++) {
        const struct host *host = &job->config.hosts.items[node];
        struct strlist login = ssh_login_argv(arena, &job->config, node);
        const char *slots = ssh_slots_option(arena, &submission->job, host);
        printf("node %d", node);
        if (slots)
            printf(", with %s", slots);
        if (host->address)
            printf(", at %s", host->address);
        printf(": %s\n", shell_words_join(arena, &login));
    }
    if (!release_load(arena, &job->release, &error)) {
        error_report(&error);
        return;
    }
    job->config.release = job->release.name;
    printf("\n# Longboat %s (%s), for hosts that lack it\n%s\n", job->release.name,
           upload_size_text(arena, job->release.size), job->release.program.name);
    for (int i = 0; i < job->release.others.count; i++)
        puts(job->release.others.items[i].name);
    printf("\n# What each host's shell is sent\n%s", boot_script(arena, &job->config));
}

/* The rest are numbered as if the list had never had the others. */
static void drop_failed_hosts(struct ssh_job *job)
{
    struct ssh_pool *pool = &job->pool;
    struct topology *topology = &job->submission->job.topology;
    int kept = 0;
    for (int i = 0; i < pool->count; i++) {
        struct ssh_session *session = pool->sessions[i];
        if (session->failure) {
            log_warning("%s: %s; the job does without it", session->label, session->failure);
            ssh_session_close(session, NULL);
            continue;
        }
        session->node = kept;
        job->config.hosts.items[kept] = job->config.hosts.items[i];
        pool->sessions[kept++] = session;
    }
    pool->count = job->config.hosts.count = kept;
    topology->nodes = topology->nodes < kept ? topology->nodes : kept;
    ssh_config_fit(&job->config, &job->submission->job);
}

static bool check_hosts(struct ssh_job *job, struct error *error)
{
    struct ssh_pool *pool = &job->pool;
    struct utsname own = {0};
    uname(&own);
    for (int i = 0; i < pool->count; i++)
        ssh_session_connect(pool->sessions[i]);
    if (!ssh_pool_await(pool, "to log in", error))
        return false;
    int usable = 0;
    for (int i = 0; i < pool->count; i++) {
        struct ssh_session *session = pool->sessions[i];
        if (!session->failure)
            session->failure =
                boot_check_host(pool->arena, &session->facts, own.machine, job->release.glibc);
        usable += !session->failure;
    }
    if (job_takes_any_hosts(&job->submission->job) && usable >= job->config.min_nodes)
        drop_failed_hosts(job);
    return ssh_pool_check(pool, error);
}

/* The name that ssh knows node 0 by may mean nothing to the others. So it listens on a free port,
 * and each of them finds which of its addresses leads there. */
static bool probe_addresses(struct ssh_job *job, struct error *error)
{
    struct ssh_pool *pool = &job->pool;
    const struct submission *submission = job->submission;
    struct ssh_session *first = pool->sessions[0];
    bool needs_all_listed =
        submission->job.lists_nodes && pool->count > 1 && job->config.min_nodes == pool->count;
    bool keeps_links =
        submission->request->detached && (job->config.has_coordinator || needs_all_listed);
    struct port_range ports;
    if (!job->config.has_coordinator && !keeps_links)
        return true;
    if (!launcher_port_range(pool->arena, &submission->job, &ports, error))
        return false;

    json_t *request =
        json_pack("{ss sb sb si si si ss}", "secret", random_token(pool->arena), "keeps_links",
                  keeps_links, "has_coordinator", job->config.has_coordinator, "optional_nodes",
                  pool->count - job->config.min_nodes, "low_port", ports.low, "high_port",
                  ports.high, "name", first->label);
    ssh_session_request(first, PACKET_LISTEN, request);
    if (!ssh_pool_await(pool, "to open a port", error) || !ssh_pool_check(pool, error))
        return false;
    /* Node 0 has sent the request back, with its port and addresses added. */
    const char *address = job->config.hosts.items[0].address;
    if (address)
        json_object_set_new(first->response, "addresses", json_pack("[s]", address));
    for (int i = 1; i < pool->count; i++)
        ssh_session_request(pool->sessions[i], PACKET_PROBE, json_incref(first->response));
    if (!ssh_pool_await(pool, "to reach node 0", error))
        return false;
    return ssh_pool_check(pool, error);
}

static void on_packet(void *context, struct ssh_session *session, struct packet packet)
{
    struct ssh_job *job = context;
    if (packet.kind == PACKET_STDOUT || packet.kind == PACKET_STDERR) {
        /* The id is all that a detached submission prints on its output. */
        bool is_stdout = packet.kind == PACKET_STDOUT && !job->submission->request->detached;
        output_mux_write(job->output, session->node, is_stdout ? STDOUT_FILENO : STDERR_FILENO,
                         packet.data, packet.length);
    } else if (packet.kind == PACKET_EXITED) {
        struct launcher_status *launcher = &job->launchers[session->node];
        json_t *json = packet_json(packet);
        *launcher = launcher_status_from_json(json);
        json_decref(json);
        if (job->is_aborted && launcher->status == STATUS_STOPPED)
            launcher->state = LAUNCHER_ABORTED;
        ssh_session_close(session, NULL);
    }
}

static void on_session_close(void *context)
{
    const struct ssh_job *job = context;
    if (job->follower)
        follower_poll_soon(job->follower);
}

/* A pager must not make the hosts take their sessions for lost, nor keep Ctrl-C from them. */
static void on_output_blocked(void *context)
{
    struct ssh_job *job = context;
    if (job->follower)
        follower_forward_interrupts(job->follower);
    ssh_pool_send_heartbeats(&job->pool);
}

static void log_launch(const struct ssh_job *job)
{
    const struct ssh_pool *pool = &job->pool;
    int spares = pool->count - job->submission->job.topology.nodes;
    const char *dir = json_get_text(pool->sessions[0]->response, "work");
    bool is_same = true;
    for (int i = 0; i < pool->count; i++) {
        const json_t *response = pool->sessions[i]->response;
        is_same &= text_equal(json_get_text(response, "work"), dir);
        if (*json_get_text(response, "warning"))
            log_warning("%s: %s", pool->sessions[i]->label, json_get_text(response, "warning"));
    }
    log_info("job %s runs on %d host%s%s; its files are in %s%s", job->config.id, pool->count,
             plural(pool->count),
             spares > 0 ? arena_printf(pool->arena, ", %d of them spare", spares) : "", dir,
             is_same ? ""
                     : arena_printf(pool->arena, " on %s, and likewise on the others",
                                    pool->sessions[0]->label));
}

static bool launch(struct ssh_job *job, struct error *error)
{
    struct ssh_pool *pool = &job->pool;
    /* One launcher may print before the last has started. */
    job->launchers = arena_alloc(pool->arena, (size_t)pool->count, sizeof *job->launchers);
    job->output = output_mux_new(pool->count);
    output_mux_on_blocked(job->output, on_output_blocked, job);
    pool->on_packet = on_packet;
    pool->on_close = on_session_close;
    pool->context = job;
    for (int i = 0; i < pool->count; i++) {
        const char *master = NULL;
        /* Node 0 tells the workers of the address that it is given, so it gets a proven one. */
        if (job->config.has_coordinator)
            master = endpoint_format(pool->arena,
                                     json_get_text(pool->sessions[i ? i : 1]->response, "address"),
                                     json_get_int(pool->sessions[0]->response, "port"));
        output_mux_set_name(job->output, i, pool->sessions[i]->label);
        ssh_session_request(pool->sessions[i], PACKET_LAUNCH,
                            json_pack("{so so}", "master", json_text(master), "address",
                                      json_text(job->config.hosts.items[i].address)));
    }
    ssh_pool_await(pool, "to start the job", NULL);
    if (!ssh_pool_check(pool, error))
        return false;
    log_launch(job);
    return true;
}

/* The record comes first, since it is the only way back to a job that outlives its sessions. */
static bool detach_hosts(struct ssh_job *job, const struct job_record *record, struct error *error)
{
    struct ssh_pool *pool = &job->pool;
    if (interrupts_pending())
        return fail(error, ERROR_INTERRUPTED, "interrupted");
    if (!job_record_save(record, error))
        return false;
    for (int i = 0; i < pool->count; i++)
        ssh_session_request(pool->sessions[i], PACKET_DETACH, NULL);
    ssh_pool_await(pool, "to detach", NULL);
    for (int i = 0; i < pool->count; i++) {
        const struct ssh_session *session = pool->sessions[i];
        if (!json_is_true(json_object_get(session->response, "detached")))
            log_warning("%s: %s; the job may have to do without it", session->label,
                        session->failure ? session->failure : "its launcher has ended");
    }
    return true;
}

static bool start(struct submission *submission, struct job_record *record, struct error *error)
{
    struct ssh_job *job = submission->options;
    struct ssh_config *config = &job->config;
    int listed = config->hosts.count;
    ssh_config_fit(config, &submission->job);
    if (config->hosts.count < listed)
        log_info("the job takes the first %d of %d hosts", config->hosts.count, listed);
    if (!release_load(submission->arena, &job->release, error) ||
        !ssh_pool_open(&job->pool, submission->arena, config, error))
        return false;
    config->release = job->release.name;

    bool ok = true;
    if (!check_hosts(job, error) || !ssh_upload(&job->pool, submission, &job->release, error) ||
        !probe_addresses(job, error) || !launch(job, error))
        ok = false;
    record->location = ssh_config_to_json(submission->arena, config);
    if (ok && !submission->request->detached)
        return true;
    if (ok)
        ok = detach_hosts(job, record, error);
    ssh_pool_close(&job->pool, true);
    output_mux_free(job->output);
    return ok;
}

static void *follow_attach(struct follower *follower, struct submission *submission,
                           const struct job_record *record)
{
    (void)record;
    struct ssh_job *job = submission->options;
    job->follower = follower;
    return job;
}

static void signal_launchers(const struct ssh_job *job, int signal)
{
    for (int i = 0; i < job->pool.count; i++)
        if (job->pool.sessions[i]->stage == SSH_OPEN)
            packet_send(subprocess_stdin(job->pool.sessions[i]->ssh), PACKET_SIGNAL,
                        &(char){(char)signal}, 1);
}

static bool follow_stop(void *context, int signal, struct error *error)
{
    (void)error;
    struct ssh_job *job = context;
    job->is_stopped = true;
    job->ending_since = clock_earlier(job->ending_since, clock_now());
    if (signal == SIGKILL)
        job->give_up_at = clock_now() + KILL_TIMEOUT;
    signal_launchers(job, signal);
    return true;
}

/* The launchers that are left would wait for nodes that nothing starts again. */
static void abort_if_hopeless(struct ssh_job *job)
{
    const struct ssh_config *config = &job->config;
    int sound = 0;
    bool has_succeeded = false;
    for (int i = 0; i < job->pool.count; i++) {
        sound += job->launchers[i].status == 0;
        has_succeeded |=
            job->launchers[i].state == LAUNCHER_EXITED && job->launchers[i].status == 0;
    }
    bool lacks_coordinator = config->has_coordinator && job->launchers[0].state != LAUNCHER_RUNNING;
    bool is_over = config->has_coordinator && has_succeeded;
    if (job->is_stopped || job->is_aborted ||
        (!lacks_coordinator && (sound >= config->min_nodes || is_over)))
        return;
    job->ending_since = clock_earlier(job->ending_since, clock_now());
    /* After a success, a launcher may have much output to show yet. */
    if (clock_now() < job->ending_since + (is_over ? config->link_timeout : ABORT_DELAY))
        return;
    if (is_over)
        log_info("the job has ended without some of its nodes; stopping them");
    else if (lacks_coordinator)
        log_error("node 0, which coordinates the job, is gone; stopping the others");
    else
        log_error("only %d of the %d nodes that the job needs are left; stopping them", sound,
                  config->min_nodes);
    job->is_aborted = true;
    signal_launchers(job, SIGTERM);
}

static bool follow_poll(void *context, struct arena *arena, struct submission_state *state,
                        struct error *error)
{
    (void)error;
    struct ssh_job *job = context;
    for (int i = 0; i < job->pool.count; i++) {
        struct ssh_session *session = job->pool.sessions[i];
        if (clock_now() >= job->give_up_at)
            ssh_session_close(session, "it has not reported its end");
        session->is_awaited = session->stage != SSH_CLOSED;
        if (session->stage == SSH_CLOSED && job->launchers[i].state == LAUNCHER_RUNNING) {
            log_warning("%s: %s; if it is up, it stops its ranks by itself", session->label,
                        session->failure);
            job->launchers[i] = (struct launcher_status){LAUNCHER_LOST, STATUS_INTERNAL};
        }
    }
    if (!ssh_pool_is_awaited(&job->pool)) {
        state->stage = SUBMISSION_ENDED;
        state->status =
            job->is_stopped ? STATUS_STOPPED : ssh_job_status(&job->config, job->launchers);
        return true;
    }
    abort_if_hopeless(job);
    state->stage = SUBMISSION_RUNNING;
    if (job->ending_since <= clock_now() - NOTICE_DELAY)
        state->detail =
            arena_printf(arena, "waiting for %s to end", ssh_pool_awaited_names(arena, &job->pool));
    return true;
}

static void follow_detach(void *context)
{
    struct ssh_job *job = context;
    job->follower = NULL;
    ssh_pool_close(&job->pool, false);
    output_mux_free(job->output);
}

static const struct follow_ops follow_ops = {
    .min_poll_interval = 20,
    .max_poll_interval = 1000,
    .attach = follow_attach,
    .poll = follow_poll,
    .stop = follow_stop,
    .detach = follow_detach,
};

const struct back_end ssh_back_end = {
    .name = "ssh",
    .uploads_files = true,
    .read_options = read_options,
    .print = print,
    .start = start,
    .follow = &follow_ops,
    .inspect = ssh_inspect,
    .remote_command = ssh_remote_command,
    .replay = ssh_replay,
    .cancel = ssh_cancel,
};
