#include "ps/client/seen_versions.h"

#include <pthread.h>
#include <stdlib.h>

enum {
    /* An idle client may still know a run from several losses ago. */
    LOSSES_REMEMBERED = 16
};

struct server_versions {
    struct table_version latest;
    uint64_t lost_runs[LOSSES_REMEMBERED];
    size_t losses;
};

struct seen_versions {
    pthread_mutex_t lock;
    struct server_versions *servers;
};

struct seen_versions *seen_versions_new(int servers)
{
    struct seen_versions *seen = xcalloc(1, sizeof *seen);
    pthread_mutex_init(&seen->lock, NULL);
    seen->servers = xcalloc((size_t)servers, sizeof *seen->servers);
    return seen;
}

void seen_versions_free(struct seen_versions *seen)
{
    if (!seen)
        return;
    pthread_mutex_destroy(&seen->lock);
    free(seen->servers);
    free(seen);
}

void seen_versions_note(struct seen_versions *seen, size_t server, struct table_version version)
{
    pthread_mutex_lock(&seen->lock);
    struct table_version *latest = &seen->servers[server].latest;
    /* Until a new run has changed anything, the one before it is what could still be lost. */
    if (version.version > (latest->run == version.run ? latest->version : 0))
        *latest = version;
    pthread_mutex_unlock(&seen->lock);
}

bool seen_versions_has(struct seen_versions *seen, size_t server)
{
    pthread_mutex_lock(&seen->lock);
    bool has = seen->servers[server].latest.version > 0;
    pthread_mutex_unlock(&seen->lock);
    return has;
}

static bool is_newly_lost(struct server_versions *server, struct table_version version,
                          const struct wire_welcome *welcome)
{
    if (version.version == 0 || version.run == welcome->run)
        return false;
    for (size_t i = 0; i < welcome->ancestor_count; i++)
        if (welcome->ancestors[i].run == version.run &&
            welcome->ancestors[i].version >= version.version)
            return false;
    for (size_t i = 0; i < LOSSES_REMEMBERED; i++)
        if (server->lost_runs[i] == version.run)
            return false;
    server->lost_runs[server->losses++ % LOSSES_REMEMBERED] = version.run;
    return true;
}

bool seen_versions_find_loss(struct seen_versions *seen, size_t server, struct table_version own,
                             const struct wire_welcome *welcome)
{
    struct server_versions *versions = &seen->servers[server];
    pthread_mutex_lock(&seen->lock);
    bool lacks_latest = is_newly_lost(versions, versions->latest, welcome);
    bool lacks_own = is_newly_lost(versions, own, welcome);
    pthread_mutex_unlock(&seen->lock);
    return lacks_latest || lacks_own;
}
