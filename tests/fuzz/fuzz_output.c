/* A worker's output, through the console and through the diagnosis. */
#include "fuzzing.h"

#include "supervise/failure/diagnosis.h"
#include "supervise/failure/early_failures.h"
#include "supervise/output/console.h"

#include <string.h>

static void discard(void *context, const char *text, size_t length)
{
    (void)context, (void)text, (void)length;
}

/* Each piece's first byte decides its length, its source and the pause after it. */
static void merge(const uint8_t *data, size_t size)
{
    struct console console = {.write = discard, .terminal = size % 2};
    struct console_source sources[2] = {{.console = &console},
                                        {.console = &console, .prefix = "> "}};
    millis now = 1;
    for (size_t at = 0, length; at < size; at += length) {
        length = data[at] % 8U + 1 < size - at ? data[at] % 8U + 1 : size - at;
        console_feed(&sources[data[at] / 8 % 2], (const char *)data + at, length, now);
        require(console_pump(&console, now) > now);
        now += data[at];
    }
    console_source_close(&sources[0]);
    console_source_close(&sources[1]);
    require(console.held == 0 && !console.waiting);
}

/* Each piece's first byte decides its length and the pause after it. */
static void scan_in_pieces(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    struct scanner scanner = {0};
    millis now = 1;
    for (size_t at = 0, length; at < size; at += length) {
        length = data[at] + 1U < size - at ? data[at] + 1U : size - at;
        scanner_feed(&scanner, (const char *)data + at, length, now);
        now += data[at] * 20;
        require(diagnose_scanned(&arena, &scanner, "", EXIT_OTHER_ERROR).excerpt.count <=
                EXCERPT_LINES);
    }
    scanner_free(&scanner);
    arena_free(&arena);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    struct diagnosis diagnosis =
        diagnose(&arena, as_text(&arena, data, size), (enum exit_kind)(size % 3));
    require(diagnosis.excerpt.count <= EXCERPT_LINES);
    for (int i = 0; i < diagnosis.excerpt.count; i++)
        require(!strpbrk(diagnosis.excerpt.items[i], "\n\r\033"));
    progress_in_output(as_text(&arena, data, size));
    scan_in_pieces(data, size);
    merge(data, size);
    arena_free(&arena);
    return 0;
}
