#include "submit/paddlerec/package.h"

#include "base/subprocess.h"
#include "base/text.h"
#include "submit/interrupts.h"
#include "submit/paddlerec/program.h"

#include <string.h>
#include <unistd.h>

#define PREFIX "paddlerec."
/* For Python 2 as well. Importing the package's top does not import Paddle. */
#define PROBE "import os, paddlerec; print(os.path.abspath(list(paddlerec.__path__)[0]))"

enum {
    PROBE_TIMEOUT = 60000
};

const char *package_base(struct arena *arena, const char *python, const struct strlist *options)
{
    struct job_spec spec = {.arena = arena, .inherited = env_from(arena, environ)};
    const char *base = env_get_or(&spec.inherited, "PACKAGE_BASE", NULL);
    if (base)
        return base;
    if (python)
        env_set(&spec.inherited, "PYTHON_EXEC", python);
    struct strlist probe = {(const char *[]){"python", "-c", PROBE, NULL}, .count = 3};
    struct subprocess_result result;
    struct error error;
    if (!program_resolve(&spec, options, &probe, &error))
        return NULL;
    struct subprocess_options call = {
        .argv = spec.command.argv.items, .timeout = PROBE_TIMEOUT, .cancel_fd = interrupts_fd()};
    if (!subprocess_check(arena, call, &result, &error))
        return NULL;
    /* A sitecustomize may have printed something first. */
    struct strlist lines =
        strlist_split(arena, text_trim(arena_strdup(arena, result.output)), '\n');
    return lines.count > 0 ? lines.items[lines.count - 1] : NULL;
}

bool package_names(const char *name)
{
    return text_starts(name, PREFIX) && access(name, F_OK) < 0;
}

const char *package_dir(struct arena *arena, const char *base, const char *name)
{
    char *below = arena_strdup(arena, name + strlen(PREFIX));
    for (char *dot = below; (dot = strchr(dot, '.'));)
        *dot = '/';
    return arena_printf(arena, "%s/%s", base, below);
}
