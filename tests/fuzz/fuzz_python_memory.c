/* The memory of another process. The input repeats through all addresses, so that every pointer
 * leads somewhere. */
#include "fuzzing.h"

#include "base/text.h"
#include "observe/stacks/line_table.h"
#include "observe/stacks/main_thread.h"

#include <string.h>

enum {
    PERIOD = 4 * MEMORY_BLOCK,
    THREADS = 2,
};

static bool read_block(void *context, uint64_t address, uint8_t *block)
{
    memcpy(block, (const uint8_t *)context + address % PERIOD, MEMORY_BLOCK);
    return address < 1ULL << 62;
}

static void read_stacks(const struct interpreter *python)
{
    uint64_t threads[THREADS];
    int count = interpreter_threads(python, threads, THREADS);
    struct arena arena = {0};
    for (int i = 0; i < count && i < THREADS; i++) {
        struct stack stack = interpreter_stack(python, &arena, threads[i], WITH_LINES).stack;
        require(stack.count <= KEPT_INNERMOST + KEPT_OUTERMOST);
        for (const struct stack_frame *frame = stack.frames; stack.count-- > 0; frame++)
            require(frame->line >= 0 && text_as_utf8(&arena, frame->file) == frame->file);
    }
    python->memory->reads_left = 3000;
    require(exception_being_handled(python, &arena, PERIOD).stack.count <= KEPT_INNERMOST);
    require(exception_left_uncaught(python, &arena).stack.count <= KEPT_INNERMOST);
    arena_free(&arena);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size < 2)
        return 0;
    int minor = MIN_PYTHON_MINOR + data[0] % (MAX_PYTHON_MINOR - MIN_PYTHON_MINOR + 1);
    require(line_table_find(&(struct line_table){minor, 1, data + 2, size - 2}, data[1]) >= 0);

    uint8_t image[PERIOD] = "xdebugpy";
    memcpy(image + 8, data + 1, size - 1 < PERIOD - 8 ? size - 1 : PERIOD - 8);
    static struct remote_memory memory;
    memory = (struct remote_memory){.read_block = read_block, .context = image, .reads_left = 3000};
    struct interpreter python;
    if (interpreter_find(&python, &memory, (struct elf_program){PERIOD + 8, 3}) == FOUND_PYTHON)
        read_stacks(&python);

    /* Past the symbols, which a fuzzer hardly ever gets right. */
    memory.reads_left = 3000;
    python = (struct interpreter){.memory = &memory, .runtime = PERIOD};
    require(layout_read(&python.layout, &memory, PERIOD, minor));
    read_stacks(&python);
    return 0;
}
