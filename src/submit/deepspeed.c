#include "submit/deepspeed.h"

#include "base/buffer.h"
#include "base/files.h"
#include "base/shell_words.h"
#include "base/text.h"
#include "job/command.h"
#include "job/deepspeed/deepspeed.h"
#include "job/deepspeed/exports.h"
#include "submit/submit.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

static bool check_options(const struct options *options, struct error *error)
{
    const struct option_value *launcher = option(options, "launcher");
    if (strcasecmp(launcher->text, "pdsh") != 0)
        return fail_invalid(error,
                            "--launcher %s is not supported: leave it out to start the hosts "
                            "through ssh, or have that tool run 'longboat deepspeed --no_ssh "
                            "--node_rank N' once on each; under srun, give --nnodes auto",
                            launcher->text);
    if (!text_is_blank(option(options, "launcher_args")->text))
        return fail_invalid(error, "--launcher_args is not supported, since Longboat does not run "
                                   "pdsh; put ssh's options in PDSH_SSH_ARGS_APPEND");
    if (option(options, "node_rank")->number > 0)
        return fail_invalid(error, "--node_rank needs --no_ssh; without that, run the command on "
                                   "one machine, and it starts all the hosts");
    const char *endpoint = option(options, "rdzv-endpoint")->text;
    const char *nodes = option(options, "nnodes")->text;
    if ((endpoint && !text_starts(endpoint, "etcd")) || (nodes && strcasecmp(nodes, "auto") == 0))
        return fail_invalid(error, "--rdzv-endpoint HOST:PORT and --nnodes auto are for a command "
                                   "that each node runs; give --no_ssh or --hostfile none");
    if (option(options, "local-addr")->source || option(options, "slots")->source)
        return fail_invalid(error, "--local-addr and --slots are for one node; in a hostfile, "
                                   "write address=ADDRESS and slots=N");
    return true;
}

/* pdsh fills in %h and %u, which the back end's own arguments stand for. */
static bool read_ssh_options(struct arena *arena, const struct env *env, struct strlist *words,
                             struct error *error)
{
    static const char *const names[] = {"PDSH_SSH_ARGS", "PDSH_SSH_ARGS_APPEND"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        struct shell_words split;
        if (!shell_words_split(arena, env_get_or(env, names[i], ""), &split))
            return fail_invalid(error, "%s has a quote that is not closed", names[i]);
        for (const char *const *word = split.words.items; word && *word; word++) {
            if (text_equal(*word, "-l") && text_equal(word[1], "%u"))
                word++;
            else if (!text_is_among(*word, ARGV("%h", "-l%u", "%u@%h")))
                strlist_add(arena, words, *word);
        }
    }
    return true;
}

/* The options that are left once the hosts and their slots have been chosen. Inherited ones go back
 * into their variable, where the submission looks for them. */
static struct strlist line_for_nodes(const struct options *options)
{
    static const char *const used_here[] = {"hostfile", "include",     "exclude",  "num_nodes",
                                            "num_gpus", "force_multi", "ssh_port", "venv_script",
                                            "save_pid", "dry-run",     NULL};
    struct arena *arena = options->arena;
    struct strlist line = {0}, inherited = {0};
    strlist_add(arena, &line, "deepspeed");
    for (const struct option_value *value = options->values;
         value < options->values + options->count; value++)
        if (value->source && !text_is_among(option_names(arena, value->def).items[0], used_here))
            strlist_add(arena, value->is_inherited ? &inherited : &line,
                        option_value_as_word(arena, value));
    setenv(OPTIONS_VARIABLE, shell_words_join(arena, &inherited), true);
    strlist_add(arena, &line, "--");
    strlist_extend(arena, &line, &options->operands);
    return line;
}

/* As under DeepSpeed, a relative path is first tried from the home directory, the script's status
 * does not count, and `variables` override what it sets. */
static void source_script(struct buffer *setup, const char *path, const struct env *variables)
{
    struct arena *arena = variables->arena;
    struct buffer restore = {0};
    for (int i = 0; i < variables->entries.count; i++) {
        const char *name = env_entry_name(arena, variables->entries.items[i]);
        if (!is_shell_name(name))
            continue;
        buffer_printf(setup, "longboat_%d=$%s\n", i, name);
        buffer_printf(&restore, "export %s=\"$longboat_%d\"\n", name, i);
    }
    if (*path != '/')
        path = arena_printf(arena, "./%s", path + (text_starts(path, "~/") ? strlen("~/") : 0));
    buffer_printf(setup,
                  "longboat_dir=$PWD longboat_script=%s\n"
                  "[ ! -e \"$HOME/$longboat_script\" ] || cd\n"
                  ". \"$longboat_script\" || [ -r \"$longboat_script\" ]\n"
                  "cd \"$longboat_dir\"\n%s",
                  text_shell_quote(arena, path), buffer_finish(&restore, arena));
}

/* The variables travel in the job's file, and the `setup` in a variable, so no command line has
 * them. */
static bool add_environment(const struct job_spec *spec, const struct options *options,
                            struct node_job *job, struct error *error)
{
    struct arena *arena = spec->arena;
    struct deepspeed_exports exports;
    struct buffer setup = {0};
    if (!deepspeed_read_exports(arena, &spec->inherited, &exports, error))
        return false;
    const char *search_path = env_get(&exports.literal, "PYTHONPATH");
    env_unset(&exports.literal, "PYTHONPATH");
    if (option(options, "venv_script")->text)
        source_script(&setup, option(options, "venv_script")->text, &exports.literal);
    /* The host's own follows, since it has the copy of Longboat's package. */
    if (search_path)
        buffer_printf(&setup, "export PYTHONPATH=%s:\"$PYTHONPATH\"\n",
                      text_shell_quote(arena, search_path));
    for (int i = 0; i < exports.expanded.entries.count; i++)
        buffer_printf(&setup, "export %s\n", exports.expanded.entries.items[i]);
    job->setup = buffer_finish(&setup, arena);
    job->variables = exports.literal;
    job->directory = path_absolute(arena, ".");
    const char *python = command_find(spec, command_python(spec, options));
    job->python = python ? path_absolute(arena, python) : NULL;

    struct strlist texts = strlist_copy(arena, &job->variables.entries);
    strlist_add(arena, &texts, job->setup);
    for (int i = 0; i < texts.count; i++)
        if (!text_equal(text_as_utf8(arena, texts.items[i]), texts.items[i]))
            return fail_invalid(error, "%s is not UTF-8, and so would not arrive unchanged",
                                i < texts.count - 1 ? env_entry_name(arena, texts.items[i])
                                                    : "the working directory or PYTHONPATH");
    return true;
}

int deepspeed_submit(const struct job_spec *spec, const struct options *options,
                     struct hosts *hosts)
{
    const char *address = option(options, "master_addr")->text;
    if (!text_is_blank(address))
        hosts->items[0].address = address;
    for (struct host *host = hosts->items; host < hosts->items + hosts->count; host++)
        host->port = host->port ? host->port : (int)option(options, "ssh_port")->number;
    struct submit_request request = {.arena = spec->arena,
                                     .on = "ssh",
                                     .chosen_hosts = hosts,
                                     .dry_run = option(options, "dry-run")->number};
    struct strlist line = line_for_nodes(options);
    struct submission submission;
    struct error error;
    if (!check_options(options, &error) ||
        !deepspeed_check_for_hosts(spec, options, hosts, &error) ||
        !read_ssh_options(spec->arena, &spec->inherited, &request.ssh_options, &error) ||
        !submission_read_backend_file(&submission, &request, true, &error) ||
        !add_environment(spec, options, &submission.job, &error) ||
        !submission_resolve(&submission, &line, &error))
        return error_report(&error);
    return submission_run(&submission);
}
