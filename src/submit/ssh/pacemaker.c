#include "submit/ssh/pacemaker.h"

#include "base/thread.h"

#include <stdlib.h>

enum {
    /* A tenth of the shortest time-out, and soon enough for a Ctrl-C. */
    LOOK_EVERY = 100
};

struct pacemaker {
    struct crew *crew;
    void (*tend)(void *context);
    void *context;
    pthread_t thread;
    pthread_mutex_t lock; /* held by whoever has the crew */
    pthread_cond_t stopping;
    bool is_stopping;
};

static void *keep_pace(void *context)
{
    struct pacemaker *pacemaker = context;
    pthread_mutex_lock(&pacemaker->lock);
    while (!pacemaker->is_stopping) {
        if (pacemaker->tend)
            pacemaker->tend(pacemaker->context);
        crew_beat(pacemaker->crew);
        condition_wait(&pacemaker->stopping, &pacemaker->lock, LOOK_EVERY);
    }
    pthread_mutex_unlock(&pacemaker->lock);
    return NULL;
}

struct pacemaker *pacemaker_start(struct crew *crew, void (*tend)(void *context), void *context)
{
    struct pacemaker *pacemaker = xcalloc(1, sizeof *pacemaker);
    *pacemaker = (struct pacemaker){crew, tend, context};
    pthread_mutex_init(&pacemaker->lock, NULL);
    condition_init(&pacemaker->stopping);
    pthread_mutex_lock(&pacemaker->lock);
    if (thread_create(&pacemaker->thread, keep_pace, pacemaker))
        return pacemaker;
    pthread_mutex_unlock(&pacemaker->lock);
    free(pacemaker);
    return NULL;
}

void pacemaker_take_over(struct pacemaker *pacemaker)
{
    if (pacemaker)
        pthread_mutex_unlock(&pacemaker->lock);
}

void pacemaker_hand_back(struct pacemaker *pacemaker)
{
    if (pacemaker)
        pthread_mutex_lock(&pacemaker->lock);
}

void pacemaker_stop(struct pacemaker *pacemaker)
{
    if (!pacemaker)
        return;
    pacemaker->is_stopping = true;
    pthread_cond_signal(&pacemaker->stopping);
    pthread_mutex_unlock(&pacemaker->lock);
    pthread_join(pacemaker->thread, NULL);
    free(pacemaker);
}
