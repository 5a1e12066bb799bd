/* Each step is taken on all hosts before the next, and only the last leaves anything behind. */
#include "submit/ssh/voyage.h"

#include "base/address.h"
#include "base/log.h"
#include "base/random.h"
#include "base/text.h"
#include "submit/interrupts.h"
#include "submit/launcher_argv.h"
#include "submit/ssh/login.h"

#include <signal.h>
#include <sys/utsname.h>

static bool settle(struct crew *crew, const char *what, struct error *error)
{
    return crew_await(crew, what, error) && crew_is_whole(crew, error);
}

/* The rest close ranks, as if the list had never had the others. */
static void leave_out_unusable(struct voyage *voyage)
{
    struct crew *crew = &voyage->crew;
    struct topology *topology = &voyage->submission->job.topology;
    struct host *hosts = voyage->site.hosts.items;
    int kept = 0;
    for (int i = 0; i < crew->count; i++) {
        struct login *login = &crew->logins[i];
        if (login->failure) {
            log_warning("%s: %s; the job does without it", login->label, login->failure);
            login_close(login, NULL);
            continue;
        }
        login->node = kept;
        hosts[kept] = hosts[i];
        crew->logins[kept++] = *login;
    }
    crew->count = voyage->site.hosts.count = kept;
    topology->nodes = topology->nodes < kept ? topology->nodes : kept;
    voyage->site = site_of(voyage->submission);
}

static bool check_hosts(struct voyage *voyage, struct error *error)
{
    struct crew *crew = &voyage->crew;
    struct utsname own = {0};
    uname(&own);
    for (int i = 0; i < crew->count; i++)
        crew_log_in(crew, i);
    if (!crew_await(crew, "to log in", error))
        return false;
    int usable = 0;
    for (struct login *login = crew->logins; login < crew->logins + crew->count; login++) {
        if (!login->failure)
            login->failure =
                boot_objection(crew->arena, &login->facts, own.machine, voyage->release.glibc);
        usable += !login->failure;
    }
    if (job_takes_any_hosts(&voyage->submission->job) && usable >= voyage->site.min_nodes)
        leave_out_unusable(voyage);
    return crew_is_whole(crew, error);
}

/* The name that ssh knows node 0 by may mean nothing to the others. So it listens on a free port,
 * and each of them finds which of its addresses leads there. */
static bool introduce(struct voyage *voyage, struct error *error)
{
    struct crew *crew = &voyage->crew;
    struct login *first = crew->logins;
    const char *given = voyage->site.hosts.items[0].address, *password = random_token(crew->arena);
    login_ask(
        first, PACKET_LISTEN,
        json_pack("{so ss si}", "range",
                  json_text(option(line_of_job(voyage->submission->arena, &voyage->submission->job),
                                   "port-range")
                                ->text),
                  "password", password, "others", crew->count - 1));
    if (!settle(crew, "to open a port", error))
        return false;
    if (given)
        json_object_set_new(first->answer, "addresses", json_pack("[s]", given));
    json_object_update_new(first->answer,
                           json_pack("{ss ss}", "password", password, "name", first->label));
    for (int i = 1; i < crew->count; i++)
        login_ask(&crew->logins[i], PACKET_DIAL, json_incref(first->answer));
    return settle(crew, "to reach node 0", error);
}

/* Listed nodes do not meet. Once the submitter has gone, only their stewards can end them together.
 */
static bool needs_introducing(const struct voyage *voyage)
{
    const struct submission *submission = voyage->submission;
    int count = voyage->crew.count;
    return voyage->site.has_lifelines ||
           (submission->request->detached && submission->job.lists_nodes && count > 1 &&
            voyage->site.min_nodes == count);
}

static const char *master_for(const struct voyage *voyage, int node)
{
    const struct login *logins = voyage->crew.logins;
    if (!voyage->site.has_lifelines)
        return NULL;
    /* Node 0 tells the workers of the address that it is given, so that must be a proven one. */
    return endpoint_format(voyage->crew.arena,
                           json_get_text(logins[node ? node : 1].answer, "address"),
                           json_get_int(logins[0].answer, "port"));
}

static bool launch(struct voyage *voyage, struct error *error)
{
    struct crew *crew = &voyage->crew;
    voyage_listen(voyage);
    for (int i = 0; i < crew->count; i++)
        login_ask(&crew->logins[i], PACKET_LAUNCH,
                  json_pack("{so so si sb sb}", "master", json_text(master_for(voyage, i)),
                            "address", json_text(voyage->site.hosts.items[i].address), "fewest",
                            voyage->site.min_nodes, "detached",
                            voyage->submission->request->detached, "ends_alone",
                            !voyage->site.has_lifelines));
    crew_await(crew, "to start the job", NULL);
    for (const struct login *login = crew->logins; login < crew->logins + crew->count; login++)
        if (*json_get_text(login->answer, "warning"))
            log_warning("%s: %s", login->label, json_get_text(login->answer, "warning"));
    return crew_is_whole(crew, error);
}

/* The receipt comes first, since it is the only way back to a job that outlives its links. */
static bool let_go(struct voyage *voyage, const struct job_record *job_record, struct error *error)
{
    struct crew *crew = &voyage->crew;
    if (interrupts_pending())
        return fail(error, ERROR_INTERRUPTED, "interrupted");
    if (!job_record_save(job_record, error))
        return false;
    for (struct login *login = crew->logins; login < crew->logins + crew->count; login++)
        login_ask(login, PACKET_LET_GO, NULL);
    crew_await(crew, "to let go of the job", NULL);
    for (struct login *login = crew->logins; login < crew->logins + crew->count; login++)
        if (!json_is_true(json_object_get(login->answer, "is_let_go")))
            log_warning("%s: %s; the job may have to do without it", login->label,
                        login->failure ? login->failure : "its launcher has ended");
    return true;
}

static void announce(const struct voyage *voyage)
{
    const struct crew *crew = &voyage->crew;
    int spares = crew->count - voyage->submission->job.topology.nodes;
    const char *dir = json_get_text(crew->logins[0].answer, "work");
    bool is_same = true;
    for (int i = 1; i < crew->count; i++)
        is_same &= text_equal(json_get_text(crew->logins[i].answer, "work"), dir);
    log_info("job %s runs on %d host%s%s; its files are in %s%s", voyage->site.id, crew->count,
             plural(crew->count),
             spares > 0 ? arena_printf(crew->arena, ", %d of them spare", spares) : "", dir,
             is_same ? ""
                     : arena_printf(crew->arena, " on %s, and likewise on the others",
                                    crew->logins[0].label));
}

bool voyage_start(struct voyage *voyage, struct job_record *job_record, struct error *error)
{
    struct submission *submission = voyage->submission;
    struct site *site = &voyage->site;
    int listed = site->hosts.count;
    *site = site_of(submission);
    if (site->hosts.count < listed)
        log_info("the job takes the first %d of %d hosts", site->hosts.count, listed);
    if (!release_gather(submission->arena, &voyage->release, error))
        return false;
    site->release = voyage->release.name;
    if (!crew_open(&voyage->crew, submission->arena, site, error))
        return false;
    bool has_started = check_hosts(voyage, error) && voyage_copy(voyage, error) &&
                       (!needs_introducing(voyage) || introduce(voyage, error)) &&
                       launch(voyage, error);
    site_note(site, job_record);
    if (has_started)
        announce(voyage);
    if (has_started && submission->request->detached)
        has_started = let_go(voyage, job_record, error);
    if (!has_started || submission->request->detached)
        voyage_end(voyage);
    return has_started;
}
