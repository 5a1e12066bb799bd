/* Carries messages within one process, as a connection would: encoded, in order, and never from
 * inside the call that posts them. */
#pragma once

#include "rendezvous/message.h"

#include <uv.h>

/* `message` is NULL for a hang-up. It may free the mailbox. */
typedef void mailbox_reader(void *context, const struct message *message);

struct mailbox;

struct mailbox *mailbox_new(uv_loop_t *loop, mailbox_reader *reader, void *context);
void mailbox_post(struct mailbox *mailbox, const struct message *message);
/* Takes NULL too. What is left in it is dropped. */
void mailbox_free(struct mailbox *mailbox);
