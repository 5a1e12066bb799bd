/* `longboat completion`: shell completion, made from the option tables. */
#include "base/log.h"
#include "base/text.h"
#include "cli/commands.h"

#include <stdio.h>
#include <string.h>

typedef void option_printer(struct arena *arena, const struct cli_command *command,
                            const struct option_def *def);

static void for_each_option(struct arena *arena, const struct cli_command *command,
                            option_printer *print)
{
    for (const struct option_group *const *group = command->options; *group; group++)
        for (const struct option_def *def = (*group)->options; def->names; def++)
            if (!def->unsupported)
                print(arena, command, def);
}

static const char *spaced(struct arena *arena, const char *choices)
{
    struct strlist list = strlist_split(arena, choices, '|');
    return strlist_join(arena, &list, " ");
}

/* The values to offer, or NULL if they cannot be listed. */
static const char *values_of(struct arena *arena, const struct option_def *def)
{
    if (def->kind == OPTION_BOOLEAN)
        return "true false";
    return def->kind == OPTION_CHOICE ? spaced(arena, def->value) : NULL;
}

static const char *first_sentence(struct arena *arena, const struct option_def *def)
{
    const char *end = strstr(def->help, ". ");
    return arena_strndup(arena, def->help, end ? (size_t)(end - def->help) : strlen(def->help) - 1);
}

static void print_bash_flags(struct arena *arena, const struct cli_command *command,
                             const struct option_def *def)
{
    (void)command;
    struct strlist names = option_names(arena, def);
    printf(" --%s", strlist_join(arena, &names, " --"));
}

/* An arm of a case on "command:flag", with each _ of the flag turned into -. */
static void print_bash_values(struct arena *arena, const struct cli_command *command,
                              const struct option_def *def)
{
    if (def->kind == OPTION_SWITCH)
        return;
    struct strlist names = option_names(arena, def);
    printf("    ");
    if (def->letter)
        printf("%s:-%c|", command->name, def->letter);
    for (int i = 0; i < names.count; i++) {
        struct strlist parts = strlist_split(arena, names.items[i], '_');
        printf("%s%s:--%s", i ? "|" : "", command->name, strlist_join(arena, &parts, "-"));
    }
    const char *values = values_of(arena, def);
    printf(") words='%s' ;;\n", values ? values : "");
}

static void print_bash(struct arena *arena)
{
    puts("# Sets words to the values that a flag takes, and fails for a flag that takes none.\n"
         "_longboat_values() {\n    case $1:${2//_/-} in");
    for (const struct cli_command *const *command = cli_commands; *command; command++)
        for_each_option(arena, *command, print_bash_values);
    puts("    *) return 1 ;;\n    esac\n}\n\n"
         "_longboat() {\n"
         "    local word=${COMP_WORDS[COMP_CWORD]} command=${COMP_WORDS[1]} words='' flags='' "
         "operands='' anywhere='' i\n"
         "    COMPREPLY=()\n"
         "    case $command in");
    for (const struct cli_command *const *command = cli_commands; *command; command++) {
        printf("    %s) %soperands='%s' flags='", (*command)->name,
               (*command)->takes_options_anywhere ? "anywhere=1 " : "",
               spaced(arena, (*command)->choices));
        for_each_option(arena, *command, print_bash_flags);
        puts("' ;;");
    }
    printf(
        "    esac\n    if ((COMP_CWORD == 1)); then\n        flags='--help --version' operands='");
    for (const struct cli_command *const *command = cli_commands; *command; command++)
        printf("%s ", (*command)->name);
    puts("'\n    fi\n"
         "    for ((i = 2; i < COMP_CWORD; i++)); do\n"
         "        [[ ${COMP_WORDS[i]} == -* || $anywhere ]] || return 0 # the script's own "
         "arguments\n"
         "        _longboat_values \"$command\" \"${COMP_WORDS[i]}\" || continue\n"
         "        ((i++))\n"
         "        # The shell makes words of their own of = and : in a flag's value.\n"
         "        [[ ${COMP_WORDS[i]} == = ]] && ((i++))\n"
         "        while [[ ${COMP_WORDS[i + 1]} == [=:] ]]; do ((i += 2)); done\n"
         "        ((i >= COMP_CWORD)) && flags='' operands=$words word=${word#=}\n"
         "    done\n"
         "    [[ $word == -* ]] && operands=$flags\n"
         "    for i in $operands; do\n"
         "        [[ ${i//_/-} == \"${word//_/-}\"* ]] && COMPREPLY+=(\"$i\")\n"
         "    done\n"
         "    return 0\n"
         "}\n\n"
         "complete -o default -F _longboat longboat");
}

static void print_zsh_option(struct arena *arena, const struct cli_command *command,
                             const struct option_def *def)
{
    (void)command;
    struct strlist names = option_names(arena, def);
    const char *values = values_of(arena, def);
    const char *action = values                     ? arena_printf(arena, "(%s)", values)
                         : def->kind == OPTION_PATH ? "_files"
                                                    : " ";
    bool takes_value = def->kind != OPTION_SWITCH;
    const char *rest = arena_printf(arena, "[%s]%s%s", first_sentence(arena, def),
                                    takes_value ? ":value:" : "", takes_value ? action : "");
    for (int i = 0; i < names.count; i++)
        printf(" \\\n        %s",
               text_shell_quote(arena, arena_printf(arena, "--%s%s%s", names.items[i],
                                                    takes_value ? "=" : "", rest)));
    if (def->letter)
        printf(" \\\n        %s",
               text_shell_quote(arena, arena_printf(arena, "-%c%s%s", def->letter,
                                                    takes_value ? "+" : "", rest)));
}

static void print_zsh(struct arena *arena)
{
    printf("#compdef longboat\n\n_longboat() {\n    local -a commands=(");
    for (const struct cli_command *const *command = cli_commands; *command; command++)
        printf("\n        %s",
               text_shell_quote(
                   arena, arena_printf(arena, "%s:%s", (*command)->name, (*command)->summary)));
    puts(")\n    if ((CURRENT == 2)); then\n        _describe command commands\n        return\n"
         "    fi\n    shift words\n    ((CURRENT--))\n    case $words[1] in");
    for (const struct cli_command *const *command = cli_commands; *command; command++) {
        printf("    %s) _arguments%s", (*command)->name,
               (*command)->takes_options_anywhere ? "" : " -A '-*'");
        for_each_option(arena, *command, print_zsh_option);
        if ((*command)->choices)
            printf(" \\\n        '1: :(%s)' ;;\n", spaced(arena, (*command)->choices));
        else
            printf(" \\\n        '*:%s:_files' ;;\n",
                   (*command)->takes_options_anywhere ? "job" : "script");
    }
    puts("    esac\n}\n\n"
         "if [[ $funcstack[1] == _longboat ]]; then _longboat \"$@\"; else compdef _longboat "
         "longboat; fi");
}

static void print_fish_option(struct arena *arena, const struct cli_command *command,
                              const struct option_def *def)
{
    struct strlist names = option_names(arena, def);
    const char *values = values_of(arena, def);
    printf("complete -c longboat -n '__fish_seen_subcommand_from %s' -l %s", command->name,
           strlist_join(arena, &names, " -l "));
    if (def->letter)
        printf(" -s %c", def->letter);
    if (def->kind != OPTION_SWITCH)
        fputs(def->kind == OPTION_PATH ? " -r" : " -x", stdout);
    if (values)
        printf(" -a '%s'", values);
    printf(" -d %s\n", text_shell_quote(arena, first_sentence(arena, def)));
}

static void print_fish(struct arena *arena)
{
    for (const struct cli_command *const *command = cli_commands; *command; command++) {
        const char *name = (*command)->name;
        printf("complete -c longboat -n __fish_use_subcommand -f -a %s -d %s\n", name,
               text_shell_quote(arena, (*command)->summary));
        if ((*command)->choices)
            printf("complete -c longboat -n '__fish_seen_subcommand_from %s' -f -a '%s'\n", name,
                   spaced(arena, (*command)->choices));
        for_each_option(arena, *command, print_fish_option);
    }
}

static int print_completion(struct invocation *invocation)
{
    const char *shell = invocation->options.operands.items[0];
    if (text_equal(shell, "bash")) {
        print_bash(invocation->arena);
    } else if (text_equal(shell, "zsh")) {
        print_zsh(invocation->arena);
    } else if (text_equal(shell, "fish")) {
        print_fish(invocation->arena);
    } else {
        log_error("there is completion for bash, zsh and fish, not for '%s'", shell);
        return STATUS_USAGE;
    }
    return 0;
}

const struct cli_command completion_command = {
    .name = "completion",
    .operands = "bash|zsh|fish",
    .choices = "bash|zsh|fish",
    .summary = "Print a script that completes commands and options in a shell",
    .description = "In bash or zsh, load it with: source <(longboat completion bash). In fish: "
                   "longboat completion fish | source",
    .options = help_only,
    .run = print_completion,
};
