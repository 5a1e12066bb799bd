/* Stacks and groups of ranks in words. What came from outside is cut short and made harmless. */
#pragma once

#include "base/buffer.h"
#include "observe/stacks/groups.h"

void put_harmless(struct buffer *text, const char *untrusted);

/* Such as "ranks 0-4, 6, 7". After `most_ranges`, the rest are only counted. */
void put_ranks(struct buffer *text, const struct rank_group *group, int most_ranges);

/* Such as " is in `load_batch` at data.py:88". `with_caller` is for a wait in a collective. */
void put_doing(struct buffer *text, const struct rank_group *group, bool with_caller);

/* The same for a process that is no rank. */
void put_child(struct buffer *text, const json_t *child);

/* As in a traceback: `File "/src/data.py", line 88, in load_batch`. */
void put_frame(struct buffer *text, const struct frame *frame);
