/* Many clients of a TCPStore in one process, each with a connection of its own. They send what
 * PyTorch's client sends, which a Python process for each could not do fast enough.
 *
 *   store-clients CLIENTS ROUNDS
 *
 * uses the store at 127.0.0.1:$MASTER_PORT. It prints three times in seconds: to connect and pass a
 * first barrier, as at a job's start; and the mean of a later barrier of each of two kinds. */
#include "base/buffer.h"
#include "base/files.h"
#include "base/text.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>
#include <uv.h>

enum {
    VALIDATE = 0,
    SET = 1,
    ADD = 4,
    WAIT = 6,
    PING = 13,
    BARRIER = 18,
    MAGIC_NUMBER = 0x3C85F7CE,
};

static int *sockets;
static int client_count;
static struct buffer request;

static void require(bool condition, const char *what)
{
    if (condition)
        return;
    perror(what);
    exit(1);
}

static void begin(uint8_t operation)
{
    request.length = 0;
    buffer_append(&request, &operation, sizeof operation);
}

static void add_number(int64_t number)
{
    buffer_append(&request, &number, sizeof number);
}

static void add_key(const char *name, int round)
{
    char key[64];
    add_number(snprintf(key, sizeof key, "/barrier/%d/%s", round, name));
    buffer_add(&request, key);
}

static void send_from(int client)
{
    require(write_all(sockets[client], request.data, request.length) == request.length, "send");
}

static void send_from_all(void)
{
    for (int i = 0; i < client_count; i++)
        send_from(i);
}

static int64_t receive(int client, size_t length)
{
    int64_t number = 0;
    require(recv(sockets[client], &number, length, MSG_WAITALL) == (ssize_t)length, "recv");
    return number;
}

static void receive_end_of_waits(void)
{
    for (int i = 0; i < client_count; i++)
        require(receive(i, 1) == 0, "a wait was cancelled");
}

static void connect_all(int port)
{
    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_port = htons((uint16_t)port),
                                  .sin_addr = {htonl(INADDR_LOOPBACK)}};
    for (int i = 0; i < client_count; i++) {
        sockets[i] = socket(AF_INET, SOCK_STREAM, 0);
        setsockopt(sockets[i], IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
        /* Or each run would leave the next a thousand ports in TIME_WAIT. */
        struct linger none = {.l_onoff = 1};
        setsockopt(sockets[i], SOL_SOCKET, SO_LINGER, &none, sizeof none);
        require(connect(sockets[i], (struct sockaddr *)&address, sizeof address) == 0, "connect");
    }
    begin(VALIDATE);
    buffer_append(&request, &(uint32_t){MAGIC_NUMBER}, sizeof(uint32_t));
    send_from_all();
    begin(PING);
    buffer_append(&request, &(uint32_t){1}, sizeof(uint32_t));
    send_from_all();
    for (int i = 0; i < client_count; i++)
        require(receive(i, sizeof(uint32_t)) == 1, "a wrong answer to a ping");
}

/* Store.barrier(). */
static void native_barrier(int round)
{
    begin(BARRIER);
    add_key("native", round);
    add_number(client_count);
    send_from_all();
    receive_end_of_waits();
}

/* The barrier of torch.distributed.elastic, in which the last to count itself sets a key. */
static void counting_barrier(int round)
{
    begin(ADD);
    add_key("count", round);
    add_number(1);
    send_from_all();
    for (int i = 0; i < client_count; i++) {
        if (receive(i, sizeof(int64_t)) == client_count) {
            begin(SET);
            add_key("last", round);
            add_number(0);
            send_from(i);
        }
        begin(WAIT);
        add_number(1);
        add_key("last", round);
        send_from(i);
    }
    receive_end_of_waits();
}

static double seconds_each(void (*barrier)(int round), int rounds)
{
    uint64_t start = uv_hrtime();
    for (int round = 1; round <= rounds; round++)
        barrier(round);
    return (double)(uv_hrtime() - start) / 1e9 / rounds;
}

int main(int argc, char **argv)
{
    int rounds;
    int port;
    const char *port_text = getenv("MASTER_PORT");
    if (argc != 3 || !text_to_int(argv[1], 1, 1 << 16, &client_count) ||
        !text_to_int(argv[2], 1, 1 << 20, &rounds) || !port_text ||
        !text_to_int(port_text, 1, UINT16_MAX, &port)) {
        fputs("usage: MASTER_PORT=PORT store-clients CLIENTS ROUNDS\n", stderr);
        return 2;
    }
    file_limit_raise();
    sockets = xcalloc((size_t)client_count, sizeof *sockets);
    uint64_t start = uv_hrtime();
    connect_all(port);
    counting_barrier(0);
    printf("%f ", (double)(uv_hrtime() - start) / 1e9);
    printf("%f ", seconds_each(native_barrier, rounds));
    printf("%f\n", seconds_each(counting_barrier, rounds));
    return 0;
}
