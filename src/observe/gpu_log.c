#include "observe/gpu_log.h"

#include "base/text.h"
#include "base/thread.h"
#include "job/nvml.h"
#include "observe/logfile.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    SAMPLE_INTERVAL = 5000,
    /* A failing GPU can hang any call to its driver, so the thread is not waited for long. */
    STOP_TIMEOUT = 200,
};

struct gpu_log {
    struct arena arena;
    struct strlist labels;
    /* The thread may outlive the file queue, so it writes to a pipe, which the loop relays. */
    int fd, relayed_fd;
    struct io_watcher *watch;
    struct logfile *file;
    struct thread thread;
};

static void write_identities(const struct gpu_log *log, const struct nvml *nvml)
{
    dprintf(log->fd, "index,uuid,driver_version,name\n");
    for (int i = 0; i < log->labels.count; i++) {
        struct nvml_gpu *gpu = nvml_find(nvml, log->labels.items[i]);
        if (!gpu)
            continue;
        struct gpu_identity identity = nvml_identify(nvml, gpu);
        dprintf(log->fd, "%u,%s,%s,%s\n", identity.index, identity.uuid, identity.driver,
                identity.name);
    }
    dprintf(log->fd, "\nindex,utilization_gpu,memory_total,memory_used,memory_free,timestamp\n");
}

static void write_samples(const struct gpu_log *log, const struct nvml *nvml)
{
    time_t now = time(NULL);
    char stamp[32];
    strftime(stamp, sizeof stamp, "%Y/%m/%d %H:%M:%S", localtime_r(&now, &(struct tm){0}));
    for (int i = 0; i < log->labels.count; i++) {
        struct nvml_gpu *gpu = nvml_find(nvml, log->labels.items[i]);
        struct gpu_usage usage;
        if (gpu && nvml_sample(nvml, gpu, &usage))
            dprintf(log->fd, "%u,%u,%llu,%llu,%llu,%s\n", nvml_identify(nvml, gpu).index,
                    usage.busy_percent, usage.total_mib, usage.used_mib, usage.free_mib, stamp);
    }
}

static void *sample_until_stopped(void *argument)
{
    struct gpu_log *log = argument;
    struct nvml *nvml = nvml_open();
    write_identities(log, nvml);
    while (nvml) {
        write_samples(log, nvml);
        if (!thread_sleep(&log->thread, SAMPLE_INTERVAL))
            break;
    }
    nvml_close(nvml);
    return NULL;
}

static void relay(void *context)
{
    struct gpu_log *log = context;
    char data[4096];
    for (ssize_t length; (length = read(log->relayed_fd, data, sizeof data)) > 0;)
        logfile_write(log->file, data, (size_t)length);
}

static void gpu_log_free(struct gpu_log *log)
{
    close(log->fd);
    close(log->relayed_fd);
    arena_free(&log->arena);
    free(log);
}

struct gpu_log *gpu_log_start(const struct job_spec *spec, const char *dir, uv_loop_t *loop,
                              struct file_queue *queue)
{
    int ends[2];
    if (spec->gpu_log.count == 0 || pipe2(ends, O_CLOEXEC) < 0)
        return NULL;
    struct gpu_log *log = xcalloc(1, sizeof *log);
    *log = (struct gpu_log){.fd = ends[1], .relayed_fd = ends[0]};
    struct arena *arena = &log->arena;
    log->labels = strlist_copy(arena, &spec->gpu_log); /* the thread may outlive the spec */
    const char *path =
        arena_printf(arena, "%s/%s.gpu.log", dir, text_as_file_name(arena, spec->job_id));
    if (!thread_start(&log->thread, sample_until_stopped, log)) {
        gpu_log_free(log);
        return NULL;
    }
    log->file = logfile_open(queue, path, true, 0666);
    log->watch = io_watcher_new(loop, log->relayed_fd, UV_READABLE, relay, log);
    return log;
}

void gpu_log_stop(struct gpu_log *log)
{
    if (!log)
        return;
    bool has_ended = thread_stop_within(&log->thread, STOP_TIMEOUT);
    relay(log);
    io_watcher_free(log->watch);
    logfile_close(log->file);
    if (has_ended)
        gpu_log_free(log);
}
