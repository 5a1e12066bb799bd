#include "observe/stacks/frames.h"

#include "base/text.h"

#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

/* Where a process waits for other ranks: part of a path, and the start of a function's name. */
static const struct {
    const char *path, *function;
} waits[] = {
    {"/torch/distributed/distributed_c10d.py", ""},
    {"/torch/distributed/c10d_logger.py", ""},
    {"/torch/distributed/rendezvous.py", ""},
    {"/torch/distributed/utils.py", ""},
    {"/torch/distributed/device_mesh.py", ""},
    {"/torch/distributed/_functional_collectives", ""},
    {"/torch/distributed/_composable/", ""},
    {"/torch/distributed/algorithms/", ""},
    {"/torch/distributed/fsdp/", ""},
    {"/torch/distributed/nn/", ""},
    {"/torch/distributed/optim/", ""},
    {"/torch/distributed/pipelining/", ""},
    {"/torch/distributed/rpc/", ""},
    {"/torch/distributed/tensor/", ""},
    {"/torch/nn/parallel/distributed.py", ""},
    {"/torch/autograd/graph.py", "_engine_run_backward"},
    {"/torch/autograd/__init__.py", "backward"},
    {"/torch/cuda/", "synchronize"},
    {"/paddle/distributed/communication/", ""},
    {"/paddle/distributed/collective.py", ""},
    {"/paddle/distributed/parallel.py", ""},
    {"/paddle/distributed/rpc/", ""},
    {"/paddle/distributed/fleet/fleet.py", "init"},
    {"/paddle/distributed/fleet/fleet.py", "barrier"},
    {"/paddle/distributed/fleet/base/role_maker.py", ""},
    {"/paddle/distributed/fleet/meta_parallel/", ""},
    {"/paddle/distributed/fleet/utils/hybrid_parallel_util.py", ""},
    {"/paddle/distributed/ps/the_one_ps.py", ""},
    {"/paddle/base/dygraph/tensor_patch_methods.py", "backward"},
    {"/paddle/autograd/backward_mode.py", "backward"},
    {"/paddle/device/", "synchronize"},
    {"/longboat/fleet.py", "barrier_"},
    {"/longboat/fleet.py", "init_"},
    {"/longboat/fleet.py", "stop"},
};

static bool is_under(const struct stack_frame *frame, const char *const *paths)
{
    for (; *paths; paths++)
        if (strstr(frame->file, *paths))
            return true;
    return false;
}

static bool is_package(const struct stack_frame *frame)
{
    static const char *const paths[] = {"/site-packages/", "/dist-packages/", "/python/longboat/",
                                        NULL};
    return is_under(frame, paths);
}

/* The standard library, and the import hooks that come with --standby. */
static bool is_standard(const struct stack_frame *frame)
{
    const char *temporary = strstr(frame->file, "/longboat-");
    if (temporary && strstr(temporary, "/standby/"))
        return true;
    static const char *const paths[] = {"/lib/python3.", "/lib64/python3.", "<frozen ", NULL};
    return is_under(frame, paths) && !is_package(frame);
}

static bool is_wait(const struct stack_frame *frame)
{
    for (size_t i = 0; i < COUNT_OF(waits); i++)
        if (text_starts(frame->function, waits[i].function) && strstr(frame->file, waits[i].path))
            return true;
    return false;
}

static bool is_own(const struct stack_frame *frame)
{
    /* A framework may be installed from its source directory. */
    static const char *const frameworks[] = {"/torch/nn/", "/torch/utils/", "/torch/_tensor.py",
                                             "<decorator-gen", NULL};
    return !is_package(frame) && !is_standard(frame) && !is_under(frame, frameworks) &&
           !is_wait(frame);
}

/* Whether it only passes a call on, and so says nothing of what is being done. */
static bool is_wrapper(const struct stack_frame *frame)
{
    static const char *const paths[] = {"/torch/_ops.py", "/torch/futures/",
                                        "/torch/utils/_contextlib.py", "/longboat/_", NULL};
    return is_standard(frame) || is_under(frame, paths);
}

static bool is_public(const struct stack_frame *frame)
{
    return frame->function[0] != '_' && frame->function[0] != '<' &&
           !strstr(frame->function, "wrap");
}

static bool is_import(const struct stack_frame *frame)
{
    return text_starts(frame->file, "<frozen importlib");
}

const char *frame_base_name(const struct stack_frame *frame)
{
    const char *slash = strrchr(frame->file, '/');
    return slash ? slash + 1 : frame->file;
}

int stack_own_frame(struct stack stack)
{
    for (int i = 0; i < stack.count; i++)
        if (is_own(&stack.frames[i]))
            return i;
    for (int i = 0; i < stack.count; i++)
        if (!is_wrapper(&stack.frames[i]) && !is_wait(&stack.frames[i]))
            return i;
    return stack.count > 0 ? 0 : -1;
}

/* Only the innermost frames count: DDP's forward() is further out whenever a model computes. */
const char *stack_collective(struct stack stack)
{
    const char *name = NULL;
    for (int i = 0; i < stack.count; i++) {
        const struct stack_frame *frame = &stack.frames[i];
        if (is_import(frame))
            return NULL;
        if (is_wait(frame))
            name = !name || is_public(frame) ? frame->function : name;
        else if (!is_wrapper(frame))
            break;
    }
    return name;
}

bool stack_awaits_loader(struct stack stack)
{
    static const char *const paths[] = {"/torch/utils/data/dataloader.py",
                                        "/paddle/io/dataloader/dataloader_iter.py", NULL};
    for (int i = 0; i < stack.count; i++)
        if (!is_standard(&stack.frames[i]))
            return is_under(&stack.frames[i], paths);
    return false;
}

bool stack_is_idle_helper(struct stack stack)
{
    static const char *const paths[] = {"/threading.py",
                                        "/selectors.py",
                                        "/socket.py",
                                        "/concurrent/futures/thread.py",
                                        "/multiprocessing/connection.py",
                                        NULL};
    for (int i = 0; i < stack.count; i++)
        if (is_own(&stack.frames[i]) || is_wait(&stack.frames[i]))
            return false;
    /* Thread.run() is innermost while its target is a C function, which may do anything. */
    return stack.count > 0 && is_standard(&stack.frames[0]) && is_under(&stack.frames[0], paths) &&
           !text_equal(stack.frames[0].function, "run");
}

enum loader_state stack_trim_to_loader_task(struct stack *stack)
{
    bool has_task = false;
    for (int i = 0; i < stack->count; i++) {
        if (text_equal(stack->frames[i].function, "_worker_loop")) {
            stack->count = has_task ? i : stack->count;
            return has_task ? LOADER_BUSY : LOADER_IDLE;
        }
        has_task |= !is_standard(&stack->frames[i]);
    }
    return NOT_A_LOADER;
}

uint64_t hash_number(uint64_t hash, uint64_t number)
{
    return XXH64(&number, sizeof number, hash);
}

uint64_t hash_text(uint64_t hash, const char *text)
{
    return XXH64(text, strlen(text), hash);
}
