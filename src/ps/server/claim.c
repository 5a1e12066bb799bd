#include "ps/server/claim.h"

#include "base/files.h"
#include "base/say.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#define CLAIM_NAME ".longboat-claim"

enum {
    /* For a server that was stopped just before this one was started. */
    TIME_TO_LEAVE = 5000,
    LOOK_INTERVAL = 10,
};

/* Unlike the other kinds of lock, this one does not live on in a forked child. */
static bool is_held_by_another(int fd)
{
    return fcntl(fd, F_SETLK, &(struct flock){.l_type = F_WRLCK}) != 0 &&
           (errno == EAGAIN || errno == EACCES);
}

static bool await_release(int fd, millis patience)
{
    for (struct wait wait = wait_begin(patience); is_held_by_another(fd);
         poll(NULL, 0, LOOK_INTERVAL))
        if (wait_is_over(&wait))
            return false;
    return true;
}

/* A file that lasts as long as the server's launcher, or NULL if it has none. */
static const char *refusal_mark(struct arena *arena, const char *note)
{
    const char *slash = note ? strrchr(note, '/') : NULL;
    return slash ? arena_printf(arena, "%.*s/claim-refused", (int)(slash - note), note) : NULL;
}

/* A job that has been refused the folder has no server of its own in it, however often it has
 * restarted since. */
static bool hold_or_share(int claim, const char *mark, const char *folder,
                          const struct ps_server_setup *setup, struct error *error)
{
    bool may_be_ours = setup->has_predecessor && !(mark && access(mark, F_OK) == 0);
    millis patience = clock_earlier(TIME_TO_LEAVE, setup->settings->timeout);
    if (await_release(claim, may_be_ours ? 0 : patience)) {
        if (mark)
            unlink(mark);
        return true;
    }
    if (may_be_ours) { /* on a host that hangs, and the job has to go on without it */
        say(SAY_WARNING, "another server still keeps its checkpoints in %s, and may save over ours",
            folder);
        return true;
    }
    if (mark)
        file_write(mark, "", true, 0600);
    return refuse(error,
                  "another server keeps its checkpoints in %s, and each would save over the "
                  "other; stop that one, or choose another checkpoint_dir",
                  folder);
}

bool claim_folder(int *claim, const char *folder, const struct ps_server_setup *setup,
                  struct error *error)
{
    struct arena arena = {0};
    *claim = open(arena_printf(&arena, "%s/" CLAIM_NAME, folder),
                  O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    bool may_go_on = *claim < 0 ||
                     hold_or_share(*claim, refusal_mark(&arena, setup->note), folder, setup, error);
    arena_free(&arena);
    return may_go_on;
}
