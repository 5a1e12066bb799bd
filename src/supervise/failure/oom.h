/* The kernel's count of processes that it has killed for want of memory. */
#pragma once

#include <stdbool.h>

struct oom_count {
    long kills;         /* -1 if the kernel does not tell */
    bool whole_machine; /* rather than this process's cgroup */
};

struct oom_count oom_count_now(void);
