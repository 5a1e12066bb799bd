/* Lets other threads have functions run on an event loop, in the order in which they were posted.
 */
#pragma once

#include "base/loop.h"

#include <stdbool.h>

struct inbox;

/* NULL if there is no descriptor left. */
struct inbox *inbox_new(uv_loop_t *loop);
/* A thread that takes a table of descriptors of its own must keep this one. */
int inbox_fd(const struct inbox *inbox);

void inbox_post(struct inbox *inbox, loop_callback *function, void *argument);
/* The same, and waits until it has run. False if the inbox is closed instead. */
bool inbox_call(struct inbox *inbox, loop_callback *function, void *argument);

/* Nothing more is run. It can be freed once no thread uses it. */
void inbox_close(struct inbox *inbox);
void inbox_free(struct inbox *inbox);
