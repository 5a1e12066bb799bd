/* Numbers, times and a job's own text, as the commands that watch a job show them. */
#pragma once

#include "base/json.h"
#include "base/strlist.h"
#include "base/text.h"

/* A member as from text_printable_line(). Empty if it is missing or is no text. */
const char *words_member(struct arena *arena, const json_t *object, const char *key);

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
