#include "submit/file_set.h"

#include "base/clock.h"
#include "base/files.h"
#include "base/json.h"
#include "base/log.h"
#include "base/text.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_PARCELS = 100000,
    DEEPEST = 40,
    MAX_NAMED = 8,
    NANOSECONDS = 1000 * 1000 * 1000,
};

/* The directories on the way to a file, by which a link that leads back is known. */
struct ancestor {
    const struct ancestor *parent;
    const struct stat *status;
    int depth;
};

struct loading {
    struct arena *arena;
    struct file_set *file_set;
    struct error *error;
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

static bool add_file(const struct loading *loading, const char *path, const char *name,
                     const struct stat *status)
{
    struct file_set *file_set = loading->file_set;
    if (file_set->count == MAX_PARCELS)
        return fail_invalid(loading->error, "more than %d files would travel with the job",
                            MAX_PARCELS);
    if (file_set->count == file_set->capacity) {
        file_set->capacity = file_set->capacity * 2 + 16;
        struct file_entry *items =
            arena_alloc(loading->arena, (size_t)file_set->capacity, sizeof *items);
        file_set->items = file_set->count ? memcpy(items, file_set->items,
                                                   (size_t)file_set->count * sizeof *items)
                                          : items;
    }
    /* A time in the future would make the copy newer than all that the job writes over it. */
    int64_t now = in_nanoseconds(clock_after(CLOCK_REALTIME, 0));
    file_set->items[file_set->count++] = (struct file_entry){
        .source = path,
        .name = name,
        .size = status->st_size,
        .mode = (status->st_mode & ACCESSPERMS) | S_IRUSR | S_IWUSR,
        .modified = clock_earlier(modification_time(status), now),
    };
    return true;
}

static bool leads_back(const struct ancestor *ancestor, const struct stat *status)
{
    for (; ancestor; ancestor = ancestor->parent)
        if (ancestor->status->st_dev == status->st_dev &&
            ancestor->status->st_ino == status->st_ino)
            return true;
    return false;
}

/* Nobody needs to be told that these stay behind. */
static int is_of_interest(const struct dirent *entry)
{
    static const char *const others[] = {".", "..", ".git", "__pycache__", NULL};
    return !text_is_among(entry->d_name, others);
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool add_named(const struct loading *loading, const char *path, const char *name,
                      const struct ancestor *parent)
{
    struct arena *arena = loading->arena;
    struct stat status;
    if (stat(path, &status) < 0 || access(path, R_OK) < 0)
        return fail_invalid(loading->error, "cannot read %s: %s", path, strerror(errno));
    if (S_ISREG(status.st_mode))
        return add_file(loading, path, name, &status);
    if (!S_ISDIR(status.st_mode))
        return parent || fail_invalid(loading->error, "%s is neither a file nor a directory", path);
    struct ancestor self = {parent, &status, parent ? parent->depth + 1 : 1};
    if (leads_back(parent, &status))
        return true;
    if (self.depth > DEEPEST)
        return fail_invalid(loading->error, "%.200s is more than %d directories deep", path,
                            DEEPEST);
    struct dirent **entries = NULL;
    int count = scandir(path, &entries, is_of_interest, alphasort);
    if (count < 0)
        return fail_invalid(loading->error, "cannot read %s: %s", path, strerror(errno));
    bool is_fine = true;
    for (int i = 0; i < count; i++) {
        const char *entry = entries[i]->d_name;
        const char *inner = arena_printf(arena, "%s%s%s", name, *name ? "/" : "", entry);
        if (*entry == '.')
            strlist_add(arena, &loading->file_set->hidden, inner);
        else if (is_fine)
            is_fine = add_named(loading, arena_printf(arena, "%s/%s", path, entry), inner, &self);
        free(entries[i]);
    }
    free((void *)entries);
    return is_fine;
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

bool file_set_name_is_safe(const char *name)
{
    return *name && *name != '/' && !text_ends(name, "/") && !text_equal(name, "..") &&
           !text_starts(name, "../") && !text_ends(name, "/..") && !strstr(name, "/../");
}

bool file_set_add(struct arena *arena, struct file_set *file_set, const char *path,
                  struct error *error)
{
    return add_named(&(struct loading){arena, file_set, error}, path_absolute(arena, path),
                     file_set_name_of(arena, path), NULL);
}

/* Or glob() would let ".*" match "." and "..", and so the whole parent directory. */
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

bool file_set_add_matches(struct arena *arena, struct file_set *file_set, const char *pattern,
                          int *matches, struct error *error)
{
    /* A name such as "a[1].txt" means that file, where there is one. */
    if (access(pattern, F_OK) == 0)
        return *matches = 1, file_set_add(arena, file_set, pattern, error);
    glob_t found = {.gl_opendir = open_dir,
                    .gl_readdir = next_named_entry,
                    .gl_closedir = close_dir,
                    .gl_stat = stat,
                    .gl_lstat = lstat};
    bool is_fine = true;
    glob(pattern, GLOB_BRACE | GLOB_TILDE | GLOB_ALTDIRFUNC, NULL, &found);
    for (size_t i = 0; is_fine && i < found.gl_pathc; i++)
        is_fine = file_set_add(arena, file_set, arena_strdup(arena, found.gl_pathv[i]), error);
    *matches = (int)found.gl_pathc;
    globfree(&found);
    return is_fine;
}

static int by_name(const void *left, const void *right)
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

bool file_set_remove(struct file_set *file_set, const char *path)
{
    int count = file_set->count;
    file_set->count = 0;
    for (int i = 0; i < count; i++)
        if (!is_same_file(file_set->items[i].source, path))
            file_set->items[file_set->count++] = file_set->items[i];
    return file_set->count < count;
}

bool file_set_finish(struct file_set *file_set, struct error *error)
{
    int kept = 0;
    if (file_set->count > 0)
        qsort(file_set->items, (size_t)file_set->count, sizeof *file_set->items, by_name);
    file_set->size = 0;
    for (int i = 0; i < file_set->count; i++) {
        const struct file_entry *parcel = &file_set->items[i];
        const struct file_entry *last = kept ? &file_set->items[kept - 1] : NULL;
        if (!last || !text_equal(last->name, parcel->name)) {
            file_set->size += parcel->size;
            file_set->items[kept++] = *parcel;
        } else if (!is_same_file(last->source, parcel->source)) {
            return fail_invalid(error, "both %s and %s would arrive as %s", last->source,
                                parcel->source, parcel->name);
        }
    }
    file_set->count = kept;
    return true;
}

static const char *first_few(struct arena *arena, const struct strlist *names)
{
    int more = names->count > MAX_NAMED ? names->count - MAX_NAMED : 0;
    struct strlist few = strlist_slice(names, 0, names->count - more);
    const char *list = text_printable_line(arena, strlist_join(arena, &few, ", "));
    return more ? arena_printf(arena, "%s and %d more", list, more) : list;
}

void file_set_tell_of_hidden(struct arena *arena, const struct file_set *file_set)
{
    json_t *unnamed = json_object();
    for (int i = 0; i < file_set->hidden.count; i++)
        json_object_set_new_nocheck(unnamed, file_set->hidden.items[i], json_true());
    for (int i = 0; i < file_set->count; i++) {
        char *name = arena_strdup(arena, file_set->items[i].name);
        for (char *end = strchr(name, '\0'); end; end = strrchr(name, '/')) {
            *end = '\0';
            json_object_del(unnamed, name);
        }
    }
    struct strlist left = {0};
    for (int i = 0; i < file_set->hidden.count; i++)
        if (json_object_del(unnamed, file_set->hidden.items[i]) == 0)
            strlist_add(arena, &left, file_set->hidden.items[i]);
    json_decref(unnamed);
    if (left.count > 0)
        log_info("hidden files do not travel with the job unless 'files' names them: %s",
                 first_few(arena, &left));
}

static bool have_same_contents(const char *left, const char *right)
{
    FILE *a = fopen(left, "re"), *b = fopen(right, "re");
    char ours[BUFSIZ], theirs[BUFSIZ];
    bool is_same = a && b;
    while (is_same && !feof(a)) {
        size_t length = fread(ours, 1, sizeof ours, a);
        is_same = fread(theirs, 1, sizeof theirs, b) == length && !ferror(a) && !ferror(b) &&
                  memcmp(ours, theirs, length) == 0;
    }
    if (a)
        fclose(a);
    if (b)
        fclose(b);
    return is_same;
}

bool file_set_install(struct arena *arena, const char *draft, const char *path, int64_t modified,
                      struct strlist *newer)
{
    struct stat ours, theirs;
    modification_time_set(draft, modified);
    if (stat(draft, &ours) < 0)
        return false;
    bool is_kept = false;
    if (stat(path, &theirs) == 0 && S_ISREG(theirs.st_mode) &&
        modification_time(&theirs) >= modified) {
        if (ours.st_size == theirs.st_size && have_same_contents(draft, path)) {
            is_kept = (ours.st_mode & S_IXUSR) == (theirs.st_mode & S_IXUSR);
        } else if (modification_time(&theirs) > modified) {
            is_kept = true;
            strlist_add(arena, newer, path);
        }
    }
    return (is_kept ? unlink(draft) : rename(draft, path)) == 0;
}

const char *file_set_describe_newer(struct arena *arena, const struct strlist *newer)
{
    if (newer->count == 0)
        return NULL;
    return arena_printf(arena,
                        "the job's directory has newer files than those sent, and keeps them: %s; "
                        "to replace one, touch your copy and submit again",
                        first_few(arena, newer));
}
