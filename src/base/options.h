/* Option tables and their parser. Help, the man page and completion come from the same tables.
 *
 * The syntax is that of Python's argparse, which the replaced launchers use: `--name value`,
 * `--name=value`, or an unambiguous prefix of the name. "-" and "_" in a name are the same. The
 * first word that is not an option ends the options, and no word after it is looked at. */
#pragma once

#include "base/env.h"
#include "base/option_value.h"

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

struct options {
    struct arena *arena;
    struct option_value *values; /* one for each option of the table */
    int count;
    struct strlist operands;
    struct strlist passed_over; /* words of LONGBOAT_OPTIONS that only another command takes */
};

/* `table` and `words` end with NULL. Stops at --help, which every table has. */
bool options_parse(struct options *options, struct arena *arena,
                   const struct option_group *const *table, const char *const *words,
                   struct error *error);

#define OPTIONS_VARIABLE "LONGBOAT_OPTIONS"

/* Whether the command launches a script. */
bool options_take_a_script(const struct options *options);
/* Whether it is about supervising a job, and not about its workers or nodes. */
bool option_is_own(const struct option_value *value);

/* Gives Longboat's own options in `text`, the value of LONGBOAT_OPTIONS or NULL, to those that no
 * flag gave. Those that only the table `other` has are passed over. */
bool options_inherit(struct options *options, const char *text,
                     const struct option_group *const *other, struct error *error);
/* Reads `text`, which has options as shell words, over what was parsed. Errors name `origin`. */
bool options_override(struct options *options, const char *text, const char *origin,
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
