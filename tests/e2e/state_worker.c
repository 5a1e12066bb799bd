/* A worker that keeps its state through the C API. Its values follow from the step, so it can tell
 * whether a restore is right. Tests steer it with variables, and with the step in the file `hold`,
 * at which it waits. */
#include <longboat/state.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    ROWS = 12,
    STATUS_ERROR = 3,
    STATUS_WRONG_VALUES = 4,
    STATUS_FAILED_ON_PURPOSE = 5,
};

static long number(const char *name, long fallback)
{
    const char *text = getenv(name);
    return text ? strtol(text, NULL, 10) : fallback;
}

static void check(lb_status status)
{
    if (status == LB_OK)
        return;
    fprintf(stderr, "%s\n", lb_last_error());
    exit(STATUS_ERROR);
}

static void tell(const char *what, int64_t step)
{
    char name[64];
    char temporary[64];
    snprintf(name, sizeof name, "%s.%ld.%ld", what, number("LONGBOAT_GENERATION", 0),
             number("RANK", 0));
    snprintf(temporary, sizeof temporary, ".told.%d", getpid());
    FILE *file = fopen(temporary, "w");
    if (!file || fprintf(file, "%ld", (long)step) < 0 || fclose(file) || rename(temporary, name))
        abort();
}

static int is_held(int64_t step)
{
    char text[32] = "-1";
    FILE *file = fopen("hold", "r");
    if (file && (!fgets(text, sizeof text, file) | fclose(file)))
        return 1;
    return strtol(text, NULL, 10) == step;
}

/* Returns whether they had these values already. */
static int fill(const lb_tensor *tensors, int count, int64_t step)
{
    int were_right = 1;
    long skew = number("SKEW", 0) * number("RANK", 0);
    for (int i = 0; i < count; i++) {
        float *values = tensors[i].data;
        for (int64_t j = 0; j < tensors[i].shape[0]; j++) {
            float value = (float)(step * (i + 1 + (tensors[i].offset[0] + j) % 7 + skew));
            were_right &= values[j] == value;
            values[j] = value;
        }
    }
    return were_right;
}

/* With GPU=1 their addresses are as fake_cuda_copies.c has them. */
static void set_tensors(lb_state *state, const lb_tensor tensors[3])
{
    lb_tensor given[] = {tensors[0], tensors[1], tensors[2]};
    for (int i = 0; number("GPU", 0) && i < 3; i++) {
        given[i].data = (char *)given[i].data + ((size_t)1 << 54);
        given[i].flags |= LB_CUDA;
    }
    check(lb_state_set_tensors(state, given, 3));
}

int main(void)
{
    long size = number("FLOATS", 1000);
    long rows = ROWS / number("WORLD_SIZE", 1);
    int weights = LB_REPLICATED | LB_BACKGROUND | LB_FINITE;
    static float piece[ROWS];
    static float *memory;
    memory = calloc(2 * (size_t)size, sizeof *memory);
    lb_tensor tensors[] = {
        {.name = "a", .dtype = "F32", .data = memory, .flags = weights, .dims = 1, .shape = {size}},
        {.name = "b",
         .dtype = "F32",
         .data = memory + size,
         .flags = weights,
         .dims = 1,
         .shape = {size}},
        {.name = "piece",
         .dtype = "F32",
         .data = piece,
         .flags = LB_SHARDED,
         .dims = 1,
         .shape = {rows},
         .full_shape = {ROWS},
         .offset = {rows * number("RANK", 0)}},
    };
    lb_state *state;
    lb_state_options options = {.every = (int)number("EVERY", 1),
                                .save_interval = (double)number("SAVE_MS", 0) / 1000};
    check(lb_state_open(&state, getenv("DIR") ? getenv("DIR") : "saves", &options));
    tell("opened", 0);
    set_tensors(state, tensors);
    check(lb_state_restore(state));
    if (!fill(tensors, 3, lb_state_step(state)))
        return STATUS_WRONG_VALUES;
    tell("restored", lb_state_step(state));

    for (int64_t step = lb_state_step(state); step < number("STEPS", 10); step++) {
        check(lb_state_wait(state));
        if (step == number("FAIL_AFTER", -1))
            return STATUS_FAILED_ON_PURPOSE;
        if (is_held(step))
            tell("held", step);
        while (is_held(step))
            usleep(2000);
        usleep((useconds_t)number("STEP_US", 0));
        fill(tensors, 3, step + 1);
        if (step >= number("NAN_AFTER", INT32_MAX))
            memory[size / 2] = NAN;
        check(lb_state_commit(state));
        tell("made", step + 1);
    }
    if (number("CLOSES", 0)) {
        check(lb_state_close(state));
        tell("closed", access("saves/manifest.json", F_OK) == 0);
        return 0;
    }
    check(lb_state_keep(state));
    check(lb_state_free(state));
    return 0;
}
