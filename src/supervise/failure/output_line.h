/* Single lines of a worker's output: cleaning them, and recognising those that libraries log. */
#pragma once

#include "base/strlist.h"

#include <stdbool.h>

/* A line as a person would have seen it: without colours, overwritten progress bars, control
 * characters and the rank prefix. `room` holds `length` + 1 bytes. */
const char *line_as_seen(char *room, const char *start, size_t length);
/* The same for each line of `output` that is not blank. Their indents are kept. */
struct strlist lines_as_seen(struct arena *arena, const char *output);

/* What follows PyTorch's "[rank3]: ", or else the whole line. */
const char *line_skip_rank(const char *line);

/* The level's letter in a header of glog or c10, such as "W0103 12:00:00" or "[E103 12:00:00",
 * anywhere in the line; or NULL. */
const char *line_find_glog_header(const char *line);
/* Whether it is part of the C++ stack that PyTorch prints after a message. */
bool line_is_native_frame(const char *line);
/* A library's log line, C++ frame or stock advice, which is no part of any error near it. */
bool line_is_library_output(const char *line);
