/* Sending all hosts their files at once, each at its own pace. */
#include "submit/ssh/voyage.h"

#include "base/log.h"
#include "base/text.h"
#include "submit/interrupts.h"
#include "submit/launcher_argv.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

enum {
    PROGRESS_EVERY = 3000,
    PRIVATE_MODE = 0600,
};

struct delivery {
    struct login *login;
    const struct paper *papers;
    int release_count, paper_count;
    off_t program_left;

    bool is_prepared, is_sent;
    int next;         /* among the release's files, then the papers, then the cargo */
    struct item item; /* that is being sent, if it has a name */
    off_t offset;
    int fd;
};

struct copying {
    struct voyage *voyage;
    struct delivery *deliveries;
    off_t size, sent;
};

const char *size_in_words(struct arena *arena, off_t size)
{
    static const char *const units[] = {"kB", "MB", "GB", "TB"};
    double amount = (double)size / 1000;
    size_t unit = 0;
    for (; amount >= 1000 && unit + 1 < COUNT_OF(units); unit++)
        amount /= 1000;
    return arena_printf(arena, "%.1f %s", amount, units[unit]);
}

static void plan(struct copying *copying, int node, bool takes_slots)
{
    struct voyage *voyage = copying->voyage;
    struct delivery *delivery = &copying->deliveries[node];
    struct submission own = *voyage->submission;
    if (takes_slots)
        own.job.topology.workers = voyage->site.hosts.items[node].slots;
    *delivery = (struct delivery){&voyage->crew.logins[node], submission_papers(&own), .fd = -1};
    for (const struct paper *paper = delivery->papers; paper->name; paper++) {
        delivery->paper_count++;
        copying->size += (off_t)strlen(paper->text);
    }
    copying->size += own.file_set.size;
    if (!delivery->login->facts.has_release) {
        delivery->release_count = voyage->release.count;
        delivery->program_left = voyage->release.program.size;
        copying->size += voyage->release.size;
    }
}

/* A shell that takes in the program is silent, and ssh buffers so much that its progress cannot be
 * seen. So only a few at a time share the way out. Returns whether any does now. */
static bool boot_some(struct copying *copying)
{
    struct crew *crew = &copying->voyage->crew;
    int booting = 0;
    for (int i = 0; i < crew->count; i++)
        booting += crew->logins[i].stage == LOGIN_BOOTING;
    for (int i = 0; i < crew->count; i++) {
        off_t size = copying->deliveries[i].program_left;
        if (crew->logins[i].stage == LOGIN_GREETED && (!size || booting < crew->site->parallel)) {
            login_boot(&crew->logins[i], size);
            booting++;
        }
    }
    return booting > 0;
}

static struct item next_item(const struct voyage *voyage, struct delivery *delivery)
{
    const struct file_set *file_set = &voyage->submission->file_set;
    int index = delivery->next++;
    if (index < delivery->release_count)
        return voyage->release.others[index];
    index -= delivery->release_count;
    if (index < delivery->paper_count) {
        const struct paper *paper = &delivery->papers[index];
        return (struct item){SHELF_PAPERS, paper->name, paper->text, NULL,
                             (off_t)strlen(paper->text)};
    }
    index -= delivery->paper_count;
    if (index >= file_set->count)
        return (struct item){0};
    const struct file_entry *parcel = &file_set->items[index];
    return (struct item){.shelf = SHELF_WORK,
                         .name = parcel->name,
                         .source = parcel->source,
                         .size = parcel->size,
                         .mode = parcel->mode,
                         .modified = parcel->modified};
}

static void end_item(struct delivery *delivery)
{
    if (delivery->fd >= 0)
        close(delivery->fd);
    delivery->fd = -1;
    delivery->item.name = NULL;
}

static bool begin_item(struct voyage *voyage, struct delivery *delivery, struct error *error)
{
    struct item *item = &delivery->item;
    *item = next_item(voyage, delivery);
    delivery->offset = 0;
    if (!item->name) {
        login_ask(delivery->login, PACKET_STOWED, NULL);
        return delivery->is_sent = true;
    }
    if (item->source && (delivery->fd = open(item->source, O_RDONLY | O_CLOEXEC)) < 0)
        return fail_invalid(error, "cannot read %s: %s", item->source, strerror(errno));
    struct buffer header = {0};
    buffer_printf(&header, "%c%03o%lld %s", item->shelf, item->mode | PRIVATE_MODE,
                  (long long)item->modified, item->name);
    wire_send(&delivery->login->wire, PACKET_FILE, header.data, header.length);
    buffer_free(&header);
    return true;
}

static size_t piece_of(off_t left)
{
    return left < WIRE_PIECE ? (size_t)left : WIRE_PIECE;
}

static bool send_piece(struct copying *copying, struct delivery *delivery, struct error *error)
{
    const struct item *item = &delivery->item;
    char bytes[WIRE_PIECE];
    size_t length = piece_of(item->size - delivery->offset);
    ssize_t got =
        item->source ? pread(delivery->fd, bytes, length, delivery->offset) : (ssize_t)length;
    if (got != (ssize_t)length)
        return fail_invalid(error, "cannot read %s: %s", item->source,
                            got < 0 ? strerror(errno)
                                    : "it has changed since the submission began");
    wire_send(&delivery->login->wire, PACKET_BYTES,
              item->source ? bytes : item->bytes + delivery->offset, length);
    delivery->offset += got;
    copying->sent += got;
    if (delivery->offset == item->size)
        end_item(delivery);
    return true;
}

static void send_program(struct copying *copying, struct delivery *delivery)
{
    const struct item *program = &copying->voyage->release.program;
    struct buffer *unsent = &delivery->login->wire.unsent;
    while (delivery->program_left > 0 && unsent->length < WIRE_BACKLOG) {
        size_t length = piece_of(delivery->program_left);
        buffer_append(unsent, program->bytes + program->size - delivery->program_left, length);
        delivery->program_left -= (off_t)length;
        copying->sent += (off_t)length;
    }
}

static bool top_up(struct copying *copying, struct delivery *delivery, struct error *error)
{
    struct login *login = delivery->login;
    if (login->stage != LOGIN_OPEN || login->failure || delivery->is_sent)
        return true;
    if (!delivery->is_prepared)
        wire_send_json(
            &login->wire, PACKET_PREPARE,
            json_pack("{so}", "directory", json_text(copying->voyage->submission->job.directory)));
    delivery->is_prepared = login->is_awaited = true;
    while (!delivery->is_sent && login->wire.unsent.length < WIRE_BACKLOG)
        if (!(delivery->item.name ? send_piece(copying, delivery, error)
                                  : begin_item(copying->voyage, delivery, error)))
            return false;
    return true;
}

static void tell_progress(const struct copying *copying)
{
    struct crew *crew = &copying->voyage->crew;
    int done = 0;
    for (int i = 0; i < crew->count; i++)
        done += copying->deliveries[i].is_sent && !crew->logins[i].is_awaited;
    log_info("copied %s of %s; %d of %d hosts are ready", size_in_words(crew->arena, copying->sent),
             size_in_words(crew->arena, copying->size), done, crew->count);
}

/* After one host has failed, the others are only given the time to start, or to fail likewise. */
static bool is_in_vain(const struct crew *crew)
{
    bool has_failure = false, is_booting = false;
    for (int i = 0; i < crew->count; i++) {
        has_failure |= crew->logins[i].failure != NULL;
        is_booting |= crew->logins[i].stage == LOGIN_BOOTING;
    }
    return has_failure && !is_booting;
}

static bool deliver(struct copying *copying, struct error *error)
{
    struct crew *crew = &copying->voyage->crew;
    for (millis progress_at = clock_now() + PROGRESS_EVERY;; crew_step(crew, progress_at)) {
        bool is_booting = boot_some(copying);
        for (int i = 0; i < crew->count; i++)
            if (crew->logins[i].stage == LOGIN_BOOTING)
                send_program(copying, &copying->deliveries[i]);
            else if (!is_booting && !top_up(copying, &copying->deliveries[i], error))
                return false;
        if (!crew_is_awaited(crew) || is_in_vain(crew))
            return crew_is_whole(crew, error);
        if (interrupts_pending())
            return fail(error, ERROR_INTERRUPTED, "interrupted");
        if (clock_now() >= progress_at) {
            tell_progress(copying);
            progress_at = clock_now() + PROGRESS_EVERY;
        }
    }
}

static void announce(const struct voyage *voyage)
{
    const struct crew *crew = &voyage->crew;
    const struct file_set *file_set = &voyage->submission->file_set;
    int lacking = 0;
    for (int i = 0; i < crew->count; i++)
        lacking += !crew->logins[i].facts.has_release;
    if (lacking > 0)
        log_info("copying Longboat (%s) to %d host%s",
                 size_in_words(crew->arena, voyage->release.size), lacking, plural(lacking));
    if (file_set->count > 0)
        log_info("copying %d file%s (%s) to %d host%s", file_set->count, plural(file_set->count),
                 size_in_words(crew->arena, file_set->size), crew->count, plural(crew->count));
}

bool voyage_copy(struct voyage *voyage, struct error *error)
{
    struct crew *crew = &voyage->crew;
    struct copying copying = {
        voyage, arena_alloc(crew->arena, (size_t)crew->count, sizeof *copying.deliveries)};
    bool takes_slots = !line_counts_workers(voyage->submission->arena, &voyage->submission->job);
    for (int i = 0; i < crew->count; i++)
        plan(&copying, i, takes_slots);
    announce(voyage);
    bool is_delivered = deliver(&copying, error);
    for (int i = 0; i < crew->count; i++)
        end_item(&copying.deliveries[i]);
    return is_delivered;
}
