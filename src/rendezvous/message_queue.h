/* Carries messages between a coordinator and the node that hosts it, as a connection would:
 * encoded, in order, and never from inside the call that sends them. */
#pragma once

#include "rendezvous/message.h"

#include <uv.h>

/* `message` is NULL for a disconnection. It may free the queue. */
typedef void message_callback(void *context, const struct message *message);

struct message_queue;

struct message_queue *message_queue_new(uv_loop_t *loop, message_callback *on_message,
                                        void *context);
/* NULL disconnects. */
void message_queue_send(struct message_queue *queue, const struct message *message);
/* Takes NULL too. What is left in it is dropped. */
void message_queue_free(struct message_queue *queue);
