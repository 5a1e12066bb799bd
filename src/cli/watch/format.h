/* Numbers, times and outcomes as the watching commands print them. The first four functions give an
 * empty text for a value that is unknown: NAN, or negative. */
#pragma once

#include "base/json.h"
#include "base/strlist.h"
#include "base/text.h"

/* Such as "0.15 s", "42 s", "3m 05s", "2h 10m" and "3d 04h". */
const char *format_duration(struct arena *arena, double seconds);
/* Local time: "21:05:09" today, else "Dec 24 21:05". */
const char *format_time(struct arena *arena, double time);
/* Such as "1.2 GiB". */
const char *format_bytes(struct arena *arena, double bytes);
/* Three digits or so: "0.25", "12.5", "840", "1.20 M". */
const char *format_si(struct arena *arena, double amount);

/* How a job ended, from the outcome and status in its events. */
const char *format_outcome(struct arena *arena, const char *outcome, int status);
/* Such as "ranks 0-2,5", from their numbers in any order. */
const char *format_ranks(struct arena *arena, const struct strlist *ranks);

/* Prints it on one line, in ASCII, and frees it. */
void print_json_line(json_t *json);
