#include "base/options.h"

#include "base/files.h"
#include "base/log.h"
#include "base/shell_words.h"
#include "base/text.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum name_match {
    MATCH_NONE,
    MATCH_PREFIX,
    MATCH_EXACT,
};

static bool same_letter(char a, char b)
{
    return a == b || (a == '-' && b == '_') || (a == '_' && b == '-');
}

static enum name_match match_names(const struct option_def *def, const char *typed)
{
    enum name_match best = MATCH_NONE;
    for (const char *name = def->names; *name;) {
        size_t length = strcspn(name, " ");
        size_t same = 0;
        while (same < length && same_letter(name[same], typed[same]))
            same++;
        if (!typed[same] && same == length)
            return MATCH_EXACT;
        if (!typed[same] && same > 0)
            best = MATCH_PREFIX;
        name += length + (name[length] == ' ');
    }
    return best;
}

static struct option_value *find_exact(const struct options *options, const char *name)
{
    for (int i = 0; i < options->count; i++)
        if (match_names(options->values[i].def, name) == MATCH_EXACT)
            return &options->values[i];
    return NULL;
}

const struct option_value *option(const struct options *options, const char *name)
{
    const struct option_value *value = find_exact(options, name);
    if (!value) {
        log_error("internal error: no option is named %s", name);
        abort();
    }
    return value;
}

struct strlist option_names(struct arena *arena, const struct option_def *def)
{
    return strlist_split(arena, def->names, ' ');
}

static const char *flag_of(const struct options *options, const struct option_value *value)
{
    const char *names = value->def->names;
    return arena_printf(options->arena, "--%.*s", (int)strcspn(names, " "), names);
}

/* Only a command that launches a script has standbys. */
bool options_take_a_script(const struct options *options)
{
    return find_exact(options, "standby") != NULL;
}

static void fail_unknown(const struct options *options, const char *flag, struct error *error)
{
    struct suggestion best = {0};
    for (int i = 0; i < options->count; i++) {
        struct strlist names = option_names(options->arena, options->values[i].def);
        for (int n = 0; n < names.count; n++)
            suggestion_consider(&best, flag + strspn(flag, "-"), names.items[n]);
    }
    if (best.word)
        error_set(error, ERROR_INVALID, "unknown option %s; did you mean --%s?", flag, best.word);
    else if (!options_take_a_script(options))
        error_set(error, ERROR_INVALID, "unknown option %s; --help lists this command's", flag);
    else
        error_set(error, ERROR_INVALID,
                  "unknown option %s; a script's own options go after its name, and --help lists "
                  "Longboat's",
                  flag);
}

static struct option_value *find_long(const struct options *options, const char *flag,
                                      struct error *error)
{
    struct option_value *found = find_exact(options, flag + 2);
    struct strlist matches = {0};
    for (unsigned tier = 0; !found && tier < TIER_COUNT; tier++) {
        for (int i = 0; i < options->count; i++) {
            struct option_value *value = &options->values[i];
            if (value->group->tier == tier && match_names(value->def, flag + 2) == MATCH_PREFIX) {
                found = value;
                strlist_add(options->arena, &matches, flag_of(options, value));
            }
        }
    }
    if (matches.count > 1) {
        error_set(error, ERROR_INVALID, "%s is ambiguous: it could be %s", flag,
                  strlist_join(options->arena, &matches, ", "));
        return NULL;
    }
    if (!found)
        fail_unknown(options, flag, error);
    return found;
}

static struct option_value *find_letter(const struct options *options, char letter)
{
    for (int i = 0; i < options->count; i++)
        if (options->values[i].def->letter == letter)
            return &options->values[i];
    return NULL;
}

static bool looks_like_option(const char *word)
{
    return word[0] == '-' && word[1] && !isdigit((unsigned char)word[1]) && word[1] != '.';
}

/* As in argparse, '--resume ckpt.pt' can be an option's value, for its blank. */
static bool can_be_a_value(const char *word)
{
    return word && (!looks_like_option(word) || word[strcspn(word, " =")] == ' ');
}

/* `--standby true train.py` would run the program `true`. The launchers that Longboat replaces do
 * so too, and their switches are left alone. */
static bool is_given_a_boolean(const struct option_value *value, const char *const *words)
{
    return value->group->tier == TIER_LONGBOAT && words[0] && words[1] &&
           (strcasecmp(words[0], "true") == 0 || strcasecmp(words[0], "false") == 0);
}

/* Sets `value` from the text `attached` to its flag, or else from the next word. */
static bool take_value(struct options *options, struct option_value *value, const char *flag,
                       const char *attached, const char *const **words, struct error *error)
{
    const struct option_def *def = value->def;
    if (def->kind == OPTION_SWITCH && !attached && is_given_a_boolean(value, *words))
        return fail_invalid(error,
                            "%s takes no value; to run a program named '%s', put -- before it",
                            flag, **words);
    if (def->unsupported || (def->kind == OPTION_SWITCH && !attached))
        return option_value_set(options->arena, value, flag, "1", error);
    /* Longboat's own take =false, to undo LONGBOAT_OPTIONS. */
    if (def->kind == OPTION_SWITCH &&
        (value->group->tier != TIER_LONGBOAT || strcasecmp(attached, "false") != 0))
        return fail_invalid(error, "%s takes no value", flag);
    if (!attached && !can_be_a_value(**words))
        return fail_invalid(error, "%s needs a value (%s)", flag, def->value);
    return option_value_set(options->arena, value, flag, attached ? attached : *(*words)++, error);
}

static bool parse_long(struct options *options, const char *word, const char *const **words,
                       struct error *error)
{
    size_t length = strcspn(word, "=");
    const char *flag = arena_strndup(options->arena, word, length);
    struct option_value *value = find_long(options, flag, error);
    if (!value)
        return false;
    if (match_names(value->def, flag + 2) != MATCH_EXACT)
        flag = flag_of(options, value);
    return take_value(options, value, flag, word[length] ? word + length + 1 : NULL, words, error);
}

/* Whether `word` is a long option with one dash missing, rather than a run of letters. */
static bool lacks_a_dash(const struct options *options, const char *word)
{
    return strlen(word) > 2 &&
           find_exact(options, arena_strndup(options->arena, word + 1, strcspn(word + 1, "=")));
}

static bool parse_letters(struct options *options, const char *word, const char *const **words,
                          struct error *error)
{
    for (const char *at = word + 1; *at; at++) {
        struct option_value *value = lacks_a_dash(options, word) ? NULL : find_letter(options, *at);
        if (!value) {
            fail_unknown(options, arena_strndup(options->arena, word, strcspn(word, "=")), error);
            return false;
        }
        const char *flag = flag_of(options, value);
        if (value->def->kind != OPTION_SWITCH)
            return take_value(options, value, flag, at[1] ? at + 1 + (at[1] == '=') : NULL, words,
                              error);
        if (!take_value(options, value, flag, NULL, words, error))
            return false;
    }
    return true;
}

static bool load_table(struct options *options, const struct option_group *const *table,
                       struct error *error)
{
    size_t total = 0;
    for (const struct option_group *const *group = table; *group; group++)
        for (const struct option_def *def = (*group)->options; def->names; def++)
            total++;
    options->values = arena_alloc(options->arena, total, sizeof *options->values);
    for (const struct option_group *const *group = table; *group; group++) {
        for (const struct option_def *def = (*group)->options; def->names; def++) {
            struct option_value *value = &options->values[options->count++];
            *value = (struct option_value){.def = def, .group = *group};
            if (def->default_text &&
                !option_value_set(options->arena, value, def->names, def->default_text, error))
                return false;
            value->source = NULL;
        }
    }
    return true;
}

static bool parse_words(struct options *options, const char *const *words, struct error *error)
{
    const struct option_value *help = option(options, "help");
    while (*words && looks_like_option(*words) && !help->number) {
        const char *word = *words++;
        if (text_equal(word, "--"))
            break;
        if (!(word[1] == '-' ? parse_long : parse_letters)(options, word, &words, error))
            return false;
    }
    for (; *words; words++)
        strlist_add(options->arena, &options->operands, *words);
    return true;
}

bool options_parse(struct options *options, struct arena *arena,
                   const struct option_group *const *table, const char *const *words,
                   struct error *error)
{
    *options = (struct options){.arena = arena};
    return load_table(options, table, error) && parse_words(options, words, error);
}

/* Parses `text` against the same table as `options`. Longboat's own options that only `other` has
 * follow those in `more`. */
static bool parse_text(const struct options *options, const struct options *other, const char *text,
                       const char *origin, struct options *more, struct error *error)
{
    struct arena *arena = options->arena;
    *more = (struct options){.arena = arena, .count = options->count};
    more->values =
        arena_alloc(arena, (size_t)options->count + (size_t)other->count, sizeof *more->values);
    for (int i = 0; i < options->count; i++)
        more->values[i] =
            (struct option_value){.def = options->values[i].def, .group = options->values[i].group};
    for (const struct option_value *value = other->values;
         value && value < other->values + other->count; value++)
        if (value->group->tier == TIER_LONGBOAT &&
            !find_exact(options, flag_of(options, value) + 2))
            more->values[more->count++] = *value;
    struct shell_words split;
    if (!shell_words_split(arena, text, &split))
        return fail_invalid(error, "%s: a quote is not closed", origin);
    if (split.words.count > 0 && !parse_words(more, split.words.items, error))
        return fail_invalid(error, "%s: %s", origin, arena_strdup(arena, error->message));
    /* The word may be a piece of a command that holds a secret, so it is not repeated. */
    if (more->operands.count > 0 || option(more, "help")->source)
        return fail_invalid(
            error, "%s: word %d is not an option for a job; quote a value that has blanks", origin,
            split.words.count - more->operands.count + !option(more, "help")->source);
    return true;
}

bool option_is_own(const struct option_value *value)
{
    return value->group->tier == TIER_LONGBOAT ||
           match_names(value->def, "max-restarts") == MATCH_EXACT ||
           match_names(value->def, "shutdown-timeout") == MATCH_EXACT ||
           match_names(value->def, "log-dir") == MATCH_EXACT;
}

bool options_inherit(struct options *options, const char *text,
                     const struct option_group *const *other, struct error *error)
{
    struct options more, others = {.arena = options->arena};
    if (!text)
        return true;
    if (!load_table(&others, other, error) ||
        !parse_text(options, &others, text, OPTIONS_VARIABLE, &more, error))
        return false;
    for (int i = 0; i < more.count; i++) {
        struct option_value *value = &more.values[i];
        if (!value->source)
            continue;
        value->source = arena_printf(options->arena, OPTIONS_VARIABLE ": %s", value->source);
        value->is_inherited = true;
        if (!option_is_own(value))
            return fail_invalid(error,
                                "%s is not one of Longboat's own options; put it on the "
                                "command line",
                                value->source);
        if (value->def->kind == OPTION_PATH) /* no shell has seen it */
            value->text = path_expand_home(options->arena, value->text);
        if (i >= options->count)
            strlist_add(options->arena, &options->passed_over,
                        option_value_as_word(options->arena, value));
        else if (!options->values[i].source)
            options->values[i] = *value;
    }
    return true;
}

bool options_override(struct options *options, const char *text, const char *origin,
                      struct error *error)
{
    struct options more;
    if (!parse_text(options, &(struct options){0}, text, origin, &more, error))
        return false;
    for (int i = 0; i < more.count; i++)
        if (more.values[i].source)
            options->values[i] = more.values[i];
    return true;
}

static bool read_variable(struct options *options, struct option_value *value,
                          const struct env *env, struct error *error)
{
    struct strlist names = strlist_split(options->arena, value->def->variables, ' ');
    for (int i = 0; i < names.count; i++) {
        const char *text = env_get_or(env, names.items[i], NULL);
        if (!text)
            continue;
        if (value->source && !value->is_inherited && !text_equal(text, value->text))
            log_warning("%s overrides %s %s",
                        env_entry_redacted(options->arena, arena_printf(options->arena, "%s=%s",
                                                                        names.items[i], text)),
                        value->source, value->text);
        return option_value_set(options->arena, value, names.items[i], text, error);
    }
    return true;
}

bool options_read_variables(struct options *options, const struct env *env,
                            enum variable_precedence precedence, struct error *error)
{
    for (int i = 0; i < options->count; i++) {
        struct option_value *value = &options->values[i];
        if ((precedence == VARIABLES_WIN || !value->source || value->is_inherited) &&
            !read_variable(options, value, env, error))
            return false;
    }
    return true;
}
