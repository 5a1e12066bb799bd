#include "submit/ssh/release.h"

#include "base/log.h"
#include "base/text.h"
#include "submit/ssh/package_files.h"
#include "submit/ssh/protocol.h"

#include <dlfcn.h>
#include <errno.h>
#include <glob.h>
#include <link.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define GLIBC_VERSION "GLIBC_2."

enum {
    NAME_DIGITS = 16
};

/* The dynamic loader finds the libraries, and their dynamic sections show what they need. */
static const struct link_map *map_of(void *handle)
{
    struct link_map *map = NULL;
    return handle && dlinfo(handle, RTLD_DI_LINKMAP, &map) == 0 ? map : NULL;
}

static const struct link_map *open_library(const char *path)
{
    return map_of(dlopen(path, RTLD_LAZY | RTLD_LOCAL));
}

static const char *glob_escape(struct arena *arena, const char *path, size_t length)
{
    char *pattern = arena_alloc(arena, 2 * length + 1, 1), *to = pattern;
    for (size_t i = 0; i < length; i++) {
        if (strchr("*?[\\", path[i]))
            *to++ = '\\';
        *to++ = path[i];
    }
    return pattern;
}

static const struct link_map *open_match(const char *pattern)
{
    glob_t found = {0};
    const struct link_map *map = NULL;
    if (glob(pattern, 0, NULL, &found) == 0)
        for (size_t i = 0; !map && i < found.gl_pathc; i++)
            map = open_library(found.gl_pathv[i]);
    globfree(&found);
    return map;
}

static const struct link_map *open_liblongboat(struct arena *arena)
{
    /* A build directory or `python -m longboat`; pip's command; `make install`. */
    static const char *const patterns[] = {
        LIBRARY_NAME,
        "../lib*/python3*/*-packages/longboat/" LIBRARY_NAME,
        "../lib*/" LIBRARY_SONAME,
        "../lib/*/" LIBRARY_SONAME,
    };
    const char *chosen = getenv("LONGBOAT_LIBRARY"), *program = own_program_path(arena);
    const char *slash = strrchr(program, '/');
    const struct link_map *map = text_is_blank(chosen) ? NULL : open_library(chosen);
    for (size_t i = 0; !map && slash && i < COUNT_OF(patterns); i++)
        map = open_match(arena_printf(
            arena, "%s/%s", glob_escape(arena, program, (size_t)(slash - program)), patterns[i]));
    return map ? map : open_library(LIBRARY_SONAME);
}

static uintptr_t dynamic_entry(const struct link_map *map, int tag)
{
    const ElfW(Dyn) *entry = map->l_ld;
    while (entry->d_tag != DT_NULL && entry->d_tag != tag)
        entry++;
    return entry->d_un.d_val;
}

/* glibc relocates the table's address on most machines, and musl never does. */
static const char *strings_of(const struct link_map *map)
{
    uintptr_t address = dynamic_entry(map, DT_STRTAB);
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    return (const char *)(address < map->l_addr ? address + map->l_addr : address);
}

static void require_glibc_of(struct release *release, const struct link_map *map)
{
    const char *text = strings_of(map), *end = text + dynamic_entry(map, DT_STRSZ);
    for (; text < end; text += strlen(text) + 1) {
        long minor =
            text_starts(text, GLIBC_VERSION) ? strtol(text + strlen(GLIBC_VERSION), NULL, 10) : 0;
        if (minor > release->glibc)
            release->glibc = (int)minor;
    }
}

static bool add_file(struct arena *arena, struct file_set *files, const char *path,
                     const char *name, struct error *error)
{
    FILE *file = fopen(path, "re");
    struct stat status;
    bool ok = file && fstat(fileno(file), &status) == 0;
    if (ok) {
        char *bytes = arena_alloc(arena, (size_t)status.st_size + 1, 1);
        ok = fread(bytes, 1, (size_t)status.st_size, file) == (size_t)status.st_size;
        file_set_add_bytes(arena, files, name, bytes, (size_t)status.st_size);
    }
    if (!ok)
        error_set(error, ERROR_FAILED, "cannot read %s for the hosts: %s", path, strerror(errno));
    if (file)
        fclose(file);
    return ok;
}

static bool add_libraries(struct arena *arena, struct release *release, struct error *error)
{
    /* These belong to each host's own libc. */
    static const char *const of_libc[] = {"libc.", "libm.", "libdl.",   "libpthread.", "librt.",
                                          "ld-",   "ld64.", "libutil.", "libresolv.",  NULL};
    const struct link_map *own = open_liblongboat(arena);
    if (!own) {
        log_warning("liblongboat was not found, so workers on the hosts will have no parameter "
                    "server or heartbeats; LONGBOAT_LIBRARY can name it");
        return true;
    }
    require_glibc_of(release, own);
    for (const ElfW(Dyn) *entry = own->l_ld; entry->d_tag != DT_NULL; entry++) {
        const char *name = entry->d_tag == DT_NEEDED ? strings_of(own) + entry->d_un.d_val : NULL;
        if (!name || text_starts_any(name, of_libc) || strchr(name, '/'))
            continue;
        const struct link_map *needed = map_of(dlopen(name, RTLD_LAZY | RTLD_NOLOAD));
        if (!needed)
            continue;
        require_glibc_of(release, needed);
        if (!add_file(arena, &release->others, needed->l_name,
                      arena_printf(arena, RELEASE_LIBRARIES "/%s", name), error))
            return false;
    }
    return add_file(arena, &release->others, own->l_name, RELEASE_PACKAGE "/" LIBRARY_NAME, error);
}

static const char *make_name(struct arena *arena, const struct release *release)
{
    crypto_generichash_state state;
    unsigned char digest[crypto_generichash_BYTES_MIN];
    char digits[2 * sizeof digest + 1];
    crypto_generichash_init(&state, NULL, 0, sizeof digest);
    for (int i = -1; i < release->others.count; i++) {
        const struct file_entry *file = i < 0 ? &release->program : &release->others.items[i];
        crypto_generichash_update(&state, (const unsigned char *)file->name,
                                  strlen(file->name) + 1);
        crypto_generichash_update(&state, (const unsigned char *)file->bytes, (size_t)file->size);
    }
    crypto_generichash_final(&state, digest, sizeof digest);
    return arena_printf(arena, LONGBOAT_VERSION "-%.*s", NAME_DIGITS,
                        sodium_bin2hex(digits, sizeof digits, digest, sizeof digest));
}

bool release_load(struct arena *arena, struct release *release, struct error *error)
{
    struct file_set program = {0};
    const struct link_map *own = open_library(NULL);
    *release = (struct release){0};
    if (own && own->l_ld)
        require_glibc_of(release, own);
    for (const struct package_file *file = package_files; file->path; file++)
        file_set_add_bytes(arena, &release->others,
                           arena_printf(arena, RELEASE_PACKAGE "/%s", file->path), file->text,
                           strlen(file->text));
    if (!add_file(arena, &program, "/proc/self/exe", RELEASE_PROGRAM, error) ||
        !add_libraries(arena, release, error))
        return false;
    release->program = program.items[0];
    release->size = program.size + release->others.size;
    release->name = make_name(arena, release);
    return true;
}
