#include "supervise/standby/shim.h"

#include "base/buffer.h"
#include "base/files.h"
#include "base/json.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    /* Of what one call takes in, since the script could write to the line too. */
    MAX_READS = 64
};

static const char *in_dir(struct arena *arena, const struct job_spec *spec, const char *name)
{
    return arena_printf(arena, "%s/%s", spec->temp_dir, name);
}

/* If it has been removed, somebody else may have made one of that name. */
static bool is_own_dir(const char *path)
{
    struct stat status;
    if (lstat(path, &status) < 0)
        return false;
    errno = EACCES;
    return S_ISDIR(status.st_mode) && status.st_uid == geteuid();
}

static bool is_whole(const char *path, const char *text)
{
    struct stat status;
    return stat(path, &status) == 0 && (size_t)status.st_size == strlen(text);
}

bool shim_write(const struct job_spec *spec, const char *name, const struct shim_file *files)
{
    struct arena arena = {0};
    bool written = is_own_dir(spec->temp_dir);
    for (const struct shim_file *file = files; written && file->path; file++) {
        const char *path = arena_printf(&arena, "%s/%s/%s", spec->temp_dir, name, file->path);
        const char *dir = arena_strndup(&arena, path, (size_t)(strrchr(path, '/') - path));
        written = is_whole(path, file->text) ||
                  (dir_make(dir, 0700) && file_write(path, file->text, true, 0600));
    }
    int reason = errno;
    arena_free(&arena);
    errno = reason;
    return written;
}

bool shim_install(const struct job_spec *spec)
{
    return shim_write(spec, "standby", shim_files);
}

const char *shim_path(struct arena *arena, const struct job_spec *spec, const char *name,
                      int local_rank)
{
    return arena_printf(arena, "%s/%s.%d", spec->temp_dir, name, local_rank);
}

void shim_write_hints(const struct job_spec *spec, const char *modules)
{
    struct arena arena = {0};
    char *lines = arena_printf(&arena, "%s\n", modules);
    const char *draft = in_dir(&arena, spec, "hints.new");
    for (char *comma = lines; (comma = strchr(comma, ','));)
        *comma = '\n';
    if (file_write(draft, lines, true, 0600))
        rename(draft, in_dir(&arena, spec, "hints"));
    arena_free(&arena);
}

static struct env with_shim(struct arena *arena, const struct job_spec *spec, const struct env *env,
                            int local_rank, const int fds[2])
{
    const char *own = env_get(env, "PYTHONPATH");
    const char *dir = in_dir(arena, spec, "standby");
    struct env added = {.arena = arena};
    json_t *orders =
        json_pack("{ss si si so so so so sb so?}", "role", fds[1] < 0 ? "worker" : "standby",
                  "socket", fds[0], "memory", fds[1], "pythonpath", json_text(own), "recipe",
                  json_text(shim_path(arena, spec, "recipe", local_rank)), "modules",
                  json_text(shim_path(arena, spec, "modules", local_rank)), "hints",
                  json_text(in_dir(arena, spec, "hints")), "cuda", spec->standby.with_cuda,
                  "script", json_string(spec->command.script));
    env_set(&added, "LONGBOAT_STANDBY", json_finish(orders, arena));
    env_set(&added, "PYTHONPATH", own && *own ? arena_printf(arena, "%s:%s", dir, own) : dir);
    return env_layer(arena, env, &added);
}

static void hear_lines(struct shim *shim)
{
    for (char *end; (end = memchr(shim->heard, '\n', shim->length));) {
        char line[MAX_SHIM_LINE];
        size_t length = (size_t)(end - shim->heard);
        memcpy(line, shim->heard, length);
        line[length] = '\0';
        memmove(shim->heard, end + 1, shim->length -= length + 1);
        char *rest = line;
        const char *word = strsep(&rest, " ");
        shim->hear(shim->context, word, rest ? rest : "");
    }
    if (shim->length == sizeof shim->heard)
        shim->length = 0;
}

void shim_listen(struct shim *shim)
{
    for (int reads = 0; shim->watch && reads < MAX_READS; reads++) {
        ssize_t length =
            read(shim->socket, shim->heard + shim->length, sizeof shim->heard - shim->length);
        if (length < 0 && errno == EAGAIN)
            return;
        if (length <= 0) {
            shim_hang_up(shim);
            return;
        }
        shim->length += (size_t)length;
        hear_lines(shim);
    }
}

static void on_readable(void *shim)
{
    shim_listen(shim);
}

/* A standby gets two lists, each ended by an empty entry: as it starts, and to take over with. */
static bool append_variables(const struct shim *shim, const struct env *env)
{
    struct buffer text = {0};
    for (int i = 0; i < env->entries.count; i++)
        buffer_append(&text, env->entries.items[i], strlen(env->entries.items[i]) + 1);
    buffer_append(&text, "", 1);
    bool written = write_all(shim->variables, text.data, text.length) == text.length;
    buffer_free(&text);
    return written;
}

static void close_variables(struct shim *shim)
{
    if (shim->variables >= 0)
        close(shim->variables);
    shim->variables = -1;
}

bool shim_start(struct shim *shim, const struct supervisor_state *context,
                const struct worker_plan *plan, const struct env *env, enum shim_role role)
{
    /* In a long job, a cleaner of old files may have come by. A standby without the shim would run
     * the script at once. */
    if (!shim_install(context->spec) && role == SHIM_STANDBY)
        return false;
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return false;
    struct arena arena = {0};
    /* If this worker is slow to begin its own recipe, no standby may follow the last one's. */
    if (role == SHIM_WORKER)
        unlink(shim_path(&arena, context->spec, "recipe", plan->local_rank));
    shim->length = 0;
    shim->socket = ends[0];
    shim->watch = io_watcher_new(context->loop, ends[0], UV_READABLE, on_readable, shim);
    /* In memory, since variables hold secrets and may be more than a socket takes at once. */
    shim->variables = role == SHIM_STANDBY ? memfd_create("variables", MFD_CLOEXEC) : -1;
    shim->process.pid = -1;
    const int fds[] = {ends[1], shim->variables};
    struct env variables = with_shim(&arena, context->spec, env, plan->local_rank, fds);
    if (role == SHIM_WORKER || append_variables(shim, env))
        shim->process = give_birth(context, plan, &variables, fds, role == SHIM_STANDBY ? 2 : 1);
    int reason = errno;
    close(ends[1]);
    arena_free(&arena);
    if (shim->process.pid > 0)
        return true;
    shim->process.pid = 0;
    shim_hang_up(shim);
    errno = reason;
    return false;
}

bool shim_take_over(struct shim *shim, const struct env *env)
{
    return shim->watch && append_variables(shim, env) &&
           send(shim->socket, "\n", 1, MSG_NOSIGNAL) == 1;
}

void shim_hang_up(struct shim *shim)
{
    if (!shim->watch)
        return;
    io_watcher_free(shim->watch);
    shim->watch = NULL;
    close(shim->socket);
    close_variables(shim);
}
