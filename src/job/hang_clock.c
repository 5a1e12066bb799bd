#include "job/hang_clock.h"

enum {
    /* After a warning, this is how exactly the end of the silence is known. */
    LOOK_INTERVAL_AFTER_WARNING = 5000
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

millis hang_clock_allowance(const struct hang_clock *clock, const struct health_config *rules)
{
    if (clock->section.timeout)
        return clock->section.timeout;
    return hang_clock_is_in_startup(clock) ? rules->startup_timeout : rules->hang_timeout;
}

millis hang_clock_due_at(const struct hang_clock *clock, const struct health_config *rules)
{
    /* The other ranks may well be waiting for one that is in a section. */
    if (clock->section.timeout)
        return section_due_at(clock, clock->section);
    return rules->hang_timeout ? hang_clock_quiet_since(clock) + hang_clock_allowance(clock, rules)
                               : NEVER;
}

millis hang_clock_warn_at(const struct hang_clock *clock, const struct health_config *rules)
{
    if (!rules->hang_warning || clock->warned_at || clock->section.timeout)
        return NEVER;
    return hang_clock_quiet_since(clock) + rules->hang_warning;
}

millis hang_clock_look_at(const struct hang_clock *clock, const struct health_config *rules,
                          millis now)
{
    /* Start-up may end and a section begin or end at any moment, and bring a deadline nearer. */
    const millis intervals[] = {
        rules->hang_timeout, rules->hang_warning, clock->shortest_section,
        clock->section.timeout && rules->hang_timeout ? rules->startup_timeout : 0,
        clock->warned_at ? LOOK_INTERVAL_AFTER_WARNING : 0};
    millis at = clock_earlier(hang_clock_due_at(clock, rules), hang_clock_warn_at(clock, rules));
    for (size_t i = 0; i < COUNT_OF(intervals); i++)
        if (intervals[i])
            at = clock_earlier(at, now + intervals[i]);
    return at;
}
