/* The archive stream in which a job's files travel, which must parse alike however it is cut. */
#include "fuzzing.h"

#include "base/text.h"
#include "submit/archive.h"

#include <string.h>

/* Writes down all that it finds, and whether it ends in an error. */
static void parse(const struct buffer *stream, size_t chunk_size, struct buffer *trace)
{
    struct archive_parser parser = {0};
    struct error error = {0};
    for (size_t at = 0; at < stream->length && !error.kind; at += chunk_size) {
        parser.input = stream->data + at;
        parser.input_length = stream->length - at < chunk_size ? stream->length - at : chunk_size;
        for (struct archive_item item; archive_next(&parser, &item, &error);) {
            if (!item.name) {
                buffer_append(trace, item.bytes, item.length);
                continue;
            }
            require(*item.name != '/' && !text_starts(item.name, "../") &&
                    !strstr(item.name, "/../"));
            require((item.mode & ~(mode_t)ACCESSPERMS) == 0);
            buffer_printf(trace, "[%s %lld]", item.name, (long long)item.modified);
        }
    }
    buffer_printf(trace, "[%d]", error.kind);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const char *const starts[] = {"longboat-files 1", "longboat-files 2", NULL};
    for (size_t i = 0; size > 0 && i < COUNT_OF(starts); i++) {
        struct buffer stream = {0}, whole = {0}, cut = {0};
        if (starts[i])
            buffer_append(&stream, starts[i], strlen(starts[i]) + 1);
        buffer_append(&stream, data, size);
        parse(&stream, stream.length, &whole);
        parse(&stream, 1 + data[0] % 7, &cut);
        require(whole.length == cut.length && memcmp(whole.data, cut.data, cut.length) == 0);
        buffer_free(&stream);
        buffer_free(&whole);
        buffer_free(&cut);
    }
    return 0;
}
