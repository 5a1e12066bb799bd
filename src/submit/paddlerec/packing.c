#include "submit/paddlerec/packing.h"

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "submit/back_end.h"
#include "submit/shell_words.h"

#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define OPERATORS ";|&<>()`"

bool packing_is_needed(const struct submission *submission)
{
    return submission->back_end && submission->back_end->uploads_files &&
           !submission->job.directory;
}

static bool is_file(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode);
}

bool packing_key_is_code(const char *key)
{
    return text_equal(key, "model") || text_equal(key, "data_converter") ||
           text_equal(key, "trainer_class") || text_ends(key, "_class_path");
}

/* An absolute path outside the current directory is taken to be the nodes' own. */
static bool pack(struct submission *submission, const char *path)
{
    struct arena *arena = submission->arena;
    const char *inside = arena_printf(arena, "%s/", path_absolute(arena, "."));
    if (!path || !is_file(path) ||
        (*path == '/' && !text_starts(path_absolute(arena, path), inside)))
        return false;
    strlist_add(arena, &submission->own_files, path);
    return true;
}

static void pack_code(struct submission *submission, const struct config *config,
                      const struct value *map)
{
    for (int i = 0; map && i < map->count; i++)
        if (packing_key_is_code(map->items[i]->key))
            pack(submission, config_path(config, map, map->items[i]->key));
}

static bool keeps_its_name(const char *path)
{
    return *path != '/' && !strstr(path, "..");
}

static void pack_if_script(struct submission *submission, const char *word)
{
    if (keeps_its_name(word) && (text_ends(word, ".py") || text_ends(word, ".sh") ||
                                 (strchr(word, '/') && access(word, X_OK) == 0)))
        pack(submission, word);
}

static void pack_scripts_in_line(struct submission *submission, const char *line)
{
    struct shell_words split;
    shell_words_split(submission->arena, line, &split);
    for (int i = 0; i < split.words.count; i++) {
        char *word = arena_strdup(submission->arena, split.words.items[i]), *rest;
        for (char *piece = strtok_r(word, OPERATORS, &rest); piece;
             piece = strtok_r(NULL, OPERATORS, &rest))
            pack_if_script(submission, piece);
    }
}

/* Behind a wrapper, or in a shell's line, a script is known only by its looks. */
static void pack_scripts(struct submission *submission, struct strlist *words)
{
    struct arena *arena = submission->arena;
    int place = program_script(words);
    for (int i = 0; i < words->count; i++) {
        if (i > 0 && text_equal(words->items[i - 1], "-c"))
            pack_scripts_in_line(submission, words->items[i]);
        else if (i != place)
            pack_if_script(submission, words->items[i]);
    }
    if (place >= 0 && pack(submission, words->items[place]) && !keeps_its_name(words->items[place]))
        words->items[place] =
            arena_printf(arena, "./%s", file_set_name_of(arena, words->items[place]));
}

void packing_add_code(struct submission *submission, const struct runner *runner,
                      struct program *program)
{
    const struct config *config = runner->config;
    if (!packing_is_needed(submission))
        return;
    if (is_file(config->root->file))
        strlist_add(submission->arena, &submission->own_files, config->root->file);
    pack_code(submission, config, runner->keys);
    for (int i = 0; i < runner->phase_count; i++) {
        pack_code(submission, config, runner->phases[i].keys);
        pack_code(submission, config, runner->phases[i].dataset);
    }
    pack_scripts(submission, &program->words);
}

static bool carries(const struct submission *submission, const char *path)
{
    const char *whole = path_absolute(submission->arena, path);
    const char *inside = arena_printf(submission->arena, "%s/", whole);
    for (int i = 0; i < submission->file_set.count; i++) {
        const char *source = submission->file_set.items[i].source;
        if (text_equal(source, whole) || text_starts(source, inside))
            return true;
    }
    return false;
}

void packing_warn_of_data_left(const struct submission *submission, const struct runner *runner)
{
    for (int i = 0; packing_is_needed(submission) && i < runner->phase_count; i++) {
        const char *path = config_path(runner->config, runner_new_dataset(runner, i), "data_path");
        if (path && *path != '/' && access(path, F_OK) == 0 && !carries(submission, path))
            log_warning(
                "the data in %s does not travel with the job; unless the nodes have it, add it to "
                "the backend file's 'files'",
                path);
    }
}

const char *packing_config_path(const struct submission *submission, const struct config *config)
{
    const char *path = config->root->file;
    return packing_is_needed(submission) ? file_set_name_of(config->arena, path) : path;
}

const char *packing_path_on_node(struct arena *arena, const struct file_set *file_set,
                                 const char *path)
{
    if (keeps_its_name(path))
        return path;
    const char *whole = path_absolute(arena, path);
    for (int i = 0; i < file_set->count; i++) {
        const struct file_entry *parcel = &file_set->items[i];
        const char *below =
            text_starts(parcel->source, whole) ? parcel->source + strlen(whole) : NULL;
        if (below && (!*below || *below == '/') && text_ends(parcel->name, below))
            return arena_strndup(arena, parcel->name, strlen(parcel->name) - strlen(below));
    }
    return path;
}
