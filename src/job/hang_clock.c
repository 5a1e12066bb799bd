#include "job/hang_clock.h"

enum {
    /* After a warning, this is how exactly the end of the silence is known. */
    POLL_INTERVAL_AFTER_WARNING = 5000
};

millis hang_clock_progress_at(const struct hang_clock *clock)
{
    /* A hung job may well go on logging, so heartbeats are the better evidence. */
    return clock_later(clock->heartbeat_at ? clock->heartbeat_at : clock->output_at,
                       clock->section_at);
}

millis hang_clock_quiet_since(const struct hang_clock *clock)
{
    return clock_later(clock_later(hang_clock_progress_at(clock), clock->pause_at),
                       clock->started_at);
}

bool hang_clock_is_in_startup(const struct hang_clock *clock)
{
    return !clock->heartbeat_at &&
           (clock->expects_heartbeats || hang_clock_progress_at(clock) <= clock->importing_at);
}

static millis section_due_at(const struct hang_clock *clock, struct section_limit limit)
{
    return limit.timeout ? clock_later(limit.progress_at, clock->pause_at) + limit.timeout : NEVER;
}

bool hang_clock_offer_section(struct hang_clock *clock, struct section_limit limit)
{
    if (section_due_at(clock, limit) >= section_due_at(clock, clock->section))
        return false;
    clock->section = limit;
    return true;
}

millis hang_clock_timeout(const struct hang_clock *clock, const struct health_config *config)
{
    if (clock->section.timeout)
        return clock->section.timeout;
    return hang_clock_is_in_startup(clock) ? config->startup_timeout : config->hang_timeout;
}

millis hang_clock_due_at(const struct hang_clock *clock, const struct health_config *config)
{
    /* The other ranks may well be waiting for one that is in a section. */
    if (clock->section.timeout)
        return section_due_at(clock, clock->section);
    return config->hang_timeout ? hang_clock_quiet_since(clock) + hang_clock_timeout(clock, config)
                                : NEVER;
}

millis hang_clock_warn_at(const struct hang_clock *clock, const struct health_config *config)
{
    if (!config->hang_warning || clock->warned_at || clock->section.timeout)
        return NEVER;
    return hang_clock_quiet_since(clock) + config->hang_warning;
}

millis hang_clock_poll_at(const struct hang_clock *clock, const struct health_config *config,
                          millis now)
{
    /* Start-up may end and a section begin or end at any moment, and bring a deadline nearer. */
    const millis intervals[] = {
        config->hang_timeout, config->hang_warning, clock->shortest_section,
        clock->section.timeout && config->hang_timeout ? config->startup_timeout : 0,
        clock->warned_at ? POLL_INTERVAL_AFTER_WARNING : 0};
    millis at = clock_earlier(hang_clock_due_at(clock, config), hang_clock_warn_at(clock, config));
    for (size_t i = 0; i < COUNT_OF(intervals); i++)
        if (intervals[i])
            at = clock_earlier(at, now + intervals[i]);
    return at;
}
