#include "supervise/retention.h"

#include "base/buffer.h"
#include "base/files.h"
#include "base/text.h"
#include "supervise/output/log_index.h"

#include <stdlib.h>
#include <string.h>

/* What stands before an attempt's number in a name. */
static const char *const own_prefixes[] = {OUTPUT_DIR_PREFIX, "attempt_", "error.", "last-output.",
                                           "stacks.",         "beats.",   "gloo.",  NULL};
static const char *const user_dir_prefixes[] = {"attempt_", NULL};

/* The attempt that a file or directory of this name belongs to, or -1. */
static long attempt_of(const char *name, const char *const *prefixes)
{
    if (!text_starts_any(name, prefixes))
        return -1;
    const char *digits = name + strcspn(name, "._") + 1;
    char *end;
    long number = strtol(digits, &end, 10);
    return end > digits && (!*end || *end == '.') ? number : -1;
}

static bool is_kept(const struct retention *retention, long attempt)
{
    for (int i = 0; i < KEPT_ATTEMPTS; i++)
        if (retention->latest[i] == attempt)
            return true;
    return attempt == retention->first;
}

/* It lists the directory, and so makes up for a pass that was skipped while the disk hung. */
static void prune_dir(const struct retention *retention, const char *dir,
                      const char *const *prefixes)
{
    struct arena arena = {0};
    struct strlist names = dir_list(&arena, dir);
    for (int i = 0; i < names.count; i++) {
        long attempt = attempt_of(names.items[i], prefixes);
        if (attempt >= 0 && !is_kept(retention, attempt))
            dir_remove(arena_printf(&arena, "%s/%s", dir, names.items[i]));
    }
    arena_free(&arena);
}

/* `data` is a struct retention, followed by the directory's path. */
static void prune_task(void *prefixes, const void *data, size_t length)
{
    (void)length;
    const struct retention *retention = data;
    prune_dir(retention, (const char *)(retention + 1), (const char *const *)prefixes);
}

static void queue_prune(const struct retention *retention, struct file_queue *queue,
                        const char *dir, const char *const *prefixes)
{
    if (!file_queue_has_room(queue, LOAD_RECORDS))
        return;
    struct buffer data = {0};
    buffer_append(&data, retention, sizeof *retention);
    buffer_add(&data, dir);
    file_queue_add(queue, prune_task, (void *)prefixes, data.data, data.length);
    buffer_free(&data);
}

void retention_prune(struct retention *retention, const struct supervisor_state *supervisor,
                     const struct plan *plan)
{
    const struct job_dirs *dirs = supervisor->dirs;
    int *slot = &retention->latest[retention->count % KEPT_ATTEMPTS];
    int oldest = *slot;
    *slot = plan->generation->number;
    if (retention->count++ == 0)
        retention->first = *slot;
    log_index_begin_attempt(supervisor->log_index, *slot);
    if (retention->count <= KEPT_ATTEMPTS)
        return;
    if (!is_kept(retention, oldest))
        log_index_remove_attempt(supervisor->log_index, oldest, plan->attempts_dir != NULL);
    if (dirs->has_temp)
        prune_dir(retention, supervisor->spec->temp_dir, own_prefixes);
    queue_prune(retention, supervisor->writes, dirs->own, own_prefixes);
    if (plan->attempts_dir && !text_equal(plan->attempts_dir, dirs->own))
        queue_prune(retention, supervisor->writes, plan->attempts_dir, user_dir_prefixes);
}
