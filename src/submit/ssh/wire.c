#include "submit/ssh/wire.h"

#include <ctype.h>
#include <endian.h>
#include <errno.h>
#include <string.h>
#include <unistd.h>

enum {
    HEADER_BYTES = 1 + sizeof(uint32_t),
    MAX_PACKET = 16 << 20,
    BEATS_IN_A_TIMEOUT = 10,
};

void wire_send(struct wire *wire, enum packet_kind kind, const void *data, size_t length)
{
    uint32_t size = htole32((uint32_t)length);
    buffer_append(&wire->unsent, &(char){(char)kind}, 1);
    buffer_append(&wire->unsent, &size, sizeof size);
    if (length > 0)
        buffer_append(&wire->unsent, data, length);
}

void wire_send_json(struct wire *wire, enum packet_kind kind, json_t *json)
{
    struct arena arena = {0};
    const char *text = json_finish(json, &arena);
    wire_send(wire, kind, text, strlen(text));
    arena_free(&arena);
}

millis wire_beat(struct wire *wire, millis link_timeout)
{
    if (clock_now() >= wire->beat_at) {
        wire->beat_at = clock_now() + link_timeout / BEATS_IN_A_TIMEOUT;
        if (wire->unsent.length == 0)
            wire_send(wire, PACKET_BEAT, NULL, 0);
    }
    return wire->beat_at;
}

bool wire_flush(struct wire *wire)
{
    if (wire->unsent.length == 0)
        return false;
    ssize_t length = write(wire->out, wire->unsent.data, wire->unsent.length);
    if (length > 0)
        buffer_consume(&wire->unsent, (size_t)length);
    else if (errno != EAGAIN && errno != EINTR) /* the end of the input will tell of it */
        buffer_consume(&wire->unsent, wire->unsent.length);
    return length > 0;
}

void wire_receive(struct wire *wire)
{
    char bytes[WIRE_PIECE];
    if (wire->taken > 0)
        buffer_consume(&wire->received, wire->taken);
    wire->taken = 0;
    ssize_t length = wire->has_ended ? 0 : read(wire->in, bytes, sizeof bytes);
    if (length > 0) {
        buffer_append(&wire->received, bytes, (size_t)length);
        wire->heard_at = clock_now();
    } else if (length == 0 || (errno != EAGAIN && errno != EINTR)) {
        wire->has_ended = true;
    }
}

bool wire_take(struct wire *wire, struct packet *packet)
{
    for (size_t left; (left = wire->received.length - wire->taken) >= HEADER_BYTES;) {
        const char *start = wire->received.data + wire->taken;
        uint32_t size;
        memcpy(&size, start + 1, sizeof size);
        size = le32toh(size);
        wire->has_ended |= !isalpha((unsigned char)*start) || size > MAX_PACKET;
        if (!isalpha((unsigned char)*start) || size > left - HEADER_BYTES)
            return false;
        wire->taken += HEADER_BYTES + size;
        *packet = (struct packet){(enum packet_kind) * start, start + HEADER_BYTES, size};
        if (packet->kind != PACKET_BEAT)
            return true;
    }
    return false;
}

void wire_free(struct wire *wire)
{
    buffer_free(&wire->received);
    buffer_free(&wire->unsent);
    *wire = (struct wire){.in = -1, .out = -1, .has_ended = true};
}

json_t *packet_json(struct packet packet)
{
    json_t *json = json_loadb(packet.data, packet.length, 0, NULL);
    return json ? json : json_object();
}
