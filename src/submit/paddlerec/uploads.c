#include "submit/paddlerec/uploads.h"

#include "base/files.h"
#include "base/log.h"
#include "base/shell_words.h"
#include "base/text.h"
#include "submit/back_end.h"

#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define OPERATORS ";|&<>()`"

bool rec_uploads_needed(const struct submission *submission)
{
    return submission->back_end && submission->back_end->uploads_files &&
           !submission->job.directory;
}

static bool is_file(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode);
}

bool rec_key_is_code(const char *key)
{
    return text_equal(key, "model") || text_equal(key, "data_converter") ||
           text_equal(key, "trainer_class") || text_ends(key, "_class_path");
}

/* An absolute path outside the current directory is assumed to exist on the nodes. */
static bool add_file(struct submission *submission, const char *path)
{
    struct arena *arena = submission->arena;
    const char *inside = arena_printf(arena, "%s/", path_absolute(arena, "."));
    if (!path || !is_file(path) ||
        (*path == '/' && !text_starts(path_absolute(arena, path), inside)))
        return false;
    strlist_add(arena, &submission->own_files, path);
    return true;
}

static void add_code_files(struct submission *submission, const struct rec_config *config,
                           const struct value *map)
{
    for (int i = 0; map && i < map->count; i++)
        if (rec_key_is_code(map->items[i]->key))
            add_file(submission, rec_config_path(config, map, map->items[i]->key));
}

static bool keeps_its_name(const char *path)
{
    return *path != '/' && !strstr(path, "..");
}

static void add_if_script(struct submission *submission, const char *word)
{
    if (keeps_its_name(word) && (text_ends(word, ".py") || text_ends(word, ".sh") ||
                                 (strchr(word, '/') && access(word, X_OK) == 0)))
        add_file(submission, word);
}

static void add_scripts_in_line(struct submission *submission, const char *line)
{
    struct shell_words split;
    shell_words_split(submission->arena, line, &split);
    for (int i = 0; i < split.words.count; i++) {
        char *word = arena_strdup(submission->arena, split.words.items[i]), *rest;
        for (char *piece = strtok_r(word, OPERATORS, &rest); piece;
             piece = strtok_r(NULL, OPERATORS, &rest))
            add_if_script(submission, piece);
    }
}

/* Behind a wrapper, or in a shell's line, a script is recognised only by its name or its mode. */
static void add_scripts(struct submission *submission, struct strlist *words)
{
    struct arena *arena = submission->arena;
    int script = rec_command_script_index(words);
    for (int i = 0; i < words->count; i++) {
        if (i > 0 && text_equal(words->items[i - 1], "-c"))
            add_scripts_in_line(submission, words->items[i]);
        else if (i != script)
            add_if_script(submission, words->items[i]);
    }
    if (script < 0 || !add_file(submission, words->items[script]))
        return;
    if (!keeps_its_name(words->items[script]))
        words->items[script] =
            arena_printf(arena, "./%s", file_set_name_of(arena, words->items[script]));
}

void rec_uploads_add_code(struct submission *submission, const struct rec_runner *runner,
                          struct rec_command *command)
{
    const struct rec_config *config = runner->config;
    if (!rec_uploads_needed(submission))
        return;
    if (is_file(config->root->file))
        strlist_add(submission->arena, &submission->own_files, config->root->file);
    add_code_files(submission, config, runner->keys);
    for (int i = 0; i < runner->phase_count; i++) {
        add_code_files(submission, config, runner->phases[i].keys);
        add_code_files(submission, config, runner->phases[i].dataset);
    }
    add_scripts(submission, &command->words);
}

static bool is_uploaded(const struct submission *submission, const char *path)
{
    const char *absolute = path_absolute(submission->arena, path);
    const char *inside = arena_printf(submission->arena, "%s/", absolute);
    for (int i = 0; i < submission->file_set.count; i++) {
        const char *source = submission->file_set.items[i].source;
        if (text_equal(source, absolute) || text_starts(source, inside))
            return true;
    }
    return false;
}

void rec_uploads_warn_of_data(const struct submission *submission, const struct rec_runner *runner)
{
    for (int i = 0; rec_uploads_needed(submission) && i < runner->phase_count; i++) {
        const char *path =
            rec_config_path(runner->config, rec_runner_new_dataset(runner, i), "data_path");
        if (path && *path != '/' && access(path, F_OK) == 0 && !is_uploaded(submission, path))
            log_warning(
                "the data in %s is not uploaded with the job; unless the nodes have it, add it to "
                "the backend file's 'files'",
                path);
    }
}

const char *rec_uploads_config_path(const struct submission *submission,
                                    const struct rec_config *config)
{
    const char *path = config->root->file;
    return rec_uploads_needed(submission) ? file_set_name_of(config->arena, path) : path;
}

const char *rec_uploads_path(struct arena *arena, const struct file_set *file_set, const char *path)
{
    if (keeps_its_name(path))
        return path;
    const char *absolute = path_absolute(arena, path);
    for (int i = 0; i < file_set->count; i++) {
        const struct file_entry *entry = &file_set->items[i];
        const char *below =
            text_starts(entry->source, absolute) ? entry->source + strlen(absolute) : NULL;
        if (below && (!*below || *below == '/') && text_ends(entry->name, below))
            return arena_strndup(arena, entry->name, strlen(entry->name) - strlen(below));
    }
    return path;
}
