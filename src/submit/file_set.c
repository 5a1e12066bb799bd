#include "submit/file_set.h"

#include "base/array.h"
#include "base/clock.h"
#include "base/file_tree.h"
#include "base/files.h"
#include "base/json.h"
#include "base/log.h"
#include "base/text.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_FILES = 100000,
    MAX_DEPTH = 40,
    MAX_NAMES_SHOWN = 8,
    NANOSECONDS = 1000 * 1000 * 1000,
};

static int64_t in_nanoseconds(struct timespec time)
{
    return clock_earlier(clock_later(time.tv_sec, 0), INT64_MAX / NANOSECONDS - 1) * NANOSECONDS +
           time.tv_nsec;
}

int64_t modification_time(const struct stat *status)
{
    return in_nanoseconds(status->st_mtim);
}

void modification_time_set(const char *path, int64_t modified)
{
    const struct timespec times[] = {
        {.tv_nsec = UTIME_OMIT},
        {.tv_sec = modified / NANOSECONDS, .tv_nsec = modified % NANOSECONDS},
    };
    utimensat(AT_FDCWD, path, times, 0);
}

/* A time in the future would make the copy newer than all that the job writes over it. */
static void add_entry(struct arena *arena, struct file_set *set, struct file_entry entry)
{
    entry.mode = (entry.mode & ACCESSPERMS) | S_IRUSR | S_IWUSR;
    entry.modified = clock_earlier(entry.modified, in_nanoseconds(clock_after(CLOCK_REALTIME, 0)));
    *ARRAY_ADD(arena, set->items, set->count) = entry;
    set->size += entry.size;
}

void file_set_add_bytes(struct arena *arena, struct file_set *set, const char *name,
                        const char *bytes, size_t size)
{
    add_entry(arena, set,
              (struct file_entry){
                  .name = name, .bytes = bytes, .size = (off_t)size, .modified = INT64_MAX});
}

const char *file_set_name_of(struct arena *arena, const char *path)
{
    const char *here = path_absolute(arena, "."), *whole = path_absolute(arena, path);
    if (strstr(arena_printf(arena, "%s/", whole), "/../")) {
        char *real = realpath(whole, NULL);
        whole = arena_strdup(arena, real ? real : "/");
        free(real);
    }
    const char *inside = text_equal(here, "/") ? here : arena_printf(arena, "%s/", here);
    if (text_equal(whole, here))
        return "";
    if (text_starts(whole, inside))
        return whole + strlen(inside);
    return strrchr(whole, '/') ? strrchr(whole, '/') + 1 : whole;
}

struct file_set_walk {
    struct arena *arena;
    struct file_set *set;
    const char *root_name;
};

static bool check_entry(const struct file_set *set, const struct walk_entry *entry,
                        struct error *error)
{
    bool is_file = S_ISREG(entry->status.st_mode), is_dir = S_ISDIR(entry->status.st_mode);
    if (entry->stat_error || access(entry->path, R_OK) < 0)
        return fail_invalid(error, "cannot read %s: %s", entry->path,
                            strerror(entry->stat_error ? entry->stat_error : errno));
    if (!is_file && !is_dir && entry->depth == 0)
        return fail_invalid(error, "%s is neither a file nor a directory", entry->path);
    if (is_dir && !entry->loops_to && entry->depth >= MAX_DEPTH)
        return fail_invalid(error, "%.200s is more than %d directories deep", entry->path,
                            MAX_DEPTH);
    if (is_file && set->count == MAX_FILES)
        return fail_invalid(error, "more than %d files would travel with the job", MAX_FILES);
    return true;
}

static enum walk_action visit_entry(void *context, const struct walk_entry *entry,
                                    struct error *error)
{
    const struct file_set_walk *walk = context;
    const char *name =
        arena_printf(walk->arena, "%s%s%s", walk->root_name,
                     *walk->root_name && *entry->relative ? "/" : "", entry->relative);
    if (text_equal(entry->name, ".git") || text_equal(entry->name, "__pycache__"))
        return WALK_SKIP;
    if (*entry->name == '.') {
        strlist_add(walk->arena, &walk->set->hidden, name);
        return WALK_SKIP;
    }
    if (!check_entry(walk->set, entry, error))
        return WALK_STOP;
    if (S_ISREG(entry->status.st_mode))
        add_entry(walk->arena, walk->set,
                  (struct file_entry){.name = name,
                                      .source = entry->path,
                                      .size = entry->status.st_size,
                                      .mode = entry->status.st_mode,
                                      .modified = modification_time(&entry->status)});
    return WALK_CONTINUE;
}

bool file_set_add(struct arena *arena, struct file_set *set, const char *path, struct error *error)
{
    struct file_set_walk context = {
        .arena = arena, .set = set, .root_name = file_set_name_of(arena, path)};
    struct dir_walk walk = {
        .arena = arena, .follows_links = true, .visit = visit_entry, .context = &context};
    return dir_walk(&walk, path_absolute(arena, path), error);
}

/* Otherwise glob() would let ".*" match "." and "..", and so the whole parent directory. */
static struct dirent *next_named_entry(void *dir)
{
    struct dirent *entry;
    do
        entry = readdir(dir);
    while (entry && (text_equal(entry->d_name, ".") || text_equal(entry->d_name, "..")));
    return entry;
}

static void *open_dir(const char *path)
{
    return opendir(path);
}

static void close_dir(void *dir)
{
    closedir(dir);
}

bool file_set_add_matches(struct arena *arena, struct file_set *set, const char *pattern,
                          int *matches, struct error *error)
{
    /* A name such as "a[1].txt" means that file, where there is one. */
    *matches = 1;
    if (access(pattern, F_OK) == 0)
        return file_set_add(arena, set, pattern, error);
    glob_t found = {.gl_opendir = open_dir,
                    .gl_readdir = next_named_entry,
                    .gl_closedir = close_dir,
                    .gl_stat = stat,
                    .gl_lstat = lstat};
    bool ok = true;
    glob(pattern, GLOB_BRACE | GLOB_TILDE | GLOB_ALTDIRFUNC, NULL, &found);
    for (size_t i = 0; ok && i < found.gl_pathc; i++)
        ok = file_set_add(arena, set, arena_strdup(arena, found.gl_pathv[i]), error);
    *matches = (int)found.gl_pathc;
    globfree(&found);
    return ok;
}

static int compare_names(const void *left, const void *right)
{
    return strcmp(((const struct file_entry *)left)->name,
                  ((const struct file_entry *)right)->name);
}

static bool is_same_file(const char *left, const char *right)
{
    struct stat a, b;
    return stat(left, &a) == 0 && stat(right, &b) == 0 && a.st_dev == b.st_dev &&
           a.st_ino == b.st_ino;
}

bool file_set_remove(struct file_set *set, const char *path)
{
    int count = set->count;
    set->count = 0;
    for (int i = 0; i < count; i++)
        if (!is_same_file(set->items[i].source, path))
            set->items[set->count++] = set->items[i];
    return set->count < count;
}

bool file_set_finish(struct file_set *set, struct error *error)
{
    int kept = 0;
    if (set->count > 0)
        qsort(set->items, (size_t)set->count, sizeof *set->items, compare_names);
    set->size = 0;
    for (int i = 0; i < set->count; i++) {
        const struct file_entry *file = &set->items[i];
        const struct file_entry *last = kept ? &set->items[kept - 1] : NULL;
        if (!last || !text_equal(last->name, file->name)) {
            set->size += file->size;
            set->items[kept++] = *file;
        } else if (!is_same_file(last->source, file->source)) {
            return fail_invalid(error, "both %s and %s would arrive as %s", last->source,
                                file->source, file->name);
        }
    }
    set->count = kept;
    return true;
}

const char *file_names_summary(struct arena *arena, const struct strlist *names)
{
    int more = names->count > MAX_NAMES_SHOWN ? names->count - MAX_NAMES_SHOWN : 0;
    struct strlist few = strlist_slice(names, 0, names->count - more);
    const char *list = text_printable_line(arena, strlist_join(arena, &few, ", "));
    return more ? arena_printf(arena, "%s and %d more", list, more) : list;
}

void file_set_log_hidden(struct arena *arena, const struct file_set *set)
{
    json_t *unnamed = json_object(); /* as a set */
    for (int i = 0; i < set->hidden.count; i++)
        json_object_set_new_nocheck(unnamed, set->hidden.items[i], json_true());
    for (int i = 0; i < set->count; i++) {
        char *name = arena_strdup(arena, set->items[i].name);
        for (char *end = strchr(name, '\0'); end; end = strrchr(name, '/')) {
            *end = '\0';
            json_object_del(unnamed, name);
        }
    }
    struct strlist left = {0};
    for (int i = 0; i < set->hidden.count; i++)
        if (json_object_del(unnamed, set->hidden.items[i]) == 0)
            strlist_add(arena, &left, set->hidden.items[i]);
    json_decref(unnamed);
    if (left.count > 0)
        log_info("hidden files do not travel with the job unless 'files' names them: %s",
                 file_names_summary(arena, &left));
}
