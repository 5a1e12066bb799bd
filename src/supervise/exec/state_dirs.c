#include "supervise/exec/state_dirs.h"

#include "base/files.h"
#include "base/log.h"
#include "base/shell_words.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#define SUBDIR_PREFIX "job-"
#define FINISHED "finished\n"

enum {
    MAX_FILE_BYTES = 1000,
    MAX_JOBS = 1000000,
    MAX_JOBS_AT_ONCE = 1000,
};

/* The texts are hashes, since arguments may hold secrets. */
struct choice {
    struct arena *arena;
    const char *base;
    const char *claims;      /* has a file for each number that this exec's jobs took */
    const char *script;      /* the start of `description` */
    const char *description; /* the script, and then its arguments and working directory */
    const char *call;        /* that and the variables */
};

static struct {
    const char *path, *text;
} finished_description;

static const char *hash(struct arena *arena, const char *text)
{
    return arena_printf(arena, "%016" PRIx64 "\n", (uint64_t)XXH3_64bits(text, strlen(text)));
}

static const char *dir_of(const struct choice *choice, int number)
{
    return number == 1
               ? choice->base
               : arena_printf(choice->arena, "%s/" SUBDIR_PREFIX "%d", choice->base, number);
}

static const char *file_of(const struct choice *choice, int number, const char *name)
{
    return arena_printf(choice->arena, "%s/%s", dir_of(choice, number), name);
}

static const char *read_or_empty(struct arena *arena, const char *path)
{
    const char *text = file_read(arena, path, MAX_FILE_BYTES);
    return text ? text : "";
}

static const char *description_in(const struct choice *choice, int number)
{
    return read_or_empty(choice->arena, file_of(choice, number, "job"));
}

static bool is_finished(const struct choice *choice, int number)
{
    return text_ends(description_in(choice, number), FINISHED);
}

/* Workers have never started there, though another node may have just chosen it. */
static bool is_unused(const struct choice *choice, int number)
{
    return !is_finished(choice, number) && access(file_of(choice, number, "run_id"), F_OK) < 0;
}

/* An earlier job of this exec keeps its directory, unless it failed and this call repeats it. The
 * lock lasts as long as the launcher. */
static bool claim(const struct choice *choice, int number)
{
    const char *path = arena_printf(choice->arena, "%s/%d", choice->claims, number);
    int fd = file_open_log(path, false, 0600);
    if (fd < 0)
        return false;
    if (flock(fd, LOCK_EX | LOCK_NB) == 0) {
        const char *earlier = read_or_empty(choice->arena, path);
        if (!*earlier ? file_write(path, choice->call, true, 0600)
                      : text_equal(earlier, choice->call) && !is_finished(choice, number))
            return true;
    }
    close(fd);
    return false;
}

static int highest_number(const struct choice *choice)
{
    struct strlist names = dir_list(choice->arena, choice->base);
    int highest = 1;
    for (int i = 0, number; i < names.count; i++)
        if (text_starts(names.items[i], SUBDIR_PREFIX) &&
            text_to_int(names.items[i] + strlen(SUBDIR_PREFIX), highest, MAX_JOBS, &number))
            highest = number;
    return highest;
}

/* That of the same job, or else of the same script's unfinished one in this place, or else a new
 * one. 0 if none can be claimed. */
static int choose_number(const struct choice *choice, int place)
{
    int highest = highest_number(choice);
    for (int number = 1; number <= highest; number++)
        if (text_starts(description_in(choice, number), choice->description) &&
            claim(choice, number))
            return number;
    const char *in_place = description_in(choice, place);
    if ((!*in_place || text_starts(in_place, choice->script)) && !is_finished(choice, place) &&
        claim(choice, place))
        return place;
    for (int number = 1; number <= highest + place + MAX_JOBS_AT_ONCE; number++)
        if (is_unused(choice, number) && claim(choice, number))
            return number;
    return 0;
}

bool state_dirs_choose(struct options *options, const char *claims, struct error *error)
{
    struct arena *arena = options->arena;
    const char *given = option(options, "state-dir")->text;
    if (text_is_blank(given) || strstr(given, "://")) /* which the launcher refuses */
        return true;
    struct choice choice = {.arena = arena, .base = path_absolute(arena, given)};
    struct strlist words = strlist_copy(arena, &options->operands);
    strlist_add(arena, &words, path_absolute(arena, "."));
    choice.script = hash(arena, words.items[0]);
    choice.description =
        arena_printf(arena, "%s%s", choice.script, hash(arena, shell_words_join(arena, &words)));
    argv_extend(arena, &words, (const char *const *)environ);
    choice.call = hash(arena, shell_words_join(arena, &words));
    choice.claims = arena_printf(arena, "%s/%.16s", claims, hash(arena, choice.base));

    int number = dir_make(choice.claims, 0700)
                     ? choose_number(&choice, dir_list(arena, choice.claims).count + 1)
                     : 0;
    if (number == 0)
        return fail(error, ERROR_FAILED, "cannot write to %s: %s", choice.claims, strerror(errno));
    const char *dir = dir_of(&choice, number), *path = file_of(&choice, number, "job");
    if (number > 1)
        log_info("%s has another job's state, so this job's is in %s", choice.base, dir);
    /* A failure is left for the saves there to report. */
    if (!option(options, "dry-run")->number && dir_make(dir, 0777) &&
        file_replace(path, choice.description, strlen(choice.description), 0666, FILE_SYNCED)) {
        finished_description.path = path;
        finished_description.text = arena_printf(arena, "%s" FINISHED, choice.description);
    }
    return options_override(options,
                            text_shell_quote(arena, arena_printf(arena, "--state-dir=%s", dir)),
                            "longboat exec", error);
}

void state_dirs_finish(void)
{
    const char *text = finished_description.text;
    if (text)
        file_replace(finished_description.path, text, strlen(text), 0666, FILE_SYNCED);
}
