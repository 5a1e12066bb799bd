#include "submit/ssh/crew.h"

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "submit/interrupts.h"
#include "submit/ssh/login.h"

#include <signal.h>
#include <string.h>
#include <unistd.h>

enum {
    WATCHES_OF_A_LOGIN = 3,
    FILES_OF_A_LOGIN = 5, /* its pipes, its process, and the file that it is being sent */
    OTHER_FILES = 32,
    REMARK_AFTER = 5000,
    REMARK_EVERY = 30000,
    MAX_STEP = 1000,
    HOSTS_NAMED = 5,
    CLEARING_PATIENCE = 10000,
};

bool crew_open(struct crew *crew, struct arena *arena, const struct site *site, struct error *error)
{
    size_t count = (size_t)site->hosts.count;
    *crew = (struct crew){
        .arena = arena,
        .site = site,
        .count = site->hosts.count,
        .logins = arena_alloc(arena, count, sizeof *crew->logins),
        .watches = arena_alloc(arena, count * WATCHES_OF_A_LOGIN + 1, sizeof *crew->watches),
    };
    for (int i = 0; i < crew->count; i++)
        crew->logins[i] =
            (struct login){.node = i, .label = host_label(arena, &site->hosts.items[i])};
    size_t files = count * FILES_OF_A_LOGIN + OTHER_FILES;
    return file_limit_raise().rlim_max >= files ||
           fail_invalid(error,
                        "%zu hosts need a hard limit of %zu open files here; see 'ulimit -Hn'",
                        count, files);
}

void crew_log_in(struct crew *crew, int node)
{
    crew->logins[node].stage = LOGIN_QUEUED;
    crew->logins[node].is_awaited = true;
}

static void start_queued(struct crew *crew)
{
    int dialling = 0;
    for (int i = 0; i < crew->count; i++)
        dialling += crew->logins[i].stage == LOGIN_DIALLING;
    for (int i = 0; i < crew->count && dialling < crew->site->parallel; i++) {
        if (crew->logins[i].stage != LOGIN_QUEUED || clock_now() < crew->logins[i].not_before)
            continue;
        login_start(crew, &crew->logins[i]);
        dialling += crew->logins[i].stage == LOGIN_DIALLING;
    }
}

static millis beat(const struct crew *crew, struct login *login)
{
    bool can_beat = login->stage == LOGIN_OPEN && login->wire.out >= 0;
    return can_beat ? wire_beat(&login->wire, crew->site->link_timeout) : NEVER;
}

void crew_beat(struct crew *crew)
{
    for (int i = 0; i < crew->count; i++)
        if (beat(crew, &crew->logins[i]) != NEVER)
            wire_flush(&crew->logins[i].wire);
}

static struct pollfd *watches_of(const struct crew *crew, int node)
{
    return crew->watches + 1 + (size_t)node * WATCHES_OF_A_LOGIN;
}

static void await_activity(struct crew *crew, millis until, int interrupts)
{
    bool has_live_login = false;
    crew->watches[0] = (struct pollfd){interrupts, POLLIN, 0};
    for (int i = 0; i < crew->count; i++) {
        struct login *login = &crew->logins[i];
        struct pollfd *watches = watches_of(crew, i);
        bool is_live = login_is_live(login);
        has_live_login |= is_live || login->stage == LOGIN_QUEUED;
        until = clock_earlier(until, clock_earlier(beat(crew, login), login_deadline(crew, login)));
        watches[0] = (struct pollfd){is_live ? login->wire.in : -1, POLLIN, 0};
        watches[1] = (struct pollfd){is_live ? login->ssh.errors : -1, POLLIN, 0};
        watches[2] = (struct pollfd){login->wire.unsent.length ? login->wire.out : -1, POLLOUT, 0};
    }
    millis wait = clock_earlier(clock_later(until - clock_now(), 0), MAX_STEP);
    poll(crew->watches, (nfds_t)crew->count * WATCHES_OF_A_LOGIN + 1,
         has_live_login ? (int)wait : 0);
}

/* All are read before any is heard, since showing what one says may take any time. */
static void step(struct crew *crew, millis until, int interrupts)
{
    start_queued(crew);
    await_activity(crew, until, interrupts);
    for (int i = 0; i < crew->count; i++)
        if (login_is_live(&crew->logins[i]))
            login_exchange(crew, &crew->logins[i],
                           watches_of(crew, i)[0].revents || watches_of(crew, i)[1].revents);
    for (int i = 0; i < crew->count; i++)
        if (login_is_live(&crew->logins[i]))
            login_digest(crew, &crew->logins[i]);
}

void crew_step(struct crew *crew, millis until)
{
    step(crew, until, interrupts_fd());
}

bool crew_is_awaited(const struct crew *crew)
{
    for (int i = 0; i < crew->count; i++)
        if (crew->logins[i].is_awaited)
            return true;
    return false;
}

void crew_remark(struct crew *crew, const char *what)
{
    crew->remark_at = crew->remark_at ? crew->remark_at : clock_now() + REMARK_AFTER;
    if (clock_now() < crew->remark_at)
        return;
    crew->remark_at = clock_now() + REMARK_EVERY;
    struct strlist named = {0};
    int others = 0;
    for (int i = 0; i < crew->count; i++)
        if (crew->logins[i].is_awaited && named.count < HOSTS_NAMED)
            strlist_add(crew->arena, &named, crew->logins[i].label);
        else
            others += crew->logins[i].is_awaited;
    if (named.count > 0)
        log_info("waiting for %s%s %s", strlist_join(crew->arena, &named, ", "),
                 others ? arena_printf(crew->arena, " and %d more", others) : "", what);
}

bool crew_await(struct crew *crew, const char *what, struct error *error)
{
    for (crew->remark_at = 0; crew_is_awaited(crew); crew_remark(crew, what)) {
        if (error && interrupts_pending())
            return fail(error, ERROR_INTERRUPTED, "interrupted");
        step(crew, NEVER, error ? interrupts_fd() : -1);
    }
    return true;
}

bool crew_is_whole(const struct crew *crew, struct error *error)
{
    int failures = 0;
    for (int i = 0; i < crew->count; i++) {
        if (crew->logins[i].failure)
            log_error("%s: %s", crew->logins[i].label, crew->logins[i].failure);
        failures += crew->logins[i].failure != NULL;
    }
    return failures == 0 ||
           fail(error, ERROR_FAILED, "%d of %d host%s cannot be used, so the job was not started",
                failures, crew->count, plural(crew->count));
}

/* The end of its input makes a host clear up, and then its login ends. */
static void hang_up(struct login *login)
{
    if (login->stage < LOGIN_BOOTING || login->stage == LOGIN_CLOSED) {
        login_close(login, NULL);
        return;
    }
    buffer_consume(&login->wire.unsent, login->wire.unsent.length);
    close(login->ssh.input);
    login->ssh.input = login->wire.out = -1;
}

void crew_close(struct crew *crew)
{
    crew->hear = NULL;
    crew->remark_at = 0;
    for (int i = 0; i < crew->count; i++)
        hang_up(&crew->logins[i]);
    for (millis until = clock_now() + CLEARING_PATIENCE; clock_now() < until;
         step(crew, until, -1)) {
        for (int i = 0; i < crew->count; i++)
            crew->logins[i].is_awaited = login_is_live(&crew->logins[i]);
        if (!crew_is_awaited(crew))
            break;
        crew_remark(crew, "to clear up");
    }
    for (int i = 0; i < crew->count; i++) {
        login_close(&crew->logins[i], NULL);
        json_decref(crew->logins[i].answer);
        crew->logins[i].answer = NULL;
    }
}
