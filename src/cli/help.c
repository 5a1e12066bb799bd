#include "cli/help.h"

#include "base/buffer.h"

#include <string.h>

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

const char *help_synopsis(struct arena *arena, const struct option_def *def)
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

const char *help_explanation(struct arena *arena, const struct option_def *def)
{
    struct buffer text = {0};
    struct strlist variables = strlist_split(arena, def->variables, ' ');
    buffer_add(&text, def->help);
    if (def->fallback)
        buffer_printf(&text, " Default: %s.", def->fallback);
    if (variables.count > 0)
        buffer_printf(&text, " Variable: %s.", strlist_join(arena, &variables, " or "));
    return buffer_finish(&text, arena);
}

const char *help_unsupported(struct arena *arena, const struct cli_command *command)
{
    struct strlist names = {0};
    for (const struct option_group *const *group = command->options; *group; group++)
        for (const struct option_def *def = (*group)->options; def->names; def++)
            if (def->refusal)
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

static void print_group(struct arena *arena, const struct option_group *group)
{
    if (group->title)
        printf("\n%s:\n", group->title);
    for (const struct option_def *def = group->options; def->names; def++) {
        if (def->refusal)
            continue;
        printf("  %s\n", help_synopsis(arena, def));
        print_wrapped(help_explanation(arena, def), EXPLANATION_INDENT);
    }
}

static bool takes_seconds(const struct cli_command *command)
{
    for (const struct option_group *const *group = command->options; *group; group++)
        for (const struct option_def *def = (*group)->options; def->names; def++)
            if (def->kind == OPTION_SECONDS)
                return true;
    return false;
}

void help_print_command(struct arena *arena, const struct cli_command *command)
{
    printf("usage: longboat %s [OPTION...] %s\n\n%s.\n\n", command->name, command->operands,
           command->summary);
    print_wrapped(command->description, 0);
    for (const struct option_group *const *group = command->options; *group; group++)
        print_group(arena, *group);
    if (takes_seconds(command)) {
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
