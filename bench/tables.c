/* The parameter server's reference step from C, or a bare socket that carries the same bytes.
 *
 *   tables DIM SECONDS                          the socket, with each message in one call
 *   tables DIM SECONDS SERVER OPT_INFO BATCHES  a running server, with a file of batches of keys
 *
 * A step pulls 16,384 keys and then pushes them. It prints the keys a second. */
#include "base/files.h"
#include "base/net/ip.h"
#include "base/ports.h"
#include "base/text.h"
#include "longboat/fleet.h"

#include <fcntl.h>
#include <limits.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <uv.h>

enum {
    BATCH = 16384,
    KEY_BYTES = BATCH * sizeof(uint64_t),
    WARM_UP_STEPS = 5,
    PAGE = 4096,
};

static size_t row_bytes;
static float *rows, *gradients;
static int socket_fd;
static lb_fleet *fleet;
static const uint64_t *batches;
static size_t batch_count;

static void require(bool succeeded)
{
    if (!succeeded) {
        fprintf(stderr, "failed: %s\n", lb_last_error());
        exit(1);
    }
}

static int set_blocking_nodelay(int fd)
{
    fcntl(fd, F_SETFL, 0);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    return fd;
}

static bool read_all(int fd, size_t length)
{
    return fd >= 0 && recv(fd, rows, length, MSG_WAITALL) == (ssize_t)length;
}

static void open_socket(void)
{
    int port = 0;
    int listener = port_listen_at("127.0.0.1", &port);
    if (fork() != 0) {
        socket_fd = set_blocking_nodelay(socket_connect("127.0.0.1", port));
        return;
    }
    int fd = set_blocking_nodelay(accept(set_blocking_nodelay(listener), NULL, NULL));
    while (read_all(fd, KEY_BYTES) && write_all(fd, rows, row_bytes) &&
           read_all(fd, KEY_BYTES + row_bytes) && write_all(fd, rows, 1))
        continue;
    _exit(0);
}

static void socket_step(size_t step)
{
    (void)step;
    require(write_all(socket_fd, rows, KEY_BYTES) && read_all(socket_fd, row_bytes) &&
            write_all(socket_fd, rows, KEY_BYTES + row_bytes) && read_all(socket_fd, 1));
}

static void open_server(char **args)
{
    int fd = open(args[2], O_RDONLY);
    require(fd >= 0);
    size_t length = (size_t)lseek(fd, 0, SEEK_END);
    batches = mmap(NULL, length, PROT_READ, MAP_PRIVATE | MAP_POPULATE, fd, 0);
    batch_count = length / KEY_BYTES;
    close(fd);
    require(batches != MAP_FAILED && batch_count > 0 &&
            lb_fleet_connect(&fleet, args[0], NULL) == LB_OK &&
            lb_init_worker(fleet, args[1]) == LB_OK);
}

/* Each process begins at a batch of its own, so that none finds the rows of another in the cache.
 */
static void server_step(size_t step)
{
    const uint64_t *keys = batches + (step + (size_t)getpid() * 97) % batch_count * BATCH;
    require(lb_pull(fleet, 0, keys, BATCH, rows) == LB_OK &&
            lb_push(fleet, 0, keys, BATCH, gradients) == LB_OK);
}

static double keys_per_second(void (*take_step)(size_t step), double seconds)
{
    size_t steps = 0;
    while (steps < WARM_UP_STEPS)
        take_step(steps++);
    uint64_t began_at = uv_hrtime();
    double taken;
    do {
        take_step(steps++);
        taken = (double)(uv_hrtime() - began_at) / 1e9;
    } while (taken < seconds);
    return (double)(steps - WARM_UP_STEPS) * BATCH / taken;
}

int main(int argc, char **argv)
{
    int dim;
    if ((argc != 3 && argc != 6) || !text_to_int(argv[1], 1, SHRT_MAX, &dim))
        return 2;
    row_bytes = BATCH * (size_t)dim * sizeof(float);
    /* From malloc() it would begin 16 bytes into a page, where AMD's kernel copies are far slower.
     */
    rows = memset(aligned_alloc(PAGE, KEY_BYTES + row_bytes), 0, KEY_BYTES + row_bytes);
    gradients = xcalloc(row_bytes, 1);
    for (size_t i = 0; i < row_bytes / sizeof(float); i++)
        gradients[i] = 0.5F;
    if (argc == 3)
        open_socket();
    else
        open_server(argv + 3);
    printf("%.0f\n", keys_per_second(argc == 3 ? socket_step : server_step, strtod(argv[2], NULL)));
    lb_fleet_close(fleet);
    return 0;
}
