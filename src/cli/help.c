#include "cli/help.h"

#include "base/buffer.h"

#include <string.h>

#define HELP_ON_SECONDS "SECONDS may have units: 500ms, 90s, 10m, 2h, 1d or 1h30m."

enum {
    WIDTH = 80,
    EXPLANATION_INDENT = 6,
};

static const struct option_def help_option[] = {
    {"help", .letter = 'h', .kind = OPTION_SWITCH, .help = "Show this help."},
    {0},
};
static const struct option_group help_group = {
    .title = "Options", .options = help_option, .tier = TIER_NATIVE};
const struct option_group *const help_only[] = {&help_group, NULL};

/* Such as "-r, --redirects STREAMS". */
static const char *help_synopsis(struct arena *arena, const struct option_def *def)
{
    struct buffer text = {0};
    struct strlist names = option_names(arena, def);
    if (def->letter)
        buffer_printf(&text, "-%c, ", def->letter);
    buffer_printf(&text, "--%s", strlist_join(arena, &names, ", --"));
    if (def->value)
        buffer_printf(&text, " %s", def->value);
    return buffer_finish(&text, arena);
}

/* What the option does, with its default and its variables. */
static const char *help_explanation(struct arena *arena, const struct option_def *def)
{
    struct buffer text = {0};
    struct strlist variables = strlist_split(arena, def->variables, ' ');
    buffer_add(&text, def->help);
    if (def->default_text)
        buffer_printf(&text, " Default: %s.", def->default_text);
    if (variables.count > 0)
        buffer_printf(&text, " Variable: %s.", strlist_join(arena, &variables, " or "));
    return buffer_finish(&text, arena);
}

/* A sentence that names the command's unsupported options, or NULL if it has none. */
static const char *help_unsupported(struct arena *arena, const struct cli_command *command)
{
    struct strlist names = {0};
    for (const struct option_group *const *group = command->options; *group; group++)
        for (const struct option_def *def = (*group)->options; def->names; def++)
            if (def->unsupported)
                strlist_add(arena, &names, option_names(arena, def).items[0]);
    return names.count
               ? arena_printf(arena, "Not supported: --%s.", strlist_join(arena, &names, ", --"))
               : NULL;
}

static void print_wrapped(const char *text, int indent)
{
    while (*text) {
        int length = (int)strlen(text);
        const char *space =
            length > WIDTH - indent ? memrchr(text, ' ', (size_t)(WIDTH - indent) + 1) : NULL;
        if (space)
            length = (int)(space - text);
        printf("%*s%.*s\n", indent, "", length, text);
        text += length + (space != NULL);
    }
}

void help_print_command(struct arena *arena, const struct cli_command *command)
{
    printf("usage: longboat %s [OPTION...] %s\n\n%s.\n\n", command->name, command->operands,
           command->summary);
    print_wrapped(command->description, 0);
    bool takes_seconds = false;
    for (const struct option_group *const *group = command->options; *group; group++) {
        if ((*group)->title)
            printf("\n%s:\n", (*group)->title);
        for (const struct option_def *def = (*group)->options; def->names; def++) {
            if (def->unsupported)
                continue;
            printf("  %s\n", help_synopsis(arena, def));
            print_wrapped(help_explanation(arena, def), EXPLANATION_INDENT);
            takes_seconds |= def->kind == OPTION_SECONDS;
        }
    }
    if (takes_seconds) {
        putchar('\n');
        print_wrapped(HELP_ON_SECONDS, 0);
    }
    const char *unsupported = help_unsupported(arena, command);
    if (unsupported) {
        putchar('\n');
        print_wrapped(unsupported, 0);
    }
}

void help_print_overview(FILE *file)
{
    fputs("longboat: " LONGBOAT_SUMMARY "\n\nusage: longboat COMMAND [OPTION...]\n\nCommands:\n",
          file);
    for (const struct cli_command *const *command = cli_commands; *command; command++)
        fprintf(file, "  %-12s%s\n", (*command)->name, (*command)->summary);
    fputs("\n'longboat COMMAND --help' lists a command's options, and 'longboat --version'\n"
          "prints the version.\n",
          file);
}

/* `longboat man` */

static const char *const environment[][2] = {
    {"CUDA_VISIBLE_DEVICES", "The GPUs that the job may use. Without it, NVML counts them."},
    {"PYTHON_EXEC", "The Python interpreter for workers, unless --python names one."},
    {"LONGBOAT_OPTIONS", "Longboat's own options for every job, as shell words. A flag wins."},
    {"PORT_RANGE", "LOW:HIGH, within which longboat run chooses free ports."},
    {"XDG_STATE_HOME",
     "Under longboat/, the list of your jobs, and the files of those with no log directory."},
    {"LONGBOAT_TOKEN", "The job's secret, for its nodes and for commands that name it by address."},
    {"LONGBOAT_NO_TOKEN", "With 1, as --no-token, unless a token is given."},
    {"XDG_CONFIG_HOME", "Under longboat/token, the secret for jobs that are given none."},
    {"LONGBOAT_RESTART_COUNT", "Set for workers: the number of restarts before this attempt."},
    {"LONGBOAT_RUN_ID",
     "Set for workers: an id that is the same on all nodes and lasts across restarts."},
    {"LONGBOAT_JOB", "Set for workers: the name of the directory that holds the job's events."},
};

static const char *const signals[][2] = {
    {"SIGTERM, SIGINT, SIGHUP, SIGQUIT",
     "Passed on to the workers, which are killed after --shutdown-timeout or a second Ctrl-C."},
    {"SIGUSR1, SIGUSR2", "Passed on to the workers, and the job continues."},
    {"SIGTSTP", "Suspends this node's workers until it is resumed."},
};

static const char *const statuses[][2] = {
    {"0", "Every worker exited with 0."},
    {"2", "Bad usage or configuration."},
    {"124", "The job hung, a wait ran out of time, or a node did not answer."},
    {"125", "Longboat itself failed."},
    {"126, 127", "The program could not be executed, or was not found."},
    {"128 + N", "Signal N stopped the job, or killed the worker that caused the failure."},
    {"any other", "The status of the worker that caused the failure."},
};

static void print_line(const char *request, const char *text)
{
    fputs(request, stdout);
    fputs("\\&", stdout); /* or a leading dot would start a request */
    for (; *text; text++) {
        if (*text == '-' || *text == '\\')
            fputs(*text == '-' ? "\\-" : "\\e", stdout);
        else
            putchar(*text);
    }
    putchar('\n');
}

static void print_item(const char *term, const char *text)
{
    print_line(".TP\n.B ", term);
    print_line("", text);
}

static void print_items(const char *section, const char *const items[][2], size_t count)
{
    printf(".SH %s\n", section);
    for (size_t i = 0; i < count; i++)
        print_item(items[i][0], items[i][1]);
}

static void print_command(struct arena *arena, const struct cli_command *command)
{
    printf(".SH longboat %s\n", command->name);
    print_line("", arena_printf(arena, "%s. %s", command->summary, command->description));
    for (const struct option_group *const *group = command->options; *group; group++) {
        if ((*group)->title)
            printf(".SS %s\n", (*group)->title);
        for (const struct option_def *def = (*group)->options; def->names; def++)
            if (!def->unsupported)
                print_item(help_synopsis(arena, def), help_explanation(arena, def));
    }
    const char *unsupported = help_unsupported(arena, command);
    if (unsupported)
        print_line(".PP\n", unsupported);
}

static int print_page(struct invocation *invocation)
{
    struct arena *arena = invocation->arena;
    puts(".TH LONGBOAT 1 \"\" \"Longboat " LONGBOAT_VERSION "\"\n.nh\n.ad l\n"
         ".SH NAME\nlongboat \\- " LONGBOAT_SUMMARY "\n.SH SYNOPSIS");
    for (const struct cli_command *const *command = cli_commands; *command; command++) {
        printf(".B longboat %s\n", (*command)->name);
        print_line("", arena_printf(arena, "[OPTION...] %s", (*command)->operands));
        puts(".br");
    }
    print_line(".SH DESCRIPTION\n",
               "Longboat replaces Paddle's launcher or torchrun, with the same options "
               "and scripts. When a worker fails it stops the rest, names the cause, restarts them "
               "if asked, and leaves no process behind. In an option's name, - and _ are the same. "
               "All that follows the script's name reaches the script untouched, but for "
               "torchrun's ${local_rank}. " HELP_ON_SECONDS);
    for (const struct cli_command *const *command = cli_commands; *command; command++)
        print_command(arena, *command);
    print_items("ENVIRONMENT", environment, COUNT_OF(environment));
    print_items("SIGNALS", signals, COUNT_OF(signals));
    print_items("EXIT STATUS", statuses, COUNT_OF(statuses));
    return 0;
}

const struct cli_command man_command = {
    .name = "man",
    .operands = "",
    .choices = "",
    .summary = "Print the manual page",
    .description = "Read it with: longboat man | man -l -",
    .options = help_only,
    .run = print_page,
};
