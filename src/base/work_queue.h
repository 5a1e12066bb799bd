/* A worker thread that runs tasks one at a time, first in, first out. */
#pragma once

#include "base/clock.h"

#include <stdbool.h>

struct work_queue;

/* NULL if no thread can be started. */
struct work_queue *work_queue_start(void);
/* Does the tasks that are left, and frees it. Takes NULL too. */
void work_queue_stop(struct work_queue *queue);

/* Returns the task's number. They are counted from 1. */
uint64_t work_queue_add(struct work_queue *queue, void (*task)(void *argument), void *argument);
uint64_t work_queue_last_number(struct work_queue *queue);
/* Whether the tasks up to that one are done, after waiting `timeout` at most. */
bool work_queue_wait(struct work_queue *queue, uint64_t number, millis timeout);
