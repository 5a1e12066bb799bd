/* Time. Deadlines and durations are milliseconds on the monotonic clock. */
#pragma once

#include <stdint.h>
#include <time.h>

typedef int64_t millis;

#define NEVER INT64_MAX

millis clock_now(void);

/* Seconds since the epoch, for records. */
double clock_wall(void);

/* The time `delay` from now on `clock`, as timed waits want it. */
struct timespec clock_after(clockid_t clock, millis delay);

static inline struct timespec clock_span(millis duration)
{
    return (struct timespec){.tv_sec = duration / 1000, .tv_nsec = duration % 1000 * 1000000};
}

static inline double clock_seconds(millis duration)
{
    return (double)duration / 1000;
}

static inline millis clock_later(millis a, millis b)
{
    return a > b ? a : b;
}

static inline millis clock_earlier(millis a, millis b)
{
    return a < b ? a : b;
}
