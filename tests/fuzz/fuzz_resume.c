/* resume.json, which is also what launchers carry from one generation to the next. */
#include "fuzzing.h"

#include "base/text.h"
#include "ps/checkpoint/resume.h"

static void check(struct arena *arena, const char *text)
{
    struct resume_state state;
    struct error error = {0};
    if (!resume_parse(&state, arena, text, "resume.json", &error)) {
        require(error.kind);
        return;
    }
    const char *written = resume_format(&state, arena);
    require(resume_parse(&state, arena, written, "resume.json", &error));
    require(text_equal(written, resume_format(&state, arena)));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    const char *text = as_text(&arena, data, size);
    check(&arena, text);
    check(&arena,
          arena_printf(&arena, "{\"format\":\"longboat-resume\",\"version\":1,\"job_plan\":[{%s}]}",
                       text));
    arena_free(&arena);
    return 0;
}
