#include "testing.h"

#include "base/buffer.h"
#include "base/subprocess.h"

#include <signal.h>
#include <unistd.h>

static struct arena arena;
static struct error error;

static bool run_shell(const char *script, struct subprocess_options options,
                      struct subprocess_result *result)
{
    options.argv = ARGV("sh", "-c", script);
    return subprocess_check(&arena, options, result, &error);
}

TEST(input_and_output_flow_at_once_and_unread_input_is_dropped)
{
    size_t length = 1 << 20;
    struct subprocess_options options = {.input = arena_alloc(&arena, length, 1),
                                         .input_length = length};
    struct subprocess_result result;
    assert_true(run_shell("cat", options, &result));
    assert_int_equal(result.output_length, length);
    assert_true(run_shell("true", options, NULL));
}

TEST(each_failure_has_its_kind)
{
    struct subprocess_result result;
    assert_false(run_shell("echo no >&2; exit 3", (struct subprocess_options){0}, &result));
    assert_int_equal(result.status, 3);
    assert_string_equal(error.message, "sh failed with status 3: no");
    assert_false(run_shell("exec sleep 1000", (struct subprocess_options){.timeout = 10}, NULL));
    assert_int_equal(error.kind, ERROR_TIMED_OUT);
    assert_false(subprocess_run(&arena, (struct subprocess_options){.argv = ARGV("no-such-tool")},
                                NULL, &error));
    assert_int_equal(error.kind, ERROR_NOT_FOUND);

    int ends[2];
    assert_int_equal(pipe(ends), 0);
    close(ends[1]);
    assert_false(
        run_shell("exec sleep 1000", (struct subprocess_options){.cancel_fd = ends[0]}, NULL));
    assert_int_equal(error.kind, ERROR_INTERRUPTED);
    close(ends[0]);
}

static int exit_with_mask(void *unused)
{
    (void)unused;
    sigset_t mask;
    sigprocmask(SIG_BLOCK, NULL, &mask);
    return 10 + sigismember(&mask, SIGUSR1);
}

TEST(a_function_runs_with_no_signal_blocked)
{
    sigset_t blocked, before;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGUSR1);
    sigprocmask(SIG_BLOCK, &blocked, &before);
    pid_t pid =
        subprocess_spawn(&(struct subprocess_options){.function = exit_with_mask}, NULL, &error);
    sigprocmask(SIG_SETMASK, &before, NULL);
    assert_int_equal(subprocess_wait(pid), 10);
}

struct observed_child {
    struct subprocess *process;
    struct buffer output;
    int status;
    bool was_killed;
};

static void on_output(void *context, int fd, const char *bytes, size_t length)
{
    (void)fd;
    buffer_append(&((struct observed_child *)context)->output, bytes, length);
}

static void on_child_exit(void *context, int status, bool was_killed)
{
    struct observed_child *child = context;
    child->status = status;
    child->was_killed = was_killed;
    subprocess_free(child->process);
}

/* The exit is reported only once the pipe has closed, and so proves that the sleep is gone. */
TEST(a_paused_child_loses_no_output_and_its_group_ends_with_it)
{
    static const struct subprocess_handlers handlers = {.on_output = on_output,
                                                        .on_exit = on_child_exit};
    struct subprocess_options options = {.argv =
                                             ARGV("sh", "-c", "sleep 1000 & echo last; kill -9 $$"),
                                         .pipes = SUBPROCESS_STDOUT,
                                         .new_session = true,
                                         .drain_timeout = INT32_MAX};
    struct observed_child child = {0};
    uv_loop_t loop;
    uv_loop_init(&loop);
    child.process = subprocess_start(&loop, &options, &handlers, &child, &error);
    subprocess_pause(child.process, true);
    uv_run(&loop, UV_RUN_DEFAULT);
    assert_int_equal(uv_loop_close(&loop), 0);
    assert_true(child.was_killed && child.status == STATUS_SIGNAL_BASE + SIGKILL);
    assert_string_equal(buffer_finish(&child.output, &arena), "last\n");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(input_and_output_flow_at_once_and_unread_input_is_dropped),
        cmocka_unit_test(each_failure_has_its_kind),
        cmocka_unit_test(a_function_runs_with_no_signal_blocked),
        cmocka_unit_test(a_paused_child_loses_no_output_and_its_group_ends_with_it),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    arena_free(&arena);
    return failures;
}
