#include "rendezvous/message_queue.h"

#include <stdlib.h>
#include <sys/queue.h>

struct queued_message {
    STAILQ_ENTRY(queued_message) in_queue;
    struct buffer bytes;
};

struct message_queue {
    uv_idle_t handle;
    message_callback *on_message;
    void *context;
    STAILQ_HEAD(, queued_message) messages;
};

static struct buffer pop(struct message_queue *queue)
{
    struct queued_message *first = STAILQ_FIRST(&queue->messages);
    struct buffer bytes = first->bytes;
    STAILQ_REMOVE_HEAD(&queue->messages, in_queue);
    free(first);
    return bytes;
}

static void on_idle(uv_idle_t *handle)
{
    struct message_queue *queue = handle->data;
    struct buffer bytes = pop(queue);
    if (STAILQ_EMPTY(&queue->messages))
        uv_idle_stop(handle);
    struct arena arena = {0};
    struct message message;
    bool ok = message_decode((struct frame){buffer_text(&bytes), bytes.length}, &arena, &message);
    queue->on_message(queue->context, ok ? &message : NULL);
    arena_free(&arena);
    buffer_free(&bytes);
}

struct message_queue *message_queue_new(uv_loop_t *loop, message_callback *on_message,
                                        void *context)
{
    struct message_queue *queue = xcalloc(1, sizeof *queue);
    *queue = (struct message_queue){.on_message = on_message, .context = context};
    STAILQ_INIT(&queue->messages);
    uv_idle_init(loop, &queue->handle);
    queue->handle.data = queue;
    return queue;
}

void message_queue_send(struct message_queue *queue, const struct message *message)
{
    struct queued_message *queued = xcalloc(1, sizeof *queued);
    if (message)
        message_encode(message, &queued->bytes);
    STAILQ_INSERT_TAIL(&queue->messages, queued, in_queue);
    uv_idle_start(&queue->handle, on_idle);
}

static void on_closed(uv_handle_t *handle)
{
    struct message_queue *queue = handle->data;
    while (!STAILQ_EMPTY(&queue->messages)) {
        struct buffer bytes = pop(queue);
        buffer_free(&bytes);
    }
    free(queue);
}

void message_queue_free(struct message_queue *queue)
{
    if (queue)
        uv_close((uv_handle_t *)&queue->handle, on_closed);
}
