/* Option tables and their parser. Help, the man page and completion come from the same tables.
 *
 * The syntax is that of Python's argparse, which the replaced launchers use: `--name value`,
 * `--name=value`, or an unambiguous prefix of the name. "-" and "_" in a name are the same. The
 * first word that is not an option ends the options, and no word after it is looked at. */
#pragma once

#include "base/clock.h"
#include "base/env.h"
#include "base/error.h"

enum option_kind {
    OPTION_TEXT,
    OPTION_PATH,
    OPTION_SWITCH,  /* takes no value */
    OPTION_BOOLEAN, /* takes true or false */
    OPTION_INTEGER,
    OPTION_SECONDS,
    OPTION_CHOICE,
};

struct option_def {
    const char *names; /* the name, then its aliases, separated by spaces */
    char letter;
    enum option_kind kind;
    const char *value;     /* what help shows for the value; for a choice, "a|b|c" */
    const char *fallback;  /* the value when the option is not given */
    const char *variables; /* environment variables that also give it; the first one set counts */
    int min, max;          /* of an integer */
    const char *help;
    const char *refusal; /* why the option is not supported; it then needs no help */
};

struct option_group {
    const char *title;
    const struct option_def *options; /* ends with a zeroed entry */
    /* A prefix is resolved in the lowest tier that has a match. Longboat's own options are in the
     * last, so adding one never makes an abbreviation in someone's command line ambiguous. */
    enum {
        TIER_NATIVE,
        TIER_LEGACY,
        TIER_LONGBOAT,
        TIER_COUNT
    } tier;
};

struct option_value {
    const struct option_def *def;
    const struct option_group *group;
    const char *text;   /* NULL when it was not given and has no fallback */
    const char *source; /* the flag or variable that gave it, or NULL */
    int64_t number;     /* of a switch, boolean or integer; milliseconds for seconds */
};

struct options {
    struct arena *arena;
    struct option_value *values; /* one for each option of the table */
    int count;
    struct strlist operands;
};

/* `table` and `words` end with NULL. Stops at --help, which every table has. */
bool options_parse(struct options *options, struct arena *arena,
                   const struct option_group *const *table, const char *const *words,
                   struct error *error);

enum variable_precedence {
    FLAGS_WIN,
    VARIABLES_WIN,
};

bool options_read_variables(struct options *options, const struct env *env,
                            enum variable_precedence precedence, struct error *error);

/* `name` must be in the table. */
const struct option_value *option(const struct options *options, const char *name);

struct strlist option_names(struct arena *arena, const struct option_def *def);

/* Refuses the value that was given, saying what was `expected`. */
#define option_refuse(value, error, expected) \
    refuse((error), "%s: expected %s, not '%s'", (value)->source, (expected), (value)->text)
