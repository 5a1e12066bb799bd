#include "base/address.h"

#include "base/clock.h"
#include "base/say.h"
#include "base/text.h"
#include "base/thread.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <limits.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    LONGEST_HOST = 253,
    LOOKUP_TIMEOUT = 2000,
};

static bool made_of(const char *text, const char *punctuation)
{
    for (const char *at = text; *at; at++)
        if (!isalnum((unsigned char)*at) && !strchr(punctuation, *at))
            return false;
    return *text && strlen(text) <= LONGEST_HOST;
}

bool host_is_valid(const char *text)
{
    return made_of(text, "._-");
}

bool endpoint_parse(struct arena *arena, const char *text, struct endpoint *endpoint)
{
    char *host = text_trim(arena_strdup(arena, text));
    char *colon = text_ends(host, "]") ? NULL : strrchr(host, ':');
    endpoint->port = -1;
    if (colon) {
        *colon = '\0';
        if (!text_to_int(colon + 1, 0, LARGEST_PORT, &endpoint->port))
            return false;
    }
    if (*host == '[' && text_ends(host, "]")) {
        host[strlen(host) - 1] = '\0';
        host++;
    }
    endpoint->host = host;
    return made_of(host, "._-:%");
}

const char *host_name(struct arena *arena)
{
    char name[HOST_NAME_MAX + 1] = "";
    gethostname(name, sizeof name - 1);
    return arena_strdup(arena, *name ? name : "localhost");
}

struct lookup {
    char host[LONGEST_HOST + 1];
    char address[INET_ADDRSTRLEN];
};

static void *look_up(void *argument)
{
    struct lookup *lookup = argument;
    struct addrinfo hints = {.ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
    struct addrinfo *found;
    if (getaddrinfo(lookup->host, NULL, &hints, &found) == 0) {
        getnameinfo(found->ai_addr, found->ai_addrlen, lookup->address, sizeof lookup->address,
                    NULL, 0, NI_NUMERICHOST);
        freeaddrinfo(found);
    }
    return NULL;
}

const char *host_resolve(struct arena *arena, const char *host)
{
    if (inet_pton(AF_INET, host, &(struct in_addr){0}) == 1)
        return host;
    /* getaddrinfo() has no deadline, so it runs in a thread that can be left behind. */
    struct lookup *lookup = xcalloc(1, sizeof *lookup);
    snprintf(lookup->host, sizeof lookup->host, "%s", host);
    struct timespec deadline = clock_after(CLOCK_REALTIME, LOOKUP_TIMEOUT);
    pthread_t thread;
    if (!thread_start(&thread, look_up, lookup)) {
        look_up(lookup);
    } else if (pthread_timedjoin_np(thread, NULL, &deadline) != 0) {
        pthread_detach(thread);
        say(SAY_WARNING, "no answer when looking up the address of %s; going on without it", host);
        return NULL;
    }
    const char *address = *lookup->address ? arena_strdup(arena, lookup->address) : NULL;
    free(lookup);
    return address;
}

bool host_is_local(struct arena *arena, const char *host)
{
    const char *address = host_resolve(arena, host);
    struct sockaddr_in local = {.sin_family = AF_INET};
    if (!address || inet_pton(AF_INET, address, &local.sin_addr) != 1)
        return false;
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return false;
    bool bound = bind(fd, (struct sockaddr *)&local, sizeof local) == 0;
    close(fd);
    return bound;
}

const char *host_own_address(struct arena *arena)
{
    const char *address = host_resolve(arena, host_name(arena));
    return address && host_is_local(arena, address) ? address : "127.0.0.1";
}
