#include "supervise/standby/shim.h"

#include "base/buffer.h"
#include "base/files.h"
#include "base/json.h"
#include "base/text.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    /* The script could write to the socket too, and without end. */
    MAX_READS_PER_CALL = 64
};

static const char *temp_path(struct arena *arena, const struct job_spec *spec, const char *name)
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

static bool is_complete(const char *path, const char *text)
{
    struct stat status;
    return stat(path, &status) == 0 && (size_t)status.st_size == strlen(text);
}

bool shim_write(const struct job_spec *spec, const char *name, const struct shim_file *files)
{
    struct arena arena = {0};
    bool ok = is_own_dir(spec->temp_dir);
    for (const struct shim_file *file = files; ok && file->path; file++) {
        const char *path = arena_printf(&arena, "%s/%s/%s", spec->temp_dir, name, file->path);
        const char *dir = arena_strndup(&arena, path, (size_t)(strrchr(path, '/') - path));
        if (is_complete(path, file->text))
            continue;
        if (!dir_make(dir, 0700) || !file_write(path, file->text, true, 0600))
            ok = false;
    }
    int reason = errno;
    arena_free(&arena);
    errno = reason;
    return ok;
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
    for (char *comma = lines; (comma = strchr(comma, ','));)
        *comma = '\n';
    file_replace(temp_path(&arena, spec, "hints"), lines, strlen(lines), 0600, FILE_UNSYNCED);
    arena_free(&arena);
}

static struct env add_shim_variables(struct arena *arena, const struct job_spec *spec,
                                     const struct env *env, int local_rank, const int fds[2])
{
    const char *own = env_get(env, "PYTHONPATH");
    const char *dir = temp_path(arena, spec, "standby");
    struct env added = {.arena = arena};
    json_t *settings = json_pack(
        "{ss si si so so so so sb so? si}", "role", fds[1] < 0 ? "worker" : "standby", "socket",
        fds[0], "variables", fds[1], "pythonpath", json_text(own), "import_log",
        json_text(shim_path(arena, spec, SHIM_IMPORT_LOG, local_rank)), "modules",
        json_text(shim_path(arena, spec, SHIM_MODULE_LIST, local_rank)), "hints",
        json_text(temp_path(arena, spec, "hints")), "cuda", spec->standby.with_cuda, "script",
        json_string(spec->command.script), "restart_args", spec->command.restart_args.count);
    env_set(&added, "LONGBOAT_STANDBY", json_finish(settings, arena));
    env_set(&added, "PYTHONPATH", own && *own ? arena_printf(arena, "%s:%s", dir, own) : dir);
    return env_layer(arena, env, &added);
}

static void handle_line(struct shim *shim, const struct text_line *line)
{
    static const char *const words[] = {[SHIM_BUSY] = "busy",
                                        [SHIM_READY] = "ready",
                                        [SHIM_UNFIT] = "unfit",
                                        [SHIM_WARM] = "warm",
                                        [SHIM_COLD] = "cold"};
    char copy[MAX_SHIM_LINE_LENGTH], *text = copy;
    snprintf(copy, sizeof copy, "%.*s", (int)line->length, line->text);
    const char *word = strsep(&text, " ");
    enum shim_message message = SHIM_UNKNOWN;
    for (size_t i = SHIM_BUSY; i < COUNT_OF(words); i++)
        if (text_equal(word, words[i]))
            message = (enum shim_message)i;
    shim->on_message(shim->context, message, text ? text : "");
}

void shim_receive(struct shim *shim)
{
    for (int reads = 0; shim->watcher && reads < MAX_READS_PER_CALL; reads++) {
        char chunk[MAX_SHIM_LINE_LENGTH];
        ssize_t length = read(shim->socket, chunk, sizeof chunk);
        if (length < 0 && errno == EAGAIN)
            return;
        if (length <= 0) {
            shim_disconnect(shim);
            return;
        }
        line_splitter_feed(&shim->lines, chunk, (size_t)length);
        for (struct text_line line; line_splitter_next(&shim->lines, &line);)
            if (!line.is_partial)
                handle_line(shim, &line);
    }
}

static void on_readable(void *shim)
{
    shim_receive(shim);
}

/* A standby gets two lists, each ended by an empty entry: as it starts, and to take over with. */
static bool append_variables(const struct shim *shim, const struct env *env)
{
    struct buffer text = {0};
    for (int i = 0; i < env->entries.count; i++)
        buffer_append(&text, env->entries.items[i], strlen(env->entries.items[i]) + 1);
    buffer_append(&text, "", 1);
    bool ok = write_all(shim->variables_fd, text.data, text.length) == text.length;
    buffer_free(&text);
    return ok;
}

bool shim_start(struct shim *shim, const struct supervisor_state *supervisor,
                const struct worker_plan *plan, const struct env *env, enum shim_role role)
{
    /* In a long job, a cleaner of old files may have come by. A standby without the shim would run
     * the script at once. */
    if (!shim_install(supervisor->spec) && role == SHIM_STANDBY)
        return false;
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return false;
    struct arena arena = {0};
    /* If this worker is slow to begin its own import log, no standby may follow the last one's. */
    if (role == SHIM_WORKER)
        unlink(shim_path(&arena, supervisor->spec, SHIM_IMPORT_LOG, plan->local_rank));
    shim->lines = (struct line_splitter){.max_length = MAX_SHIM_LINE_LENGTH};
    shim->socket = ends[0];
    shim->watcher = io_watcher_new(supervisor->loop, ends[0], UV_READABLE, on_readable, shim);
    /* In memory, since variables hold secrets and may be more than a socket takes at once. */
    shim->variables_fd = role == SHIM_STANDBY ? memfd_create("variables", MFD_CLOEXEC) : -1;
    shim->process.pid = -1;
    const int fds[] = {ends[1], shim->variables_fd};
    struct env variables = add_shim_variables(&arena, supervisor->spec, env, plan->local_rank, fds);
    if (role == SHIM_WORKER || append_variables(shim, env))
        shim->process =
            spawn_worker(supervisor, plan, &variables, fds, role == SHIM_STANDBY ? 2 : 1);
    int reason = errno;
    close(ends[1]);
    arena_free(&arena);
    if (shim->process.pid > 0)
        return true;
    shim->process.pid = 0;
    shim_disconnect(shim);
    errno = reason;
    return false;
}

bool shim_take_over(struct shim *shim, const struct env *env)
{
    if (!shim->watcher || !append_variables(shim, env))
        return false;
    return send(shim->socket, "\n", 1, MSG_NOSIGNAL) == 1;
}

void shim_disconnect(struct shim *shim)
{
    if (!shim->watcher)
        return;
    io_watcher_free(shim->watcher);
    shim->watcher = NULL;
    close(shim->socket);
    if (shim->variables_fd >= 0)
        close(shim->variables_fd);
    line_splitter_free(&shim->lines);
}
