/* Bytes from a stranger, in pieces, at either end of a connection. */
#include "fuzzing.h"

#include "base/net/session.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size < 1)
        return 0;
    struct token token;
    struct session session;
    size_t piece = 1 + (data[0] >> 2);
    token_make(&token, data[0] & 2 ? "token" : NULL);
    session_begin(&session, &token, data[0] & 1, 1000);
    enum session_step step = SESSION_WANTS_MORE;
    for (size_t at = 1; at < size && step == SESSION_WANTS_MORE; at += piece) {
        buffer_append(&session.in, data + at, size - at < piece ? size - at : piece);
        while ((step = session_step(&session, &(struct frame){0})) == SESSION_OPENED)
            continue;
        require(step != SESSION_FRAME);
        require(session.in.length <= GREETING_BYTES + MAX_FIRST_FRAME + 100);
    }
    session_free(&session);
    return 0;
}
