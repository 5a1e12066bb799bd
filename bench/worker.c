/* A worker for the benchmarks that costs next to nothing itself.
 *
 *   worker idle DIR   creates DIR/<pid>, waits for SIGTERM, and writes when that came
 *   worker stamp FILE    adds the time to FILE, and waits for a signal
 *   worker flood MIB     prints so many MiB of 64-byte lines */
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static int write_time(FILE *file)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    fprintf(file, "%lld.%09ld\n", (long long)now.tv_sec, now.tv_nsec);
    return fclose(file) != 0;
}

static int idle(const char *dir)
{
    sigset_t stop;
    sigemptyset(&stop);
    sigaddset(&stop, SIGTERM);
    sigprocmask(SIG_BLOCK, &stop, NULL);
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%d", dir, (int)getpid());
    FILE *file = fopen(path, "w");
    if (!file)
        return 1;
    sigwaitinfo(&stop, NULL);
    return write_time(file);
}

static int stamp(const char *path)
{
    FILE *file = fopen(path, "a");
    if (!file || write_time(file) != 0)
        return 1;
    return pause();
}

static int flood(long mebibytes)
{
    static char block[64 * 1024];
    for (size_t i = 0; i < sizeof block; i++)
        block[i] = i % 64 == 63 ? '\n' : 'x';
    for (long i = 0; i < mebibytes * 16; i++)
        if (write(STDOUT_FILENO, block, sizeof block) != (ssize_t)sizeof block)
            return 1;
    return 0;
}

int main(int argc, char **argv)
{
    if (argc != 3)
        return 2;
    if (strcmp(argv[1], "stamp") == 0)
        return stamp(argv[2]);
    return strcmp(argv[1], "idle") == 0 ? idle(argv[2]) : flood(strtol(argv[2], NULL, 10));
}
