#include "ps/wire/shared.h"

#include "base/files.h"
#include "base/net/unix_socket.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

enum {
    STRICT_OVERCOMMIT = 2
};

/* One byte, with one descriptor. */
struct file_entry {
    char byte;
    struct iovec data;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct msghdr message;
};

static struct msghdr *parcel_open(struct file_entry *parcel)
{
    *parcel = (struct file_entry){.data = {&parcel->byte, 1},
                                  .message = {.msg_iov = &parcel->data,
                                              .msg_iovlen = 1,
                                              .msg_control = parcel->control,
                                              .msg_controllen = sizeof parcel->control}};
    return &parcel->message;
}

static bool send_file(int socket, int file)
{
    struct file_entry parcel;
    struct cmsghdr *header = CMSG_FIRSTHDR(parcel_open(&parcel));
    *header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof file), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &file, sizeof file);
    return sendmsg(socket, &parcel.message, MSG_NOSIGNAL) == 1;
}

static int receive_file(int socket)
{
    struct file_entry parcel;
    int file = -1;
    if (recvmsg(socket, parcel_open(&parcel), MSG_CMSG_CLOEXEC) != 1)
        return -1;
    const struct cmsghdr *header = CMSG_FIRSTHDR(&parcel.message);
    if (header && header->cmsg_type == SCM_RIGHTS && header->cmsg_len == CMSG_LEN(sizeof file))
        memcpy(&file, CMSG_DATA(header), sizeof file);
    return file;
}

static int open_named(uint64_t name, bool listens)
{
    struct sockaddr_un address = {AF_UNIX};
    int length =
        snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "lb-rows.%016" PRIx64, name);
    socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 || (listens ? bind(fd, (struct sockaddr *)&address, size) == 0 && listen(fd, 1) == 0
                           : connect(fd, (struct sockaddr *)&address, size) == 0))
        return fd;
    close(fd);
    return -1;
}

static bool map(int file, size_t size, struct pages *memory)
{
    struct stat status;
    char *start = fstat(file, &status) == 0 && (size_t)status.st_size == size
                      ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
                      : MAP_FAILED;
    *memory = start == MAP_FAILED ? (struct pages){0} : (struct pages){start, size};
    return memory->start != NULL;
}

int shared_invite(uint64_t *name)
{
    randombytes_buf(name, sizeof *name);
    int invitation = open_named(*name, true);
    *name = invitation < 0 ? 0 : *name;
    return invitation;
}

bool shared_accept(int invitation, size_t size, struct pages *memory)
{
    int server = unix_socket_accept(invitation);
    if (server < 0)
        return false;
    int file = receive_file(server);
    close(server);
    if (file < 0)
        return false;
    bool is_mapped = map(file, size, memory);
    close(file);
    return is_mapped;
}

/* Its pages are counted only when they are touched, and a strict system refuses one with SIGBUS. */
static bool give_size(int file, size_t size)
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
    bool is_sent = give_size(file, size) &&
                   fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) == 0 &&
                   map(file, size, memory) && send_file(client, file);
    close(file);
    return is_sent;
}

/* Another user could change a request after its checks, so such a one keeps to its socket. */
bool shared_offer(uint64_t name, size_t size, struct pages *memory)
{
    *memory = (struct pages){0};
    int client = open_named(name, false);
    if (client < 0)
        return false;
    bool is_sent = unix_socket_peer_uid(client) == geteuid() && make_and_send(client, size, memory);
    close(client);
    if (!is_sent)
        pages_free(memory);
    return is_sent;
}
