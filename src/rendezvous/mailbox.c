#include "rendezvous/mailbox.h"

#include <stdlib.h>
#include <sys/queue.h>

struct letter {
    STAILQ_ENTRY(letter) next;
    struct buffer bytes;
};

struct mailbox {
    uv_idle_t handle;
    mailbox_reader *reader;
    void *context;
    STAILQ_HEAD(, letter) letters;
};

static struct buffer take_first(struct mailbox *mailbox)
{
    struct letter *letter = STAILQ_FIRST(&mailbox->letters);
    struct buffer bytes = letter->bytes;
    STAILQ_REMOVE_HEAD(&mailbox->letters, next);
    free(letter);
    return bytes;
}

static void deliver_one(uv_idle_t *handle)
{
    struct mailbox *mailbox = handle->data;
    struct buffer bytes = take_first(mailbox);
    if (STAILQ_EMPTY(&mailbox->letters))
        uv_idle_stop(handle);
    struct message message;
    struct arena arena = {0};
    bool valid =
        message_decode((struct frame){buffer_text(&bytes), bytes.length}, &arena, &message);
    mailbox->reader(mailbox->context, valid ? &message : NULL);
    arena_free(&arena);
    buffer_free(&bytes);
}

struct mailbox *mailbox_new(uv_loop_t *loop, mailbox_reader *reader, void *context)
{
    struct mailbox *mailbox = xcalloc(1, sizeof *mailbox);
    *mailbox = (struct mailbox){.reader = reader, .context = context};
    STAILQ_INIT(&mailbox->letters);
    uv_idle_init(loop, &mailbox->handle);
    mailbox->handle.data = mailbox;
    return mailbox;
}

void mailbox_post(struct mailbox *mailbox, const struct message *message)
{
    struct letter *letter = xcalloc(1, sizeof *letter);
    if (message)
        message_encode(message, &letter->bytes);
    STAILQ_INSERT_TAIL(&mailbox->letters, letter, next);
    uv_idle_start(&mailbox->handle, deliver_one);
}

static void destroy(uv_handle_t *handle)
{
    struct mailbox *mailbox = handle->data;
    while (!STAILQ_EMPTY(&mailbox->letters)) {
        struct buffer bytes = take_first(mailbox);
        buffer_free(&bytes);
    }
    free(mailbox);
}

void mailbox_free(struct mailbox *mailbox)
{
    if (mailbox)
        uv_close((uv_handle_t *)&mailbox->handle, destroy);
}
