#include "base/clock.h"

millis clock_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (millis)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

double clock_wall(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

struct timespec clock_after(clockid_t clock, millis delay)
{
    struct timespec then;
    clock_gettime(clock, &then);
    int64_t nanoseconds = then.tv_nsec + delay % 1000 * 1000000;
    then.tv_sec += delay / 1000 + nanoseconds / 1000000000;
    then.tv_nsec = nanoseconds % 1000000000;
    return then;
}
