/* One option: its definition, and checking and converting its value. */
#pragma once

#include "base/clock.h"
#include "base/error.h"

enum option_kind {
    OPTION_TEXT,
    OPTION_PATH,
    OPTION_SWITCH,  /* takes no value */
    OPTION_BOOLEAN, /* takes true or false */
    OPTION_INTEGER,
    OPTION_SECONDS, /* as duration_parse() reads them */
    OPTION_CHOICE,
};

struct option_def {
    const char *names; /* the name, then its aliases, separated by spaces */
    char letter;
    enum option_kind kind;
    const char *value;        /* what help shows for the value; for a choice, "a|b|c" */
    const char *default_text; /* the value when the option is not given */
    const char *variables; /* environment variables that also give it; the first one set counts */
    int min, max;          /* of an integer; for seconds, a `min` of 1 rules out 0 */
    const char *help;
    const char *unsupported; /* why the option is not supported; it then needs no help */
};

struct option_value {
    const struct option_def *def;
    const struct option_group *group;
    const char *text;   /* NULL when it was not given and has no default */
    const char *source; /* the flag or variable that gave it, or NULL */
    bool is_inherited;  /* from LONGBOAT_OPTIONS, which `source` then names before the flag */
    int64_t number;     /* of a switch, boolean or integer; milliseconds for seconds */
};

#define DURATION_FORMS "a number of seconds, or a time such as 90s, 10m or 2h"

/* Reads seconds such as "0.5", or amounts of d, h, m, s and ms in that order, such as "1h30m". */
bool duration_parse(const char *text, millis *duration);

/* `source` is the flag or variable that gave `text`, for messages. */
bool option_value_set(struct arena *arena, struct option_value *value, const char *source,
                      const char *text, struct error *error);

/* For refusing one that would have no effect: LONGBOAT_OPTIONS is for jobs of all kinds. */
static inline bool option_is_for_this_job(const struct option_value *value)
{
    return value->source && !value->is_inherited;
}

/* Refuses the value that was given, saying what was `expected`. */
#define option_fail(value, error, expected) \
    fail_invalid((error), "%s: expected %s, not '%s'", (value)->source, (expected), (value)->text)

/* One that a flag gave, as one word of a command line. */
const char *option_value_as_word(struct arena *arena, const struct option_value *value);
