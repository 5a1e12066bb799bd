#include "submit/ssh/libraries.h"

#include "base/text.h"
#include "submit/node.h"
#include "submit/ssh/layout.h"

#include <dlfcn.h>
#include <glob.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>

#define GLIBC_VERSION "GLIBC_2."

static const struct link_map *map_of(void *handle)
{
    struct link_map *map = NULL;
    return handle && dlinfo(handle, RTLD_DI_LINKMAP, &map) == 0 ? map : NULL;
}

static const struct link_map *load(const char *path)
{
    return map_of(dlopen(path, RTLD_LAZY | RTLD_LOCAL));
}

static const char *as_pattern(struct arena *arena, const char *path, size_t length)
{
    char *pattern = arena_alloc(arena, 2 * length + 1, 1), *to = pattern;
    for (size_t i = 0; i < length; i++) {
        if (strchr("*?[\\", path[i]))
            *to++ = '\\';
        *to++ = path[i];
    }
    return pattern;
}

static const struct link_map *load_match(const char *pattern)
{
    glob_t found = {0};
    const struct link_map *map = NULL;
    if (glob(pattern, 0, NULL, &found) == 0)
        for (size_t i = 0; !map && i < found.gl_pathc; i++)
            map = load(found.gl_pathv[i]);
    globfree(&found);
    return map;
}

static const struct link_map *load_own(struct arena *arena)
{
    /* A build directory or `python -m longboat`; pip's command; `make install`. */
    static const char *const places[] = {
        LIBRARY_NAME,
        "../lib*/python3*/*-packages/longboat/" LIBRARY_NAME,
        "../lib*/" LIBRARY_SONAME,
        "../lib/*/" LIBRARY_SONAME,
    };
    const char *chosen = getenv("LONGBOAT_LIBRARY"), *program = own_program_path(arena);
    const char *slash = strrchr(program, '/');
    const struct link_map *map = text_is_blank(chosen) ? NULL : load(chosen);
    for (size_t i = 0; !map && slash && i < COUNT_OF(places); i++)
        map = load_match(arena_printf(
            arena, "%s/%s", as_pattern(arena, program, (size_t)(slash - program)), places[i]));
    return map ? map : load(LIBRARY_SONAME);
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

static void note_glibc(struct libraries *libraries, const struct link_map *map)
{
    const char *text = strings_of(map), *end = text + dynamic_entry(map, DT_STRSZ);
    for (; text < end; text += strlen(text) + 1) {
        long minor =
            text_starts(text, GLIBC_VERSION) ? strtol(text + strlen(GLIBC_VERSION), NULL, 10) : 0;
        if (minor > libraries->glibc)
            libraries->glibc = (int)minor;
    }
}

/* These belong to each host's own libc. */
static bool is_of_libc(const char *name)
{
    static const char *const parts[] = {"libc.", "libm.", "libdl.",   "libpthread.", "librt.",
                                        "ld-",   "ld64.", "libutil.", "libresolv.",  NULL};
    return text_starts_any(name, parts);
}

static void note_needs(struct arena *arena, struct libraries *libraries, const struct link_map *map)
{
    note_glibc(libraries, map);
    for (const ElfW(Dyn) *entry = map->l_ld; entry->d_tag != DT_NULL; entry++) {
        const char *name = entry->d_tag == DT_NEEDED ? strings_of(map) + entry->d_un.d_val : NULL;
        if (!name || is_of_libc(name) || strchr(name, '/') ||
            strlist_find(&libraries->names, name) >= 0)
            continue;
        const struct link_map *needed = map_of(dlopen(name, RTLD_LAZY | RTLD_NOLOAD));
        if (!needed)
            continue;
        strlist_add(arena, &libraries->names, name);
        strlist_add(arena, &libraries->paths, needed->l_name);
        note_glibc(libraries, needed);
    }
}

struct libraries libraries_find(struct arena *arena)
{
    struct libraries libraries = {0};
    const struct link_map *program = load(NULL), *own = load_own(arena);
    if (program && program->l_ld)
        note_glibc(&libraries, program);
    if (own) {
        libraries.own = own->l_name;
        note_needs(arena, &libraries, own);
    }
    return libraries;
}
