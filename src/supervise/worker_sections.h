/* The sections of one worker of an attempt. */
#pragma once

#include "base/sections.h"
#include "supervise/attempt.h"

static inline void worker_sections(const struct attempt *attempt, int local_rank,
                                   struct sections *sections)
{
    sections_read(attempt->plan->workers[local_rank].heartbeat, attempt->workers[local_rank].pid,
                  sections);
}

/* When a section's time-out began to run: at the rank's last heartbeat or change of section. */
static inline millis worker_section_progress_at(const struct attempt *attempt, int local_rank,
                                                const struct sections *sections)
{
    struct heartbeat_summary beats;
    heartbeats_read(attempt->plan->workers[local_rank].heartbeat, &beats);
    const struct section *innermost = sections_innermost(sections);
    return clock_later(clock_later(beats.last_at, sections->changed_at),
                       innermost ? innermost->began_at : 0);
}
