#include "submit/ssh/login.h"

#include "base/log.h"
#include "base/random.h"
#include "base/text.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

enum {
    SSH_FAILED = 255,
    MAX_BANNER = 1 << 20,
    COMPLAINTS_KEPT = 4096,
    LINES_QUOTED = 2,
    /* From the end of ssh's output to its own. */
    EXIT_PATIENCE = 1000,
    EXIT_CHECK_INTERVAL = 10,
    MAX_DROPS = 3,
    PAUSE_AFTER_DROP = 300,
};

bool login_is_live(const struct login *login)
{
    return login->stage > LOGIN_QUEUED && login->stage < LOGIN_CLOSED;
}

void login_close(struct login *login, const char *failure)
{
    if (login->ssh.pid > 0)
        tool_kill(&login->ssh);
    wire_free(&login->wire);
    buffer_free(&login->complaints);
    login->stage = LOGIN_CLOSED;
    login->is_awaited = false;
    login->failure = login->failure ? login->failure : failure;
}

/* If that directory is gone, ssh will say what it misses. */
static bool start_ssh(const struct site *site, const struct strlist *words, struct tool *ssh,
                      struct error *error)
{
    int here = site->from ? open(".", O_PATH | O_CLOEXEC) : -1;
    bool has_moved = here >= 0 && chdir(site->from) == 0;
    bool has_started = tool_start(ssh, words->items, TOOL_INPUT | TOOL_OUTPUT | TOOL_ERRORS, error);
    if (has_moved && fchdir(here) < 0)
        log_warning("cannot return to the current directory: %s", strerror(errno));
    if (here >= 0)
        close(here);
    return has_started;
}

void login_start(struct crew *crew, struct login *login)
{
    struct error error;
    struct strlist words =
        site_login(crew->arena, crew->site, &crew->site->hosts.items[login->node]);
    if (!start_ssh(crew->site, &words, &login->ssh, &error)) {
        login_close(login, arena_strdup(crew->arena, error.message));
        return;
    }
    login->stage = LOGIN_DIALLING;
    login->began = clock_now();
    login->wire = (struct wire){.in = login->ssh.output, .out = login->ssh.input};
    buffer_add(&login->wire.unsent, boot_script(crew->arena, crew->site));
}

void login_boot(struct login *login, off_t program_size)
{
    if (program_size)
        buffer_printf(&login->wire.unsent, "%d %lld\n", login->node, (long long)program_size);
    else
        buffer_printf(&login->wire.unsent, "%d " BOOT_GO "\n", login->node);
    buffer_consume(&login->complaints, login->complaints.length);
    login->stage = LOGIN_BOOTING;
    login->is_awaited = true;
    login->wire.heard_at = clock_now();
}

void login_ask(struct login *login, enum packet_kind kind, json_t *json)
{
    if (login->stage != LOGIN_OPEN) {
        json_decref(json);
        return;
    }
    wire_send_json(&login->wire, kind, json);
    login->is_awaited = true;
}

static void read_complaints(struct login *login)
{
    char bytes[COMPLAINTS_KEPT];
    ssize_t length = login->ssh.errors < 0 ? -1 : read(login->ssh.errors, bytes, sizeof bytes);
    for (ssize_t i = 0; i < length; i++)
        if (bytes[i] != '\n' && iscntrl((unsigned char)bytes[i]))
            bytes[i] = ' ';
    if (length > 0)
        buffer_append(&login->complaints, bytes, (size_t)length);
    if (login->complaints.length > COMPLAINTS_KEPT)
        buffer_consume(&login->complaints, login->complaints.length - COMPLAINTS_KEPT);
    if (length == 0) {
        close(login->ssh.errors);
        login->ssh.errors = -1;
    }
}

/* A banner comes first, and the reason last. */
static const char *last_words(struct arena *arena, const struct login *login)
{
    struct strlist lines = strlist_split(arena, buffer_text(&login->complaints), '\n'), said = {0};
    for (int i = 0; i < lines.count; i++)
        if (*lines.items[i])
            strlist_add(arena, &said, lines.items[i]);
    int count = said.count < LINES_QUOTED ? said.count : LINES_QUOTED;
    if (count > 0)
        said = strlist_slice(&said, said.count - count, count);
    return count ? arena_printf(arena, ": %.400s", strlist_join(arena, &said, "; ")) : "";
}

/* Past its MaxStartups, sshd closes new connections at random. A jump host that cannot reach the
 * next closes one too, but says why. */
static bool was_dropped(const struct login *login)
{
    static const char *const signs[] = {"Connection closed by", "Connection reset by", NULL};
    const char *said = buffer_text(&login->complaints);
    return text_has_any(said, signs) && !strstr(said, "open failed") &&
           !strstr(said, "Permission denied");
}

static void queue_again(struct login *login)
{
    wire_free(&login->wire);
    buffer_free(&login->complaints);
    unsigned pause = (unsigned)PAUSE_AFTER_DROP << login->drops++;
    login->not_before = clock_now() + pause + random_below(pause);
    login->stage = LOGIN_QUEUED;
}

static void explain_end(struct crew *crew, struct login *login)
{
    struct arena *arena = crew->arena;
    for (millis until = clock_now() + EXIT_PATIENCE;
         !tool_has_ended(&login->ssh) && clock_now() < until;)
        poll(&(struct pollfd){login->ssh.ended, POLLIN, 0}, 1, EXIT_CHECK_INTERVAL);
    read_complaints(login);
    const char *words = last_words(arena, login);
    int status = tool_kill(&login->ssh);
    if (login->stage == LOGIN_DIALLING && status == SSH_FAILED && login->drops < MAX_DROPS &&
        was_dropped(login)) {
        queue_again(login);
        return;
    }
    const char *what = "the link to it was lost";
    if (login->stage == LOGIN_DIALLING && status == SSH_FAILED)
        what = "ssh cannot log in";
    else if (login->stage == LOGIN_DIALLING)
        what = arena_printf(arena, "the login ended with status %d before its shell was ready",
                            status);
    else if (login->stage == LOGIN_BOOTING && status != SSH_FAILED)
        what = "Longboat cannot be copied to it, or cannot run there";
    login_close(login, arena_printf(arena, "%s%s", what, words));
}

millis login_deadline(const struct crew *crew, const struct login *login)
{
    if (login->stage == LOGIN_QUEUED && login->not_before > clock_now())
        return login->not_before;
    if (login->stage == LOGIN_DIALLING)
        return login->began + crew->site->login_timeout;
    bool should_speak = login->stage == LOGIN_BOOTING || login->stage == LOGIN_OPEN;
    return should_speak ? login->wire.heard_at + crew->site->link_timeout : NEVER;
}

static void give_up(struct crew *crew, struct login *login)
{
    bool is_dialling = login->stage == LOGIN_DIALLING;
    millis timeout = is_dialling ? crew->site->login_timeout : crew->site->link_timeout;
    login_close(login, arena_printf(crew->arena, "it has not answered in %g s (ssh.%s_timeout)%s",
                                    clock_seconds(timeout), is_dialling ? "login" : "link",
                                    last_words(crew->arena, login)));
}

void login_exchange(struct crew *crew, struct login *login, bool is_ready)
{
    /* A shell that takes in the program cannot beat. */
    if (wire_flush(&login->wire) && login->stage == LOGIN_BOOTING)
        login->wire.heard_at = clock_now();
    if (is_ready) {
        wire_receive(&login->wire);
        read_complaints(login);
    }
    if (!login->wire.has_ended && clock_now() >= login_deadline(crew, login))
        give_up(crew, login);
}

static void look_for_greeting(struct crew *crew, struct login *login)
{
    struct buffer *received = &login->wire.received;
    if (!boot_read_greeting(crew->arena, received->data, received->length, &login->facts)) {
        if (received->length > MAX_BANNER)
            login_close(login, "its login prints without end");
        return;
    }
    buffer_consume(received, received->length);
    login->stage = LOGIN_GREETED;
    login->is_awaited = false;
    if (crew->boots_at_once && login->facts.has_release)
        login_boot(login, 0);
    else if (crew->boots_at_once)
        login_close(login, "the job's copy of Longboat is no longer there");
}

static void take(struct crew *crew, struct login *login, struct packet packet)
{
    if (packet.kind == PACKET_ANSWER) {
        json_decref(login->answer);
        login->answer = packet_json(packet);
        login->stage = LOGIN_OPEN;
        login->is_awaited = false;
    } else if (packet.kind == PACKET_FAILURE) {
        login->failure = arena_strndup(crew->arena, packet.data, packet.length);
        login->is_awaited = false;
    } else if (crew->hear) {
        crew->hear(crew->context, login, packet);
    }
}

void login_digest(struct crew *crew, struct login *login)
{
    struct packet packet;
    if (login->stage == LOGIN_DIALLING)
        look_for_greeting(crew, login);
    while (login->stage >= LOGIN_BOOTING && wire_take(&login->wire, &packet))
        take(crew, login, packet);
    if (login_is_live(login) && login->wire.has_ended)
        explain_end(crew, login);
}
