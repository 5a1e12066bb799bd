#include "observe/stacks/source.h"

#include "base/array.h"
#include "base/buffer.h"
#include "base/text.h"

#include <ctype.h>
#include <string.h>

/* A logical line. */
struct python_statement {
    int line;
    int indent;
    const char *text; /* on one line, with no comment, and with nothing inside its strings */
};

struct python_source {
    struct python_statement *statements;
    int count;
    const struct strlist *types;
};

static const char *after_string(const char *at, int *line)
{
    size_t quotes = at[1] == at[0] && at[2] == at[0] ? 3 : 1;
    const char *opening = at;
    for (at += quotes; *at && strncmp(at, opening, quotes) != 0; at++) {
        if (*at == '\n' && quotes == 1)
            return at;
        at += *at == '\\' && at[1];
        *line += *at == '\n';
    }
    return *at ? at + quotes : at;
}

/* Returns the start of the next line. */
static const char *read_statement(const char *at, int *line, struct buffer *text)
{
    for (int depth = 0; *at && (*at != '\n' || depth > 0);) {
        if (*at == '#') {
            at = strchrnul(at, '\n');
        } else if (*at == '"' || *at == '\'') {
            at = after_string(at, line);
            buffer_add(text, "''");
        } else {
            if (*at == '\\')
                at += strspn(at + 1, "\r") + (at[1 + strspn(at + 1, "\r")] == '\n');
            depth += (strchr("([{", *at) != NULL) - (strchr(")]}", *at) != NULL);
            *line += *at == '\n';
            buffer_append(text, isspace((unsigned char)*at) ? " " : at, 1);
            at++;
        }
    }
    (*line)++;
    return at + (*at == '\n');
}

static struct python_source split_statements(struct arena *arena, const char *at)
{
    struct python_source source = {0};
    for (int line = 1; *at;) {
        struct buffer text = {0};
        struct python_statement statement = {.line = line, .indent = (int)strspn(at, " \t")};
        at = read_statement(at, &line, &text);
        statement.text = text_trim(buffer_finish(&text, arena));
        if (*statement.text)
            *ARRAY_ADD(arena, source.statements, source.count) = statement;
    }
    return source;
}

static bool is_name_character(char letter)
{
    return isalnum((unsigned char)letter) || letter == '_' || (unsigned char)letter >= 0x80;
}

static bool starts_with_word(const char *text, const char *word)
{
    return text_starts(text, word) && !is_name_character(text[strlen(word)]);
}

/* What follows the first `word` in `text`, or NULL. */
static const char *after_word(const char *text, const char *word)
{
    for (const char *at = text; (at = strstr(at, word)); at++)
        if ((at == text || !is_name_character(at[-1])) && starts_with_word(at, word))
            return at + strlen(word) + strspn(at + strlen(word), " ");
    return NULL;
}

static bool has_keyword(const struct python_source *source, int at, const char *keyword)
{
    return starts_with_word(source->statements[at].text, keyword);
}

static int parent_of(const struct python_source *source, int child)
{
    int at = child - 1;
    while (at >= 0 && source->statements[at].indent >= source->statements[child].indent)
        at--;
    return at;
}

static int end_of_block(const struct python_source *source, int header)
{
    int at = header + 1;
    while (at < source->count && source->statements[at].indent > source->statements[header].indent)
        at++;
    return at;
}

static bool is_in_inner_loop(const struct python_source *source, int at, int header)
{
    for (; at > header; at = parent_of(source, at))
        if (has_keyword(source, at, "for") || has_keyword(source, at, "while"))
            return true;
    return false;
}

/* What follows the name of a function or an exception that ends the process, or NULL. */
static const char *exit_status_in(const char *text)
{
    static const char *const exits[] = {"SystemExit", "exit", "_exit"};
    const char *status = NULL;
    for (size_t i = 0; !status && i < COUNT_OF(exits); i++)
        status = after_word(text, exits[i]);
    return status;
}

/* A message in place of a number gives the status 1. */
static bool is_failing_value(const char *value)
{
    return value && *value && (strchr("-123456789'", *value) || text_starts(value, "f'"));
}

static bool is_failing_status(const char *status)
{
    return status && status[0] == '(' && is_failing_value(status + 1);
}

/* A jump out of a handler drops the exception, and so does an exit that may be a success. */
static bool jumps_out(const struct python_source *source, int header)
{
    for (int at = header, end = end_of_block(source, header); at < end; at++) {
        const char *text = source->statements[at].text;
        const char *status = at > header ? exit_status_in(text) : NULL;
        if (after_word(text, "return") || (status && !is_failing_status(status)) ||
            ((after_word(text, "break") || after_word(text, "continue")) &&
             !is_in_inner_loop(source, at, header)))
            return true;
    }
    return false;
}

static bool ends_in_failure(const struct python_source *source, int header)
{
    int last = end_of_block(source, header) - 1;
    if (last > header && parent_of(source, last) != header)
        return false;
    const char *text = source->statements[last].text;
    if (last > header && (after_word(text, "if") || has_keyword(source, last, "else") ||
                          has_keyword(source, last, "elif")))
        return false;
    if (exit_status_in(text))
        return is_failing_status(exit_status_in(text));
    /* An exception of another class may be meant for another handler. */
    const char *raised = after_word(text, "raise");
    return raised && raised[strspn(raised, "abcdefghijklmnopqrstuvwxyz_")] == '\0';
}

static bool clause_propagates(const struct python_source *source, int clause)
{
    return !jumps_out(source, clause) &&
           (!has_keyword(source, clause, "except") || ends_in_failure(source, clause));
}

static size_t name_length(const char *text)
{
    size_t length = 0;
    while (is_name_character(text[length]))
        length++;
    return length;
}

static bool is_alias(const struct python_source *source, const char *name)
{
    for (int at = 0; at < source->count; at++) {
        const char *text = source->statements[at].text;
        if (starts_with_word(text, name) && *after_word(text, name) == '=')
            return true;
        for (const char *next = text; (next = after_word(next, "as"));)
            if (starts_with_word(next, name))
                return true;
    }
    return false;
}

/* An alias, or a name that does not look like that of a class, may stand for any. */
static bool may_name(const struct python_source *source, const char *name)
{
    static const char *const endings[] = {"Error", "Exception", "Interrupt", "Exit", "Iteration"};
    if (text_equal(name, "IOError") || text_equal(name, "EnvironmentError"))
        name = "OSError";
    if (!source->types)
        return !text_equal(name, "KeyboardInterrupt") && !text_equal(name, "SystemExit");
    bool is_class = false;
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        is_class |= text_ends(name, endings[i]);
    for (int i = 0; is_class && i < source->types->count; i++)
        if (text_ends(source->types->items[i], name))
            return true;
    return !is_class || is_alias(source, name);
}

static bool may_catch(const struct python_source *source, struct arena *arena, int clause)
{
    bool has_name = false;
    const char *at = after_word(source->statements[clause].text, "except");
    if (*at == '*') /* it names the members of a group, which are not known */
        return true;
    while (*at && *at != ':' && !starts_with_word(at, "as")) {
        size_t length = name_length(at);
        if (length > 0 && at[length] != '.' && may_name(source, arena_strndup(arena, at, length)))
            return true;
        has_name |= length > 0;
        at += length ? length : 1;
    }
    return !has_name;
}

static bool try_propagates(const struct python_source *source, struct arena *arena, int header)
{
    for (int at = end_of_block(source, header);
         at < source->count && source->statements[at].indent == source->statements[header].indent;
         at = end_of_block(source, at)) {
        if (has_keyword(source, at, "finally"))
            return clause_propagates(source, at);
        if (!has_keyword(source, at, "except") && !has_keyword(source, at, "else"))
            break;
        if (has_keyword(source, at, "except") && may_catch(source, arena, at) &&
            !clause_propagates(source, at))
            return false;
    }
    return true;
}

static bool is_definition(const struct python_source *source, int at)
{
    return has_keyword(source, at, "def") || text_starts(source->statements[at].text, "async def ");
}

/* An `__exit__` drops the exception by returning something true. */
static bool returns_nothing(const struct python_source *source, int at)
{
    while (at >= 0 && !is_definition(source, at))
        at = parent_of(source, at);
    if (at < 0)
        return false;
    for (int end = end_of_block(source, at); at < end; at++) {
        const char *value = after_word(source->statements[at].text, "return");
        if (value && *value && !text_equal(value, "False") && !text_equal(value, "None"))
            return false;
    }
    return true;
}

/* The statement that begins with `keyword` and `name`, from `at` up to `end`; or -1. */
static int find_definition(const struct python_source *source, int at, int end, const char *keyword,
                           const char *name)
{
    for (; at < end; at++)
        if (has_keyword(source, at, keyword) &&
            starts_with_word(after_word(source->statements[at].text, keyword), name))
            return at;
    return -1;
}

static bool generator_propagates(const struct python_source *source, int header)
{
    for (int at = header, end = end_of_block(source, header); at < end; at++)
        if (has_keyword(source, at, "with") || after_word(source->statements[at].text, "return") ||
            (has_keyword(source, at, "except") && !clause_propagates(source, at)))
            return false;
    return true;
}

/* Any context manager may drop an exception, as those of retry loops do. */
static bool manager_propagates(const struct python_source *source, const char *name)
{
    static const char *const known[] = {
        /* The standard library's. */
        "open", "closing", "nullcontext", "lock", "_lock", "Pool", "ThreadPoolExecutor",
        "ProcessPoolExecutor", "TemporaryDirectory", "redirect_stdout", "redirect_stderr",
        /* The frameworks'. */
        "no_grad", "enable_grad", "set_grad_enabled", "inference_mode", "autocast", "auto_cast",
        "no_sync", "accumulate", "Join", "device", "stream", "profile", "record_function",
        "fork_rng", "isolate_rng", "program_guard", "SummaryWriter", "tqdm", "section", NULL};
    int at = find_definition(source, 0, source->count, "def", name);
    if (at >= 0)
        return generator_propagates(source, at);
    at = find_definition(source, 0, source->count, "class", name);
    if (at < 0)
        return text_is_among(name, known);
    return returns_nothing(
        source, find_definition(source, at, end_of_block(source, at), "def", "__exit__"));
}

/* With `is_leaving`, the `__exit__` of one of its managers has been checked already. */
static bool with_propagates(const struct python_source *source, struct arena *arena, int header,
                            bool is_leaving)
{
    const char *at = after_word(source->statements[header].text, "with");
    int top = *at == '(';
    int managers = 0;
    bool propagates = true;
    bool is_target = false;
    for (int depth = 0; *at && (*at != ':' || depth > 0);) {
        size_t length = name_length(at);
        is_target = (is_target && *at != ',') || starts_with_word(at, "as");
        if (length > 0 && depth <= top && !is_target && at[length] != '.') {
            managers++;
            propagates &= manager_propagates(source, arena_strndup(arena, at, length));
        }
        depth += (strchr("([{", *at) != NULL) - (strchr(")]}", *at) != NULL);
        at += length ? length : 1;
    }
    return propagates || (is_leaving && managers == 1);
}

static const char *returned_in(const char *text)
{
    return after_word(text, "return");
}

static bool has_handler_ending_in(const struct python_source *source, int header,
                                  const char *(*find)(const char *text),
                                  bool (*is_failing)(const char *value))
{
    for (int at = end_of_block(source, header);
         at < source->count && has_keyword(source, at, "except") &&
         source->statements[at].indent == source->statements[header].indent;
         at = end_of_block(source, at))
        if (is_failing(find(source->statements[end_of_block(source, at) - 1].text)))
            return true;
    return false;
}

static bool blocks_propagate(const struct python_source *source, struct arena *arena, int at,
                             enum frame_role role)
{
    /* A `try` inside the handler has nothing to do with the exception. */
    bool is_outside_handler = role != FRAME_HANDLES || has_keyword(source, at, "with");
    bool is_leaving = role == FRAME_CALLS_EXIT;
    bool exits = false;
    for (; at >= 0 && !is_definition(source, at); at = parent_of(source, at)) {
        if ((role == FRAME_HANDLES || role == FRAME_CALLS_EXIT) &&
            (has_keyword(source, at, "except") || has_keyword(source, at, "finally"))) {
            if (!clause_propagates(source, at))
                return false;
            is_outside_handler = true;
        }
        if (!is_outside_handler)
            continue;
        if (has_keyword(source, at, "try")) {
            if (!try_propagates(source, arena, at))
                return false;
            exits |= has_handler_ending_in(source, at, exit_status_in, is_failing_status);
        }
        if (has_keyword(source, at, "with")) {
            if (!with_propagates(source, arena, at, is_leaving))
                return false;
            is_leaving = false;
        }
    }
    return role == FRAME_HAS_CAUGHT ? exits : is_outside_handler;
}

static bool is_in_branch_of_except(const struct python_source *source, int at)
{
    bool is_in_branch = false;
    for (; at >= 0 && !is_definition(source, at) && !has_keyword(source, at, "finally");
         at = parent_of(source, at)) {
        if (has_keyword(source, at, "except"))
            return is_in_branch;
        is_in_branch |= has_keyword(source, at, "if") || has_keyword(source, at, "elif") ||
                        has_keyword(source, at, "else");
    }
    return false;
}

static bool nearest_try_returns_failure(const struct python_source *source, int at)
{
    while (at >= 0 && !is_definition(source, at) && !has_keyword(source, at, "try"))
        at = parent_of(source, at);
    return at >= 0 && has_keyword(source, at, "try") &&
           has_handler_ending_in(source, at, returned_in, is_failing_value);
}

static bool statement_propagates(const struct python_source *source, struct arena *arena, int at,
                                 enum frame_role role)
{
    if (role == FRAME_IS_EXIT)
        return returns_nothing(source, at);
    /* Such a branch is often a fallback, which may train to the end and exit. */
    if (role == FRAME_HANDLES && is_in_branch_of_except(source, at))
        return false;
    /* As for sys.exit(main()). The script is known to have ended soon after. */
    if (role == FRAME_HAS_CAUGHT && nearest_try_returns_failure(source, at))
        return true;
    return blocks_propagate(source, arena, at, role);
}

bool source_propagates(const char *text, int line, enum frame_role role,
                       const struct strlist *types)
{
    struct arena arena = {0};
    struct python_source source = split_statements(&arena, text);
    source.types = types;
    int at = source.count - 1;
    while (at >= 0 && source.statements[at].line > line)
        at--;
    bool propagates = at >= 0 && statement_propagates(&source, &arena, at, role);
    arena_free(&arena);
    return propagates;
}
