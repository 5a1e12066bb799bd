#include "longboat/heartbeat.h"

#include "base/net/unix_socket.h"
#include "base/section_table.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define SECOND INT64_C(1000000000)
#define MAX_TIMEOUT_SECONDS 1e9

enum {
    SIGNAL_WAIT_MILLISECONDS = 1000
};

static pthread_once_t opening = PTHREAD_ONCE_INIT;
static struct progress_file *file; /* NULL without a launcher */
static char path[PATH_MAX];
static atomic_bool has_notified_launcher;

/* Its blocks are allocated first, or a full disk would turn a write into SIGBUS. Heartbeats that
 * another process of this rank has made are kept. */
static struct progress_file *map_file(void)
{
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY, 0600);
    if (fd < 0)
        return NULL;
    int result;
    do
        result = posix_fallocate(fd, 0, sizeof *file);
    while (result == EINTR);
    void *memory =
        result ? MAP_FAILED : mmap(NULL, sizeof *file, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    return memory == MAP_FAILED ? NULL : memory;
}

static void open_file(void)
{
    int saved = errno;
    const char *name = getenv("LONGBOAT_HEARTBEAT");
    if (name && snprintf(path, sizeof path, "%s", name) < (int)sizeof path)
        file = map_file();
    errno = saved;
}

/* The launcher starts to poll the file only after this, so a job without heartbeats pays nothing.
 */
static void notify_launcher(const char *line)
{
    int saved = errno;
    char dir[PATH_MAX];
    int fd = unix_socket_connect(dirname(memcpy(dir, path, sizeof dir)));
    if (fd >= 0) {
        (void)send(fd, line, strlen(line), MSG_DONTWAIT | MSG_NOSIGNAL);
        close(fd);
    }
    errno = saved;
}

static bool has_launcher(void)
{
    pthread_once(&opening, open_file);
    return file != NULL;
}

static int64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * SECOND + time.tv_nsec;
}

void lb_heartbeat(int64_t step)
{
    if (!has_launcher())
        return;
    heartbeat_file_add(&file->beats, step, now());
    if (!has_notified_launcher && !atomic_exchange(&has_notified_launcher, true))
        notify_launcher("{\"heartbeat\":true}\n");
}

void lb_expect_heartbeats(void)
{
    if (has_launcher())
        __atomic_store_n(&file->expects_beats, 1, __ATOMIC_RELAXED);
}

void lb_heartbeats_are_unnumbered(void)
{
    if (has_launcher())
        __atomic_store_n(&file->has_unnumbered_beats, 1, __ATOMIC_RELAXED);
}

/* Between saves that follow closely on each other, the launcher might never see a gap. */
static void await_deferred_signal(void)
{
    int saved = errno;
    for (int waited = 0; waited < SIGNAL_WAIT_MILLISECONDS; waited++) {
        if (!__atomic_load_n(&file->signal_waits, __ATOMIC_RELAXED) ||
            section_table_is_saving(&file->sections))
            break;
        nanosleep(&(struct timespec){.tv_nsec = SECOND / 1000}, NULL);
    }
    errno = saved;
}

static void copy_name(char *to, const char *name)
{
    size_t length = strnlen(name, SECTION_NAME_SIZE - 1);
    while (length > 0 && (name[length] & 0xc0) == 0x80) /* not in the middle of a character */
        length--;
    memcpy(to, name, length);
}

lb_section lb_section_begin(const char *name, double timeout, bool saving)
{
    if (!has_launcher())
        return 0;
    if (saving)
        await_deferred_signal();
    struct section_entry entry = {.began_at = now(),
                                  .pid = getpid(),
                                  .session = getsid(0),
                                  .is_saving = saving,
                                  .is_in_background = syscall(SYS_gettid) != getpid()};
    if (timeout > MAX_TIMEOUT_SECONDS)
        timeout = MAX_TIMEOUT_SECONDS;
    if (timeout > 0)
        entry.timeout = (int64_t)(timeout * SECOND) + 1;
    copy_name(entry.name, name && *name ? name : "unnamed");
    lb_section section = section_table_begin(&file->sections, &entry);
    if (section_table_note_timeout(&file->sections, entry.timeout))
        notify_launcher("{\"section\":true}\n");
    return section;
}

void lb_section_end(lb_section section)
{
    if (has_launcher())
        section_table_end(&file->sections, section, getpid(), now());
}
