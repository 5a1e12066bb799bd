/* A job's papers as files, for back ends whose nodes can read this machine's. */
#pragma once

#include "submit/submission.h"

/* `dir` must exist, and be private. */
bool papers_write(const struct submission *submission, const char *dir, struct error *error);
/* Removes those that may hold a secret. */
void papers_shred(struct arena *arena, const char *dir);

/* Marks the directory as that of a running job, until this process and its forks have ended. False
 * leaves the reason in errno. */
bool papers_lock(struct arena *arena, const char *dir);
bool papers_are_locked(struct arena *arena, const char *dir);

enum {
    /* In seconds. After this, what Longboat has put on a cluster for a job is pruned. */
    ENDED_JOB_KEPT_FOR = 30 * 24 * 60 * 60
};

bool has_changed_within(const char *path, int seconds);
