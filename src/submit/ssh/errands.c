#include "submit/ssh/errands.h"

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "submit/chorus.h"
#include "submit/node.h"
#include "submit/ssh/ending.h"
#include "submit/ssh/login.h"
#include "submit/ssh/pacemaker.h"

#include <signal.h>
#include <string.h>
#include <unistd.h>

#define WHERE "ssh host "

struct errand {
    struct site site;
    struct crew crew;
    struct pacemaker *pacemaker;
    struct ending ending; /* of a visit */
};

/* A login that ends early must not end this process. */
static bool begin(struct errand *errand, const struct job_record *job_record, struct error *error)
{
    *errand = (struct errand){0};
    if (!site_recall(job_record, &errand->site, error) ||
        !crew_open(&errand->crew, job_record->arena, &errand->site, error))
        return false;
    errand->crew.boots_at_once = true;
    errand->crew.context = errand;
    signal(SIGPIPE, SIG_IGN);
    return true;
}

static void end(struct errand *errand)
{
    pacemaker_stop(errand->pacemaker);
    for (int i = 0; i < errand->crew.count; i++)
        login_close(&errand->crew.logins[i], NULL);
    crew_close(&errand->crew);
    signal(SIGPIPE, SIG_DFL);
}

/* Each host is asked as soon as it can be, so one that is down delays no other. Frees `json`. */
static void ask(struct errand *errand, int first, int count, enum packet_kind kind, json_t *json)
{
    struct crew *crew = &errand->crew;
    bool *is_asked = arena_alloc(crew->arena, (size_t)crew->count, sizeof *is_asked);
    for (int i = first; i < first + count; i++)
        crew_log_in(crew, i);
    for (crew->remark_at = 0; crew_is_awaited(crew);) {
        crew_step(crew, NEVER);
        for (int i = first; i < first + count; i++) {
            if (crew->logins[i].stage != LOGIN_OPEN || is_asked[i])
                continue;
            login_ask(&crew->logins[i], kind, json_incref(json));
            is_asked[i] = true;
        }
        crew_remark(crew, "to answer");
    }
    json_decref(json);
}

static struct ending ending_of(const struct login *login)
{
    return ending_from(login->failure ? NULL : login->answer);
}

/* Whether it was reached, even if the job's files are gone from it. */
static bool was_reached(const struct login *login)
{
    return login->facts.system && (!login->failure || !login->facts.has_release);
}

static const char *absences(const struct crew *crew)
{
    struct strlist reasons = {0};
    for (const struct login *login = crew->logins; login < crew->logins + crew->count; login++)
        if (login->failure)
            strlist_add(crew->arena, &reasons,
                        arena_printf(crew->arena, "%s: %s", login->label, login->failure));
    return reasons.count ? strlist_join(crew->arena, &reasons, "; ") : NULL;
}

/* To run the job by themselves. */
static bool unreached_hosts_suffice(const struct errand *errand)
{
    int unreached = 0;
    for (int i = 0; i < errand->crew.count; i++)
        unreached += !was_reached(&errand->crew.logins[i]);
    return unreached >= errand->site.min_nodes &&
           !(errand->site.has_lifelines && was_reached(&errand->crew.logins[0]));
}

/* A host that is out of reach may well run on, unless the others show that it cannot. */
static bool may_run_unseen(const struct errand *errand, const struct ending *endings)
{
    for (int i = 0; i < errand->crew.count; i++)
        if (endings[i].kind == ENDING_OWN && endings[i].status == 0 && errand->site.has_lifelines)
            return false;
    return unreached_hosts_suffice(errand);
}

static bool judge(const struct errand *errand, struct submission_state *progress,
                  struct error *error)
{
    const struct crew *crew = &errand->crew;
    struct ending *endings = arena_alloc(crew->arena, (size_t)crew->count, sizeof *endings);
    const struct login *best = crew->logins;
    for (int i = 0; i < crew->count; i++) {
        endings[i] = ending_of(&crew->logins[i]);
        if (endings[i].kind < endings[best->node].kind)
            best = &crew->logins[i];
    }
    bool is_running = endings[best->node].kind == ENDING_NONE;
    *progress =
        (struct submission_state){is_running ? SUBMISSION_RUNNING : SUBMISSION_ENDED,
                                  is_running ? 0 : endings_status(&errand->site, endings),
                                  arena_printf(crew->arena, WHERE "%s", best->label),
                                  absences(crew), .other_places = is_running ? 0 : crew->count - 1};
    return is_running || !may_run_unseen(errand, endings) ||
           fail(error, ERROR_FAILED, "cannot tell how job %s is: %s", errand->site.id,
                progress->detail);
}

/* While node 0 runs, one login is enough. */
bool errand_inspect(const struct job_record *job_record, struct submission_state *progress,
                    struct error *error)
{
    struct errand errand;
    if (!begin(&errand, job_record, error))
        return false;
    ask(&errand, 0, 1, PACKET_INSPECT, NULL);
    if (ending_of(errand.crew.logins).kind != ENDING_NONE)
        ask(&errand, 1, errand.crew.count - 1, PACKET_INSPECT, NULL);
    bool is_known = judge(&errand, progress, error);
    end(&errand);
    return is_known;
}

bool errand_reach(const struct job_record *job_record, const struct submission_state *progress,
                  const struct strlist *words, struct strlist *command)
{
    struct arena *arena = job_record->arena;
    struct site site;
    if (!text_starts(progress->where, WHERE) || !site_recall(job_record, &site, &(struct error){0}))
        return false;
    int node = site.hosts.count - 1;
    while (node > 0 &&
           !text_equal(host_label(arena, &site.hosts.items[node]), progress->where + strlen(WHERE)))
        node--;
    strlist_add(arena, command, own_program_path(arena));
    strlist_add(arena, command, "ssh-visit");
    strlist_add(arena, command, job_record->id);
    strlist_add(arena, command,
                arena_printf(arena, "%d", (node + progress->place) % site.hosts.count));
    strlist_extend(arena, command, words);
    return true;
}

/* True if any host did as it was asked. Those that did not are named. */
static bool sum_up(const struct errand *errand, const char *consequence, struct error *error)
{
    const struct crew *crew = &errand->crew;
    int failures = 0;
    for (int i = 0; i < crew->count; i++)
        failures += crew->logins[i].failure != NULL;
    if (failures == crew->count)
        return fail(error, ERROR_FAILED, "cannot reach job %s: %s", errand->site.id,
                    absences(crew));
    for (int i = 0; i < crew->count; i++)
        if (crew->logins[i].failure)
            log_warning("%s: %s; %s", crew->logins[i].label, crew->logins[i].failure, consequence);
    return true;
}

/* Each console is kept until all have come, so that they are shown one after another. */
static void hear_console(void *context, struct login *login, struct packet packet)
{
    struct buffer *consoles = context;
    if (packet.kind == PACKET_OUTPUT)
        buffer_append(&consoles[login->node], packet.data, packet.length);
}

bool errand_replay(const struct job_record *job_record, struct error *error)
{
    struct errand errand;
    if (!begin(&errand, job_record, error))
        return false;
    struct crew *crew = &errand.crew;
    struct buffer *consoles = arena_alloc(crew->arena, (size_t)crew->count, sizeof *consoles);
    crew->hear = hear_console;
    crew->context = consoles;
    ask(&errand, 0, crew->count, PACKET_REPLAY, NULL);
    bool is_shown = sum_up(&errand, "its output is missing", error);
    end(&errand);
    struct chorus *chorus = chorus_new(crew->count);
    for (int i = 0; i < crew->count; i++) {
        chorus_name(chorus, i, crew->logins[i].label);
        chorus_feed(chorus, i, STDOUT_FILENO, buffer_text(&consoles[i]), consoles[i].length);
        buffer_free(&consoles[i]);
    }
    chorus_free(chorus);
    return is_shown;
}

bool errand_cancel(const struct job_record *job_record, bool now, struct error *error)
{
    struct errand errand;
    if (!begin(&errand, job_record, error))
        return false;
    ask(&errand, 0, errand.crew.count, PACKET_CANCEL, json_pack("{sb}", "now", now));
    bool all_will_stop = errand.site.has_lifelines && !unreached_hosts_suffice(&errand);
    bool is_told = sum_up(&errand,
                          all_will_stop ? "if it is up, it will stop when it misses the others"
                                        : "if it is up, its ranks may run on",
                          error);
    end(&errand);
    return is_told;
}

static void hear_visit(void *context, struct login *login, struct packet packet)
{
    struct errand *errand = context;
    if (packet.kind == PACKET_ENDED) {
        json_t *json = packet_json(packet);
        errand->ending = ending_from(json);
        json_decref(json);
        login_close(login, NULL);
        return;
    }
    pacemaker_take_over(errand->pacemaker);
    size_t written = write_all(packet.kind == PACKET_OUTPUT ? STDOUT_FILENO : STDERR_FILENO,
                               packet.data, packet.length);
    pacemaker_hand_back(errand->pacemaker);
    if (written < packet.length) {
        errand->ending = (struct ending){ENDING_OWN, STATUS_SIGNAL_BASE + SIGPIPE};
        login_close(login, NULL);
    }
}

int errand_visit(const struct job_record *job_record, int node, const struct strlist *words)
{
    struct errand errand;
    struct error error;
    if (!begin(&errand, job_record, &error))
        return error_report(&error);
    node %= errand.crew.count;
    struct login *login = &errand.crew.logins[node];
    errand.crew.hear = hear_visit;
    ask(&errand, node, 1, PACKET_VISIT, json_pack("{so}", "words", json_texts(words)));
    errand.pacemaker = pacemaker_start(&errand.crew, NULL, NULL);
    while (login_is_live(login) && !login->failure)
        crew_step(&errand.crew, NEVER);
    if (errand.ending.kind == ENDING_NONE)
        log_error("%s: %s", login->label, login->failure);
    end(&errand);
    return errand.ending.kind == ENDING_NONE ? STATUS_INTERNAL : errand.ending.status;
}
