/* The bytes of one connection as a handshake and then frames. It does no I/O. */
#pragma once

#include "base/buffer.h"
#include "base/net/cipher.h"

enum {
    /* Until a client has shown that it has the token. */
    MAX_FIRST_FRAME = 4096
};

enum session_step {
    SESSION_WANTS_MORE,
    SESSION_OPENED, /* frames can now be sent */
    SESSION_FRAME,
    /* The rest end the session, once `out` has been sent. */
    SESSION_FOREIGN, /* the other side does not speak this protocol, or its bytes were changed */
    SESSION_OTHER_VERSION,
    SESSION_LACKS_TOKEN,
    SESSION_HAS_TOKEN,
    SESSION_OTHER_TOKEN,
};

/* The other side, for messages. */
struct session_peer {
    const char *host;
    bool is_client;
    int version; /* of its protocol */
};

struct session {
    const struct token *token;
    struct cipher cipher;
    bool opened;
    size_t max_frame_bytes;
    int their_version;
    struct buffer in;  /* append what was received */
    size_t consumed;   /* of that */
    struct buffer out; /* send it, and consume it */
};

struct frame {
    const char *data; /* valid until the next step */
    size_t length;
};

void session_begin(struct session *session, const struct token *token, bool is_server,
                   size_t max_frame_bytes);
enum session_step session_step(struct session *session, struct frame *frame);
void session_send(struct session *session, struct frame frame);
void session_free(struct session *session);

/* What is wrong with the other side, if it is Longboat and the user can put that right; or NULL. */
const char *session_explain_error(struct arena *arena, enum session_step step,
                                  struct session_peer peer);
