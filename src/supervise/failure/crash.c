#include "supervise/failure/crash.h"

#include "base/text.h"
#include "supervise/failure/output_line.h"
#include "supervise/failure/traceback.h"

#include <string.h>

enum {
    /* The messages of one crash come within this time. */
    MAX_CRASH_TIME = 5000
};

void crash_free(struct crash *crash)
{
    buffer_free(&crash->message);
    buffer_free(&crash->fault);
    frame_quote_free(&crash->frames);
    *crash = (struct crash){0};
}

static void begin(struct crash *crash, millis now)
{
    crash_free(crash);
    crash->began_at = now;
}

static bool read_in_dump(struct crash *crash, const char *line)
{
    struct printed_frame frame;
    /* A free-threaded build shows only the thread that crashed, as "Stack". */
    bool is_current = text_starts(line, "Current thread 0x") || text_starts(line, "Stack (most");
    if (is_current || text_starts(line, "Thread 0x")) {
        /* The main thread is the last. */
        crash->keeps_frames = !crash->knows_thread;
        crash->knows_thread |= is_current;
        if (crash->keeps_frames)
            frame_quote_free(&crash->frames);
        return true;
    }
    crash->was_in_script |= text_ends(line, " in <module>");
    if (crash->keeps_frames && frame_parse(line, &frame))
        frame_quote_add_caller(&crash->frames, frame);
    return *line == ' ' || *line == '<' || text_starts(line, "Extension modules") ||
           text_starts(line, "Current thread's");
}

bool crash_read(struct crash *crash, const char *line, millis now)
{
    static const char THROWN[] = "terminate called after throwing an instance of '";
    bool is_recent = crash->began_at && now - crash->began_at < MAX_CRASH_TIME;
    const char *what = strstr(line, "what():");
    const char *fault = strstr(line, "Fatal Python error: ");
    const char *type = strstr(line, THROWN);
    if (type) {
        begin(crash, now);
        type += strlen(THROWN);
        buffer_printf(&crash->message, "%.*s", (int)strcspn(type, "'"), type);
    } else if (what) {
        if (!is_recent || crash->message_lines > 0 || crash->fault.length > 0)
            begin(crash, now);
        what += strlen("what():");
        buffer_printf(&crash->message, "%s%s", crash->message.length ? ": " : "",
                      what + strspn(what, " "));
        crash->message_lines = 1;
    } else if (fault) {
        if (!is_recent || crash->fault.length > 0)
            begin(crash, now);
        buffer_add(&crash->fault, fault);
        crash->lines_after = 0;
        crash->is_in_dump = true;
        return true;
    } else if (text_starts(line, "FatalError: `") && !strstr(line, "Termination signal")) {
        if (!is_recent)
            begin(crash, now);
        if (crash->fault.length == 0)
            buffer_add(&crash->fault, line);
    } else if (is_recent && crash->is_in_dump && read_in_dump(crash, line)) {
        return true;
    } else if (crash->began_at && *line != ' ' && !line_is_library_output(line)) {
        crash->lines_after++;
        if (crash->message_lines > 0 && crash->message_lines < MESSAGE_LINES &&
            crash->fault.length == 0) {
            buffer_printf(&crash->message, "\n%s", line);
            crash->message_lines++;
        }
    }
    return false;
}
