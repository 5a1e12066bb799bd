/* The parameter server's reference step, beside a bare socket that carries the same bytes.
 *
 *   tables ROWS DIM THREADS ENCRYPTED
 *
 * A step pulls 16,384 distinct random keys of a full AdaGrad table, and then pushes them. Prints
 * the millions of keys a second of the server and of the socket, which take turns; the server's
 * bytes a row; and the slowest step in a hundred while the table grew, in milliseconds. */
#include "base/files.h"
#include "base/net/ip.h"
#include "base/ports.h"
#include "base/text.h"
#include "ps/client/client.h"
#include "ps/server/server.h"
#include "ps/table/keys.h"

#include <fcntl.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>
#include <uv.h>

enum {
    BATCH = 16384,
    TURNS = 9,
    STEPS_IN_A_TURN = 100,
};

static struct table_config table;
static struct ps_client client;
static struct error error;
static uint64_t keys[BATCH];
static char *bytes; /* keys and then rows, for the socket; only rows, for the server */
static size_t row_bytes;
static int bare;

static void must(bool succeeded)
{
    if (!succeeded) {
        fprintf(stderr, "failed: %s\n", error.message);
        exit(1);
    }
}

static pid_t in_a_child(void (*body)(int listener, int threads), int *port, int threads)
{
    int listener = port_listen((struct port_range){0}, port);
    pid_t pid = fork();
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        body(listener, threads);
        exit(0);
    }
    close(listener);
    return pid;
}

static void serve_tables(int listener, int threads)
{
    struct ps_config config = {&table, 1};
    must(ps_server_start(
        &(struct ps_server_setup){&config, listener, .servers = 1, .shards = threads}, &error));
    pause();
}

static int without_delay(int fd)
{
    fcntl(fd, F_SETFL, 0);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    return fd;
}

static bool read_all(int fd, size_t length)
{
    return fd >= 0 && recv(fd, bytes, length, MSG_WAITALL) == (ssize_t)length;
}

static void serve_bytes(int listener, int threads)
{
    (void)threads;
    fcntl(listener, F_SETFL, 0);
    int fd = without_delay(accept(listener, NULL, NULL));
    while (read_all(fd, sizeof keys) && write_all(fd, bytes, row_bytes) &&
           read_all(fd, sizeof keys + row_bytes) && write_all(fd, bytes, 1))
        continue;
}

static void bare_step(void)
{
    must(write_all(bare, bytes, sizeof keys) && read_all(bare, row_bytes) &&
         write_all(bare, bytes, sizeof keys + row_bytes) && read_all(bare, 1));
}

static void table_step(void)
{
    struct keys batch = {keys, BATCH};
    must(ps_pull(&client, &table, OPERATION_PULL, batch, (float *)bytes, &error) &&
         ps_push(&client, &table, batch, (float *)bytes, &error));
}

static double seconds_for(void (*step)(void))
{
    uint64_t began_at = uv_hrtime();
    step();
    return (double)(uv_hrtime() - began_at) / 1e9;
}

static int by_size(const void *left, const void *right)
{
    return (*(const double *)left > *(const double *)right) -
           (*(const double *)left < *(const double *)right);
}

static double quantile(double *values, size_t count, double share)
{
    qsort(values, count, sizeof *values, by_size);
    return values[(size_t)((double)(count - 1) * share)];
}

/* Returns the 99th percentile of its steps, in seconds. */
static double fill(size_t rows)
{
    size_t steps = rows / BATCH;
    double *times = xcalloc(steps, sizeof *times);
    for (size_t step = 0; step < steps; step++) {
        for (size_t i = 0; i < BATCH; i++)
            keys[i] = key_hash(step * BATCH + i + 1);
        times[step] = seconds_for(table_step);
    }
    double slow = quantile(times, steps, 0.99);
    free(times);
    return slow;
}

/* One key from each run of the table's rows, in an order that shares nothing with theirs. */
static void choose_keys(size_t rows)
{
    static uint64_t draws;
    size_t run = rows / BATCH;
    for (size_t i = 0; i < BATCH; i++) {
        uint64_t chance = key_hash(++draws);
        size_t other = spread((uint32_t)chance, (uint32_t)i + 1);
        keys[i] = keys[other];
        keys[other] = key_hash(i * run + spread((uint32_t)(chance >> 32), (uint32_t)run) + 1);
    }
}

static double keys_a_second(void (*step)(void), size_t rows)
{
    double seconds = 0;
    for (int i = 0; i < STEPS_IN_A_TURN; i++) {
        choose_keys(rows);
        seconds += seconds_for(step);
    }
    return STEPS_IN_A_TURN * BATCH / seconds;
}

static double resident_bytes(pid_t pid)
{
    struct arena arena = {0};
    const char *status =
        file_read(&arena, arena_printf(&arena, "/proc/%d/status", (int)pid), 1 << 16);
    const char *field = status ? strstr(status, "VmRSS:") : NULL;
    double kib = field ? strtod(field + strlen("VmRSS:"), NULL) : 0;
    arena_free(&arena);
    return kib * 1024;
}

int main(int argc, char **argv)
{
    int numbers[4];
    for (int i = 0; i < 4; i++)
        if (argc != 5 || !text_to_int(argv[i + 1], i == 0 ? BATCH : i < 3, INT_MAX, &numbers[i]))
            return 2;
    size_t rows = (size_t)numbers[0] / BATCH * BATCH;
    table = (struct table_config){.dim = (size_t)numbers[1],
                                  .rule = sparse_rule_defaults(SPARSE_ADAGRAD)};
    row_bytes = BATCH * table.dim * sizeof(float);
    bytes = xcalloc(sizeof keys + row_bytes, 1);
    struct endpoint server = {"127.0.0.1"};
    int bare_port = 0;
    pid_t pid = in_a_child(serve_tables, &server.port, numbers[2]);
    in_a_child(serve_bytes, &bare_port, 0);
    bare = without_delay(socket_connect("127.0.0.1", bare_port));
    must(ps_client_open(&client, &(struct exchange_setup){&server, 1, NULL, numbers[3], 60000},
                        &error));

    double slow_step = fill(rows);
    double ours[TURNS];
    double sockets[TURNS];
    for (int turn = 0; turn < TURNS; turn++) {
        ours[turn] = keys_a_second(table_step, rows);
        sockets[turn] = keys_a_second(bare_step, rows);
    }
    struct statistics totals;
    must(ps_statistics(&client, &table, &totals, &error) && totals.rows == rows);
    printf("%.2f %.2f %.1f %.2f\n", quantile(ours, TURNS, 0.5) / 1e6,
           quantile(sockets, TURNS, 0.5) / 1e6, resident_bytes(pid) / (double)rows,
           slow_step * 1e3);
    return 0;
}
