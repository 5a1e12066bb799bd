#include "base/work_queue.h"

#include "base/alloc.h"
#include "base/thread.h"

#include <stdlib.h>
#include <sys/queue.h>

struct work_item {
    STAILQ_ENTRY(work_item) next;
    void (*task)(void *argument);
    void *argument;
};

struct work_queue {
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t has_work, has_done;
    STAILQ_HEAD(, work_item) entries;
    uint64_t added, done;
    bool stopping;
};

static void *run_tasks(void *context)
{
    struct work_queue *queue = context;
    pthread_mutex_lock(&queue->lock);
    while (!queue->stopping || !STAILQ_EMPTY(&queue->entries)) {
        struct work_item *entry = STAILQ_FIRST(&queue->entries);
        if (!entry) {
            pthread_cond_wait(&queue->has_work, &queue->lock);
            continue;
        }
        STAILQ_REMOVE_HEAD(&queue->entries, next);
        pthread_mutex_unlock(&queue->lock);
        entry->task(entry->argument);
        free(entry);
        pthread_mutex_lock(&queue->lock);
        queue->done++;
        pthread_cond_broadcast(&queue->has_done);
    }
    pthread_mutex_unlock(&queue->lock);
    return NULL;
}

static void destroy(struct work_queue *queue)
{
    pthread_cond_destroy(&queue->has_work);
    pthread_cond_destroy(&queue->has_done);
    pthread_mutex_destroy(&queue->lock);
    free(queue);
}

struct work_queue *work_queue_start(void)
{
    struct work_queue *queue = xcalloc(1, sizeof *queue);
    pthread_mutex_init(&queue->lock, NULL);
    condition_init(&queue->has_work);
    condition_init(&queue->has_done);
    STAILQ_INIT(&queue->entries);
    if (thread_create(&queue->thread, run_tasks, queue))
        return queue;
    destroy(queue);
    return NULL;
}

void work_queue_stop(struct work_queue *queue)
{
    if (!queue)
        return;
    pthread_mutex_lock(&queue->lock);
    queue->stopping = true;
    pthread_cond_signal(&queue->has_work);
    pthread_mutex_unlock(&queue->lock);
    pthread_join(queue->thread, NULL);
    destroy(queue);
}

uint64_t work_queue_add(struct work_queue *queue, void (*task)(void *argument), void *argument)
{
    struct work_item *entry = xcalloc(1, sizeof *entry);
    *entry = (struct work_item){.task = task, .argument = argument};
    pthread_mutex_lock(&queue->lock);
    STAILQ_INSERT_TAIL(&queue->entries, entry, next);
    uint64_t number = ++queue->added;
    pthread_cond_signal(&queue->has_work);
    pthread_mutex_unlock(&queue->lock);
    return number;
}

uint64_t work_queue_last_number(struct work_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    uint64_t number = queue->added;
    pthread_mutex_unlock(&queue->lock);
    return number;
}

bool work_queue_wait(struct work_queue *queue, uint64_t number, millis timeout)
{
    pthread_mutex_lock(&queue->lock);
    if (queue->done < number && timeout > 0)
        condition_wait(&queue->has_done, &queue->lock, timeout);
    bool is_done = queue->done >= number;
    pthread_mutex_unlock(&queue->lock);
    return is_done;
}
