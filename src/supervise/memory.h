/* Free memory and OOM kills, of this process's cgroup (version 1 or 2) or else of the machine. */
#pragma once

#include <stdbool.h>

struct oom_count {
    long kills;         /* -1 if the kernel does not count them */
    bool whole_machine; /* rather than this process's cgroup */
};

struct oom_count oom_count_now(void);

/* Under the tightest limit, less a margin of a twentieth of it. May be negative. */
long long memory_free_bytes(void);
