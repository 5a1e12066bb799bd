/* Showing a job's output until it ends, and passing interrupts on. */
#include "submit/ssh/voyage.h"

#include "base/log.h"
#include "submit/chorus.h"
#include "submit/interrupts.h"
#include "submit/ssh/login.h"
#include "submit/ssh/pacemaker.h"

#include <signal.h>
#include <unistd.h>

enum {
    /* Launchers that have met end together without being told. */
    STRANDED_AFTER = 2000,
    KILL_PATIENCE = 10000,
};

struct following {
    struct voyage *voyage;
    int signal; /* that the user stopped it with */
    bool has_told_of_it;
    millis stranded_at, give_up_at;
};

static void hear(void *context, struct login *login, struct packet packet)
{
    struct voyage *voyage = context;
    if (packet.kind == PACKET_OUTPUT || packet.kind == PACKET_ERRORS) {
        /* The id is all that a detached submission prints on its output. */
        bool is_output = packet.kind == PACKET_OUTPUT && !voyage->submission->request->detached;
        pacemaker_take_over(voyage->pacemaker);
        chorus_feed(voyage->chorus, login->node, is_output ? STDOUT_FILENO : STDERR_FILENO,
                    packet.data, packet.length);
        pacemaker_hand_back(voyage->pacemaker);
    } else if (packet.kind == PACKET_ENDED) {
        json_t *json = packet_json(packet);
        voyage->endings[login->node] = ending_from(json);
        if (voyage->is_stranded)
            voyage->endings[login->node].kind = ENDING_STRANDED;
        json_decref(json);
        login_close(login, NULL);
    }
}

void voyage_listen(struct voyage *voyage)
{
    struct crew *crew = &voyage->crew;
    voyage->endings = arena_alloc(crew->arena, (size_t)crew->count, sizeof *voyage->endings);
    voyage->chorus = chorus_new(crew->count);
    for (int i = 0; i < crew->count; i++)
        chorus_name(voyage->chorus, i, crew->logins[i].label);
    crew->hear = hear;
    crew->context = voyage;
}

void voyage_end(struct voyage *voyage)
{
    pacemaker_stop(voyage->pacemaker);
    crew_close(&voyage->crew);
    chorus_free(voyage->chorus);
}

static void signal_all(struct crew *crew, int number)
{
    for (int i = 0; i < crew->count; i++)
        if (crew->logins[i].stage == LOGIN_OPEN)
            wire_send(&crew->logins[i].wire, PACKET_SIGNAL, &(char){(char)number}, 1);
}

static void pass_on(struct following *following, int number)
{
    struct crew *crew = &following->voyage->crew;
    if (!following->signal) {
        following->signal = number;
        signal_all(crew, number);
    } else if (number == SIGINT) {
        /* A third leaves the hosts that have not answered to their own devices. */
        following->give_up_at = following->give_up_at == NEVER ? clock_now() + KILL_PATIENCE : 0;
        signal_all(crew, SIGKILL);
    }
}

/* It says nothing, so that the pacemaker can call it while the output is held up. */
static void take_interrupts(void *following)
{
    for (int number; (number = interrupts_take());)
        pass_on(following, number);
}

static void tell_of_stop(struct following *following)
{
    if (following->signal && !following->has_told_of_it)
        log_info("stopping the job%s",
                 following->signal == SIGINT ? "; Ctrl-C again kills it" : "");
    following->has_told_of_it = following->signal != 0;
}

/* Returns how many nodes have neither failed nor been lost. */
static int take_stock(struct voyage *voyage)
{
    int sound = 0;
    for (int i = 0; i < voyage->crew.count; i++) {
        struct login *login = &voyage->crew.logins[i];
        struct ending *ending = &voyage->endings[i];
        if (login->stage == LOGIN_CLOSED && ending->kind == ENDING_NONE) {
            log_warning("%s: %s; if it is up, it stops its ranks by itself", login->label,
                        login->failure);
            *ending = (struct ending){ENDING_UNKNOWN, STATUS_INTERNAL};
        }
        login->is_awaited = login->stage != LOGIN_CLOSED;
        sound += ending->status == 0;
    }
    return sound;
}

/* Where there are lifelines, the stewards see to this. */
static void stop_if_stranded(struct following *following, int sound)
{
    const struct site *site = &following->voyage->site;
    if (site->has_lifelines || sound >= site->min_nodes || following->signal ||
        following->voyage->is_stranded)
        return;
    following->stranded_at = clock_earlier(following->stranded_at, clock_now() + STRANDED_AFTER);
    if (clock_now() < following->stranded_at)
        return;
    log_error("only %d of the %d nodes that the job needs are left; stopping them", sound,
              site->min_nodes);
    following->voyage->is_stranded = true;
    signal_all(&following->voyage->crew, SIGTERM);
}

static bool has_lost_coordinator(const struct voyage *voyage)
{
    return voyage->site.has_lifelines && voyage->endings[0].kind != ENDING_NONE;
}

int voyage_follow(struct voyage *voyage, struct job_record *job_record)
{
    struct crew *crew = &voyage->crew;
    struct following following = {voyage, .stranded_at = NEVER, .give_up_at = NEVER};
    voyage->pacemaker = pacemaker_start(crew, take_interrupts, &following);
    crew->remark_at = 0;
    for (int sound = take_stock(voyage);
         crew_is_awaited(crew) && clock_now() < following.give_up_at; sound = take_stock(voyage)) {
        take_interrupts(&following);
        tell_of_stop(&following);
        stop_if_stranded(&following, sound);
        if (following.signal || voyage->is_stranded || has_lost_coordinator(voyage))
            crew_remark(crew, "to end");
        crew_step(crew, following.give_up_at);
    }
    for (int i = 0; i < crew->count; i++)
        if (crew->logins[i].is_awaited)
            login_close(&crew->logins[i], "it has not told of its end");
    tell_of_stop(&following);
    take_stock(voyage);
    int status = following.signal ? STATUS_SIGNAL_BASE + following.signal
                                  : endings_status(&voyage->site, voyage->endings);
    voyage_end(voyage);
    job_record_note_end(job_record, status);
    return status;
}
