#include "ps/wire/shm.h"

#include "base/files.h"
#include "base/net/unix_socket.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sodium.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

enum {
    STRICT_OVERCOMMIT = 2
};

static int open_named(uint64_t name, bool listens)
{
    struct sockaddr_un address = {AF_UNIX};
    int length =
        snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "lb-rows.%016" PRIx64, name);
    socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -1;
    if ((listens ? bind : connect)(fd, (struct sockaddr *)&address, size) != 0 ||
        (listens && listen(fd, 1) != 0))
        return close_and_fail(fd);
    return fd;
}

static bool map(int file, size_t size, struct pages *memory)
{
    struct stat status;
    if (fstat(file, &status) != 0 || (size_t)status.st_size != size)
        return false;
    char *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (start == MAP_FAILED)
        return false;
    *memory = (struct pages){start, size};
    return true;
}

int shm_listen(uint64_t *name)
{
    randombytes_buf(name, sizeof *name);
    int listener = open_named(*name, true);
    *name = listener < 0 ? 0 : *name;
    return listener;
}

bool shm_receive(int listener, size_t size, struct pages *memory)
{
    int server = unix_socket_accept(listener);
    if (server < 0)
        return false;
    int file;
    unix_socket_receive(server, &(char){0}, 1, &file, 1);
    close(server);
    if (file < 0)
        return false;
    bool is_mapped = map(file, size, memory);
    close(file);
    return is_mapped;
}

/* Pages are counted only when touched, and strict overcommit would refuse one with SIGBUS. */
static bool set_size(int file, size_t size)
{
    bool is_strict = proc_file_number("/proc/sys/vm/overcommit_memory", "") == STRICT_OVERCOMMIT;
    return (is_strict ? fallocate(file, 0, 0, (off_t)size) : ftruncate(file, (off_t)size)) == 0;
}

/* It is sealed, since touching a page past its end would kill the other process. */
static bool make_and_send(int client, size_t size, struct pages *memory)
{
    int file = memfd_create("lb-rows", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (file < 0)
        return false;
    bool is_sent = false;
    if (set_size(file, size) && fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) == 0 &&
        map(file, size, memory))
        is_sent = unix_socket_send(client, "", 1, &file, 1);
    close(file);
    return is_sent;
}

/* Another user could change a request after it has been checked, so such a client gets none. */
bool shm_send(uint64_t name, size_t size, struct pages *memory)
{
    *memory = (struct pages){0};
    int client = open_named(name, false);
    if (client < 0)
        return false;
    bool is_sent = false;
    if (unix_socket_peer_uid(client) == geteuid())
        is_sent = make_and_send(client, size, memory);
    close(client);
    if (!is_sent)
        pages_free(memory);
    return is_sent;
}
