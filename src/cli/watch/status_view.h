/* A job's status, or a list of jobs, as text for a terminal. It does no I/O. */
#pragma once

#include "base/buffer.h"
#include "cli/watch/job_status.h"
#include "cli/watch/ranks.h"

struct status_view {
    struct arena *arena;
    struct buffer *out;
    int width;
    bool shows_all;  /* or else long lists are cut to what stands out */
    bool shows_hint; /* on how to see more of a listed job */
    const struct rank_choice *ranks;
};

void status_view_job(const struct status_view *view, const struct job_status *job);
void status_view_list(const struct status_view *view, const struct job_list *list);
