/* A worker's error file. */
#include "fuzzing.h"

#include "supervise/failure/error_file.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    const char *text = as_text(&arena, data, size);
    const char *message = error_file_parse(&arena, text);
    require(!message || *message);
    arena_free(&arena);
    return 0;
}
