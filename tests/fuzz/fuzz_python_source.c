/* A worker's source file, which is read to see whether an exception will end it. */
#include "fuzzing.h"

#include "observe/stacks/source.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    struct strlist types = strlist_split(&arena, "KeyError,LookupError,Exception", ',');
    const char *source = as_text(&arena, data, size);
    require(!source_propagates(source, 0, FRAME_IS_CALLER, &types));
    for (int line = 1; line < 12; line++)
        for (enum frame_role role = FRAME_HANDLES; role <= FRAME_IS_CALLER; role++)
            source_propagates(source, line, role, &types);
    arena_free(&arena);
    return 0;
}
