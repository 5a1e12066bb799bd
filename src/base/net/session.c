#include "base/net/session.h"

#include "base/secret.h"

#include <endian.h>
#include <string.h>

/* In the place of the server's first frame, this length says that the client's did not decrypt. */
static const uint32_t TOKEN_REFUSED = 0;

static void send_greeting(struct session *session, bool is_server)
{
    cipher_begin(&session->cipher, session->token, is_server);
    buffer_append(&session->out, session->cipher.greeting, GREETING_BYTES);
}

void session_begin(struct session *session, const struct token *token, bool is_server,
                   size_t max_frame_bytes)
{
    *session = (struct session){
        .token = token, .cipher.is_server = is_server, .max_frame_bytes = max_frame_bytes};
    if (!is_server)
        send_greeting(session, false);
}

static enum session_step read_greeting(struct session *session)
{
    bool is_server = session->cipher.is_server;
    const unsigned char *theirs = (const unsigned char *)buffer_text(&session->in);
    enum greeting greeting = cipher_inspect(session->token, is_server, theirs, session->in.length);
    if (greeting == GREETING_INCOMPLETE)
        return SESSION_WANTS_MORE;
    if (greeting == GREETING_FOREIGN)
        return SESSION_FOREIGN;
    /* Even one that is refused gets our greeting, from which it learns why. */
    if (is_server)
        send_greeting(session, true);
    session->their_version = cipher_version_in(theirs);
    if (greeting == GREETING_OTHER_VERSION)
        return SESSION_OTHER_VERSION;
    if (greeting != GREETING_GOOD)
        return greeting == GREETING_LACKS_TOKEN ? SESSION_LACKS_TOKEN : SESSION_HAS_TOKEN;
    session->opened = cipher_agree(&session->cipher, session->token, theirs);
    session->consumed = GREETING_BYTES;
    return session->opened ? SESSION_OPENED : SESSION_FOREIGN;
}

static enum session_step read_frame(struct session *session, struct frame *frame)
{
    bool first = session->cipher.in.count == 0;
    bool is_server = session->cipher.is_server;
    size_t available = session->in.length - session->consumed;
    uint32_t length;
    if (available < sizeof length)
        return SESSION_WANTS_MORE;
    char *start = session->in.data + session->consumed;
    memcpy(&length, start, sizeof length);
    length = be32toh(length);
    if (length == TOKEN_REFUSED && first && !is_server && session->token->given)
        return SESSION_OTHER_TOKEN;
    if (length == 0 || length > (first && is_server ? MAX_FIRST_FRAME : session->max_frame_bytes))
        return SESSION_FOREIGN;
    if (available < sizeof length + length + CIPHER_TAG_BYTES)
        return SESSION_WANTS_MORE;
    session->consumed += sizeof length + length + CIPHER_TAG_BYTES;
    *frame = (struct frame){.data = start + sizeof length, .length = length};
    if (cipher_open(&session->cipher, (unsigned char *)start + sizeof length, length))
        return SESSION_FRAME;
    if (!first || !is_server || !session->token->given)
        return SESSION_FOREIGN;
    buffer_append(&session->out, &TOKEN_REFUSED, sizeof TOKEN_REFUSED);
    return SESSION_OTHER_TOKEN;
}

enum session_step session_step(struct session *session, struct frame *frame)
{
    enum session_step step = session->opened ? read_frame(session, frame) : read_greeting(session);
    if (step == SESSION_WANTS_MORE) {
        buffer_consume(&session->in, session->consumed);
        session->consumed = 0;
    }
    return step;
}

void session_send(struct session *session, struct frame frame)
{
    static const char room_for_tag[CIPHER_TAG_BYTES];
    uint32_t length = htobe32((uint32_t)frame.length);
    buffer_append(&session->out, &length, sizeof length);
    size_t start = session->out.length;
    buffer_append(&session->out, frame.data, frame.length);
    buffer_append(&session->out, room_for_tag, sizeof room_for_tag);
    cipher_seal(&session->cipher, (unsigned char *)session->out.data + start, frame.length);
}

void session_free(struct session *session)
{
    buffer_free(&session->in);
    buffer_free(&session->out);
}

static const char *explain_other_token(struct arena *arena, struct session_peer peer)
{
    const char *command = user_token_copy_command(arena, peer.host, peer.is_client);
    if (!command)
        return "it has another token (LONGBOAT_TOKEN or --token-file)";
    return arena_printf(arena,
                        "it has another token than the per-user one here; if that host is yours "
                        "and has another home, run `%s` here, and start %s again",
                        command, peer.is_client ? "that side" : "this side");
}

const char *session_explain_error(struct arena *arena, enum session_step step,
                                  struct session_peer peer)
{
    switch (step) {
    case SESSION_OTHER_VERSION:
        return arena_printf(arena,
                            "it speaks protocol version %d, and this Longboat version %d; use the "
                            "same release on every node",
                            peer.version, PROTOCOL_VERSION);
    case SESSION_LACKS_TOKEN:
        return "it has no token, and this side has one; give --no-token or LONGBOAT_NO_TOKEN=1 to "
               "both or to neither";
    case SESSION_HAS_TOKEN:
        return "it has a token, and this side has none; give --no-token or LONGBOAT_NO_TOKEN=1 to "
               "both or to neither";
    case SESSION_OTHER_TOKEN:
        return explain_other_token(arena, peer);
    default:
        return NULL;
    }
}
