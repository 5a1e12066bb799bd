#include "base/sections.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MILLISECOND INT64_C(1000000)
#define OPEN_FLAGS (O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY)

static int by_precedence(const void *left, const void *right)
{
    const struct section_slot *a = left, *b = right;
    if (!a->entry.is_in_background != !b->entry.is_in_background)
        return a->entry.is_in_background ? -1 : 1;
    return (a->number > b->number) - (a->number < b->number);
}

static bool is_past(int64_t nanoseconds, millis now)
{
    return nanoseconds >= 0 && nanoseconds / MILLISECOND <= now;
}

static millis as_timeout(int64_t nanoseconds)
{
    return nanoseconds > 0 ? clock_later(nanoseconds / MILLISECOND, 1) : 0;
}

static void read_open(struct sections *sections, const struct section_table *table, millis now)
{
    struct section_slot slots[MAX_OPEN_SECTIONS];
    memcpy(slots, table->slots, sizeof slots);
    qsort(slots, MAX_OPEN_SECTIONS, sizeof *slots, by_precedence);
    for (int i = 0; i < MAX_OPEN_SECTIONS; i++) {
        const struct section_entry *entry = &slots[i].entry;
        if (!slots[i].number || !is_past(entry->began_at, now) ||
            slots[i].check != (section_hash(entry, sizeof *entry) ^ slots[i].number))
            continue;
        struct section *section = &sections->open[sections->open_count++];
        *section = (struct section){.began_at = entry->began_at / MILLISECOND,
                                    .timeout = as_timeout(entry->timeout),
                                    .is_saving = entry->is_saving != 0,
                                    .pid = entry->pid,
                                    .session = entry->session};
        memcpy(section->name, entry->name, SECTION_NAME_SIZE - 1);
    }
}

static void read_ended(struct sections *sections, const struct section_table *table)
{
    for (int i = 0; i < MAX_SECTION_NAMES; i++) {
        const struct section_total *total = &table->totals[i];
        if (!total->count || total->count > INT64_MAX / 64 || total->time < 0 ||
            total->longest < 0 || total->name_hash != section_hash(total->name, SECTION_NAME_SIZE))
            continue;
        struct section_time *time = &sections->ended[sections->ended_count++];
        *time = (struct section_time){.count = (int64_t)total->count,
                                      .total = total->time / MILLISECOND,
                                      .longest = total->longest / MILLISECOND};
        memcpy(time->name, total->name, SECTION_NAME_SIZE - 1);
    }
}

void sections_interpret(const struct progress_file *file, millis now, struct sections *sections)
{
    const struct section_table *table = &file->sections;
    *sections = (struct sections){
        .expects_beats = file->expects_beats != 0,
        .has_unnumbered_beats = file->has_unnumbered_beats != 0,
        .shortest_timeout = as_timeout(table->shortest_timeout),
        .changed_at = is_past(table->changed_at, now) ? table->changed_at / MILLISECOND : 0};
    read_open(sections, table, now);
    read_ended(sections, table);
}

/* A session that is the worker's shows that the pid is of this process's namespace. */
static bool is_abandoned(const struct section *section, pid_t worker)
{
    return section->session == worker && section->pid != worker && section->pid > 0 &&
           kill(section->pid, 0) < 0 && errno == ESRCH;
}

void sections_read(const char *path, pid_t worker, struct sections *sections)
{
    struct progress_file file;
    *sections = (struct sections){0};
    int fd = open(path, O_RDONLY | OPEN_FLAGS);
    if (fd < 0)
        return;
    ssize_t length = pread(fd, &file, sizeof file, 0);
    close(fd);
    if (length != sizeof file || file.beats.version > HEARTBEAT_FILE_VERSION)
        return;
    sections_interpret(&file, clock_now(), sections);
    int kept = 0;
    for (int i = 0; i < sections->open_count; i++)
        if (!is_abandoned(&sections->open[i], worker))
            sections->open[kept++] = sections->open[i];
    sections->open_count = kept;
}

const struct section *sections_innermost(const struct sections *sections)
{
    return sections->open_count ? &sections->open[sections->open_count - 1] : NULL;
}

const struct section *sections_limiting(const struct sections *sections)
{
    for (int i = sections->open_count - 1; i >= 0; i--)
        if (sections->open[i].timeout)
            return &sections->open[i];
    return NULL;
}

void sections_set_signal_waits(const char *path, bool waits)
{
    uint32_t value = waits;
    int fd = open(path, O_WRONLY | OPEN_FLAGS);
    if (fd < 0)
        return;
    /* If it fails, the signal only comes after a later save. */
    (void)!pwrite(fd, &value, sizeof value, offsetof(struct progress_file, signal_waits));
    close(fd);
}
