#include "job/command.h"

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    MAX_SHEBANG_BYTES = 256
};

static int why_not_executable(const char *path)
{
    struct stat status;
    if (stat(path, &status) < 0)
        return errno == ENOTDIR ? ENOENT : errno;
    if (S_ISDIR(status.st_mode))
        return EISDIR;
    return access(path, X_OK) == 0 ? 0 : errno;
}

/* Searches as a shell does. Returns 0 or an error number. */
static int find_program(const struct job_spec *spec, const char *name, const char **path)
{
    *path = name;
    if (strchr(name, '/') || !*name)
        return why_not_executable(name);
    int reason = ENOENT;
    for (const char *dir = env_get_or(&spec->inherited, "PATH", "/usr/bin:/bin");; dir++) {
        int length = (int)strcspn(dir, ":");
        const char *candidate = length ? arena_printf(spec->arena, "%.*s/%s", length, dir, name)
                                       : arena_printf(spec->arena, "./%s", name);
        int problem = why_not_executable(candidate);
        if (problem == 0) {
            *path = candidate;
            return 0;
        }
        if (problem == EACCES && access(candidate, F_OK) == 0)
            reason = EACCES;
        dir += length;
        if (!*dir)
            return reason;
    }
}

const char *command_find(const struct job_spec *spec, const char *name)
{
    const char *path;
    return find_program(spec, name, &path) == 0 ? path : NULL;
}

static const char *exec_error_text(const char *program, int reason)
{
    bool exists = access(program, F_OK) == 0;
    if (reason == ENOENT && exists && !strchr(program, '/'))
        return "it is not on PATH; put ./ before the name of a file in this directory";
    if (reason == ENOENT && exists)
        return "the interpreter in its #! line is missing, or that line ends with CRLF";
    if (reason == ENOENT)
        return strchr(program, '/') ? "there is no such file" : "it is not on PATH";
    if (reason == EACCES)
        return "permission denied; make it executable with chmod +x";
    if (reason == ENOEXEC)
        return "it is not a program for this machine; a script needs a #! line";
    return strerror(reason);
}

void command_exec_error(const char *program, int reason, struct error *error)
{
    enum error_kind kind = reason == ENOENT ? ERROR_NOT_FOUND : ERROR_CANNOT_EXECUTE;
    if (reason == EAGAIN || reason == ENOMEM || reason == EMFILE || reason == ENFILE)
        kind = ERROR_FAILED;
    error_set(error, kind, "cannot run '%s': %s", program, exec_error_text(program, reason));
}

/* A dry run may be made on a machine that lacks the job's files. */
static bool tolerated_in_dry_run(const struct job_spec *spec, const struct error *error)
{
    if (spec->dry_run)
        log_warning("%s", error->message);
    return spec->dry_run;
}

static bool exists_in(struct arena *arena, const char *dir, const char *name)
{
    return access(arena_printf(arena, "%s/%s", dir, name), F_OK) == 0;
}

static const char *python_beside(struct arena *arena, const char *program)
{
    const char *slash = strrchr(program, '/');
    if (!slash)
        return NULL;
    const char *dir = arena_strndup(arena, program, (size_t)(slash - program));
    if (!exists_in(arena, dir, "../pyvenv.cfg") && !exists_in(arena, dir, "../conda-meta"))
        return NULL;
    const char *name = exists_in(arena, dir, "python") ? "python" : "python3";
    return exists_in(arena, dir, name) ? arena_printf(arena, "%s/%s", dir, name) : NULL;
}

const char *python_beside_program(struct arena *arena)
{
    /* A link named torchrun stands for that of its own environment, wherever it leads. */
    const char *called = (const char *)getauxval(AT_EXECFN); /* NOLINT(performance-no-int-to-ptr) */
    const char *python = called && !text_equal(basename(called), "longboat")
                             ? python_beside(arena, path_absolute(arena, called))
                             : NULL;
    char real[PATH_MAX] = "";
    if (python || readlink("/proc/self/exe", real, sizeof real - 1) <= 0)
        return python;
    return python_beside(arena, real);
}

const char *command_python(const struct job_spec *spec, const struct options *options)
{
    const char *python = option(options, "python")->text;
    if (!python)
        python = env_get_or(&spec->inherited, "PYTHON_EXEC",
                            env_get_or(&spec->inherited, CALLING_PYTHON, NULL));
    if (!python)
        python = python_beside_program(spec->arena);
    return python ? python : "python3";
}

static void add_operands(struct job_spec *spec, const struct options *options)
{
    spec->command.script = options->operands.items[0];
    strlist_extend(spec->arena, &spec->command.argv, &options->operands);
    env_unset(&spec->inherited, CALLING_PYTHON);
}

bool command_with_python(struct job_spec *spec, const struct options *options,
                         const char *const *flags, struct error *error)
{
    struct worker_command *command = &spec->command;
    const char *python = command_python(spec, options);
    int reason = find_program(spec, python, &command->path);
    if (reason) {
        command_exec_error(python, reason, error);
        const char *problem = arena_strdup(spec->arena, error->message);
        error_set(error, error->kind, "%s; name a Python interpreter with --python", problem);
        if (!tolerated_in_dry_run(spec, error))
            return false;
    }
    strlist_add(spec->arena, &command->argv, command->path);
    command->is_python = true;
    bool is_module = false;
    for (; *flags; flags++) {
        strlist_add(spec->arena, &command->argv, *flags);
        is_module = text_equal(*flags, "-m");
    }
    add_operands(spec, options);
    const char *script = command->script;
    if (is_module || *script == '-' || access(script, R_OK) == 0)
        return true;
    error_set(error, ERROR_INVALID, "cannot read the script '%s': %s", script, strerror(errno));
    return tolerated_in_dry_run(spec, error);
}

/* `words` follow the interpreter's name. Its -E, -I and -S keep a standby's shim from loading. */
static bool isolates_python(const char *const *words)
{
    for (; words && *words && **words == '-' && !text_equal(*words, "-m") &&
           !text_equal(*words, "-c");
         words++)
        if (strcspn(*words, "EIS") < strcspn(*words, "WX"))
            return true;
    return false;
}

const char *command_shebang(struct arena *arena, const char *path)
{
    char line[MAX_SHEBANG_BYTES];
    FILE *file = fopen(path, "re");
    bool has_shebang = file && fgets(line, sizeof line, file) && text_starts(line, "#!");
    if (file)
        fclose(file);
    return has_shebang ? arena_strdup(arena, text_trim(line + 2)) : "";
}

/* The interpreter itself, or a script whose #! line names it. */
static bool runs_python(const struct job_spec *spec)
{
    const struct worker_command *command = &spec->command;
    if (text_starts(basename(command->path), "python"))
        return !isolates_python(command->argv.items + 1);
    struct strlist words =
        strlist_split(spec->arena, command_shebang(spec->arena, command->path), ' ');
    for (int i = 0; i < words.count; i++)
        if (text_starts(basename(words.items[i]), "python"))
            return !isolates_python(words.items + i + 1);
    return false;
}

bool command_direct(struct job_spec *spec, const struct options *options, struct error *error)
{
    add_operands(spec, options);
    int reason = find_program(spec, spec->command.script, &spec->command.path);
    if (reason) {
        command_exec_error(spec->command.script, reason, error);
        return tolerated_in_dry_run(spec, error);
    }
    spec->command.is_python = spec->standby.enabled && runs_python(spec);
    return true;
}
