#pragma once

#include <pthread.h>
#include <stdbool.h>

/* Starts a thread with all signals blocked, so that none is delivered to it by chance. */
bool thread_start(pthread_t *thread, void *(*body)(void *), void *argument);
