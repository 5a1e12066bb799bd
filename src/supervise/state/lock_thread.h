/* Holds a checkpoint directory's lock for the launcher, so that no other job takes the directory
 * between two attempts or before the last save. A thread has it, with descriptors of its own, since
 * opening and closing a file there can block. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct lock_thread;

/* For a directory that a worker of that job has locked. NULL if no thread can be started. */
struct lock_thread *lock_thread_start(const char *dir, uint64_t job);
/* Takes NULL too. False if the thread is blocked, and so is left behind. */
bool lock_thread_stop(struct lock_thread *locker);
