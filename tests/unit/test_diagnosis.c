#include "testing.h"

#include "base/buffer.h"
#include "supervise/failure/diagnosis.h"

#include <string.h>

#define TRACE "Traceback (most recent call last):\n  File \"t.py\", line 1, in <module>\n    f()\n"
#define CLOSED \
    "RuntimeError: [gloo/transport/tcp/pair.cc:1] Connection closed by peer [10.0.0.1]:5\n"
#define THEN "\nDuring handling of the above exception, another exception occurred:\n\n"
#define ABORT "terminate called after throwing an instance of 'c10::DistBackendError'\n  what():  "

static struct arena arena;

TEST(symptoms)
{
    static const struct {
        const char *output;
        enum symptom symptom;
    } cases[] = {
        {"", SYMPTOM_NONE},
        {TRACE CLOSED, SYMPTOM_PEER_LOST},
        {TRACE "RuntimeError: [gloo/pair.cc:1] Read error [::1]:4: Connection reset by peer\n",
         SYMPTOM_PEER_LOST},
        {TRACE "torch.distributed.DistBackendError: NCCL error in: x.cpp:1\nncclRemoteError: A "
               "call failed\n",
         SYMPTOM_PEER_LOST},
        {TRACE "torch.distributed.DistNetworkError: Failed to recv, got 0 bytes.\n",
         SYMPTOM_PEER_LOST},
        {TRACE "RuntimeError: [gloo/pair.cc:584] TIMEOUT self_rank = 0 pair_rank = 1\n",
         SYMPTOM_PEER_LATE},
        {TRACE "RuntimeError: Timed out waiting 40ms for recv operation to complete\n",
         SYMPTOM_PEER_LATE},
        {ABORT "Watchdog caught collective operation timeout\nframe #0: a\nframe #1: b\n",
         SYMPTOM_PEER_LATE},
        {TRACE "BrokenPipeError: [Errno 32] Broken pipe\n", SYMPTOM_CONNECTION},
        {"recv: connection reset by peer\n", SYMPTOM_CONNECTION},
        {TRACE CLOSED THEN TRACE "RuntimeError: step failed\n", SYMPTOM_PEER_LOST},
        {TRACE CLOSED "Exception ignored in: <function f>\n" TRACE "KeyError: 1\n",
         SYMPTOM_PEER_LOST},
        {TRACE "ValueError: (InvalidArgument) TCP connection reset by peer.\n", SYMPTOM_PEER_LOST},
        {TRACE "ValueError: (InvalidArgument) TCPStore timeouted\n", SYMPTOM_PEER_LATE},
        /* A rank's own errors, however much they look like a victim's. */
        {"Retrying after connection reset\nloss is NaN\n", SYMPTOM_NONE},
        {TRACE "ValueError: bad timeout for gloo\n", SYMPTOM_NONE},
        {TRACE "RuntimeError: DataLoader timed out after 5 seconds\n", SYMPTOM_NONE},
        {TRACE "torch.distributed.DistNetworkError: timeout; EADDRINUSE\n", SYMPTOM_NONE},
        {TRACE "RuntimeError: NCCL error: unhandled cuda error\nout of memory\n", SYMPTOM_NONE},
        {TRACE "KeyError: 1\n" THEN TRACE CLOSED, SYMPTOM_NONE},
        {TRACE "KeyError: 1\n[W TCPStore.cpp] recvValue failed: Connection reset by peer\n",
         SYMPTOM_NONE},
        {TRACE "KeyError: 1\n" ABORT CLOSED, SYMPTOM_NONE},
        {TRACE "KeyError: 1\nException in thread pin:\n" TRACE "ConnectionResetError: 1\n",
         SYMPTOM_NONE},
        {TRACE CLOSED "retrying\n" TRACE "KeyError: 1\n", SYMPTOM_NONE},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        enum symptom symptom = diagnose(&arena, cases[i].output, EXIT_STATUS_1).symptom;
        if (symptom != cases[i].symptom)
            print_error("for:\n%s", cases[i].output);
        assert_int_equal(symptom, cases[i].symptom);
    }
}

static const char *excerpt_of(const char *output)
{
    struct diagnosis diagnosis = diagnose(&arena, output, EXIT_STATUS_1);
    return strlist_join(&arena, &diagnosis.excerpt, "|");
}

TEST(the_excerpt_has_the_users_frame_and_the_innermost)
{
    assert_string_equal(excerpt_of("\r 5%|#[rank3]: Traceback (most recent call last):\r\n"
                                   "[rank3]:   File \"t.py\", line 9, in main\r\n"
                                   "[rank3]:     step()\r\n"
                                   "[rank3]:   File \"/v/site-packages/a.py\", line 1, in a\r\n"
                                   "[rank3]:   File \"/v/site-packages/b.py\", line 2, in b\r\n"
                                   "[rank3]: \033[31mKeyError\033[0m: 1\r\n"),
                        "File \"t.py\", line 9, in main|  step()|File \"/v/site-packages/b.py\", "
                        "line 2, in b|KeyError: 1");
}

TEST(a_syntax_error_has_no_header)
{
    struct diagnosis diagnosis = diagnose(
        &arena, "  File \"t.py\", line 1\n    )\n    ^\nSyntaxError: unmatched\n", EXIT_STATUS_1);
    assert_string_equal(diagnosis.exception, "SyntaxError: unmatched");
    assert_true(diagnosis.ends_in_exception);
}

static const char *with_lines_after(const char *start, int count)
{
    struct buffer output = {0};
    buffer_add(&output, start);
    for (int step = 0; step < count; step++)
        buffer_printf(&output, "step %d\n", step);
    return buffer_finish(&output, &arena);
}

TEST(an_exception_that_was_handled_is_passed_over)
{
    const char *in_a_function =
        "Traceback (most recent call last):\n  File \"t.py\", line 4, in load\n" CLOSED;
    struct diagnosis diagnosis =
        diagnose(&arena, with_lines_after(in_a_function, 30), EXIT_STATUS_1);
    assert_null(diagnosis.exception);
    assert_int_equal(diagnosis.symptom, SYMPTOM_NONE);
    assert_string_equal(diagnosis.excerpt.items[EXCERPT_LINES - 1], "step 29");
    assert_null(diagnose(&arena, with_lines_after(TRACE CLOSED, 30), EXIT_OTHER_ERROR).exception);
    assert_null(diagnose(&arena, in_a_function, EXIT_KILLED_OR_RUNNING).exception);
    assert_null(
        diagnose(&arena, "ERROR:root:no checkpoint\n" TRACE "KeyError: 1\n", EXIT_KILLED_OR_RUNNING)
            .exception);
}

TEST(exit_handlers_do_not_bury_an_uncaught_exception)
{
    struct diagnosis diagnosis =
        diagnose(&arena, with_lines_after(TRACE CLOSED, 200), EXIT_STATUS_1);
    assert_int_equal(diagnosis.symptom, SYMPTOM_PEER_LOST);
    assert_string_equal(diagnosis.excerpt.items[EXCERPT_LINES - 1], "step 199");
}

static struct diagnosis after_training_on(const char *errors, int minutes, enum exit_kind exit_kind)
{
    return diagnosis_choose(diagnose(&arena, "step 9\nloss is NaN\n", exit_kind),
                            diagnose(&arena, errors, exit_kind), (millis)minutes * 60 * 1000,
                            exit_kind);
}

TEST(an_error_that_training_went_on_from_makes_no_victim)
{
    const char *retried = "download failed: connection reset by peer\n";
    struct diagnosis diagnosis = after_training_on(retried, 60, EXIT_STATUS_1);
    assert_int_equal(diagnosis.symptom, SYMPTOM_NONE);
    assert_string_equal(diagnosis.excerpt.items[1], "loss is NaN");
    assert_null(after_training_on(TRACE CLOSED, 60, EXIT_OTHER_ERROR).exception);

    assert_int_equal(after_training_on(retried, 0, EXIT_STATUS_1).symptom, SYMPTOM_CONNECTION);
    assert_int_equal(after_training_on(TRACE CLOSED, 2, EXIT_OTHER_ERROR).symptom,
                     SYMPTOM_PEER_LOST);
    assert_int_equal(after_training_on(TRACE CLOSED, 60, EXIT_STATUS_1).symptom, SYMPTOM_PEER_LOST);
}

/* Each item is one write of a thread. */
TEST(a_paddle_loaders_error_is_found_however_the_two_threads_are_mixed)
{
    static const char *const threads[2][12] = {
        {"Exception in thread Thread-1 (_thread_loop):\n", "Traceback (most recent call last):\n",
         "  File \"threading.py\", line 1, in run\n", "    self.run()\n",
         "  File \"worker.py\", line 2, in reraise\n", "    raise self.exc_type(msg)\n",
         ("ValueError: DataLoader worker(1) caught ValueError with message:\n"
          "Traceback (most recent call last):\n  File \"t.py\", line 3, in __getitem__\n"
          "    raise ValueError\nValueError: corrupt sample 17\n\n")},
        {"Traceback (most recent call last):\n", "  File \"t.py\", line 9, in <module>\n", "    ",
         "next(batches)", "\n",
         "  File \"iter.py\", line 8, in __next__\n    self._reader.read_next_list()[0]\n",
         ("SystemError: (Fatal) Blocking queue is killed because the data reader raises an "
          "exception.\n  [Hint: Expected killed_ != true]\n\n")},
    };
    for (uint64_t seed = 1; seed <= 2000; seed++) {
        struct buffer output = {0};
        uint64_t random = seed;
        for (int done[2] = {0}; threads[0][done[0]] || threads[1][done[1]];) {
            unsigned thread = pick(&random, 2);
            if (threads[thread][done[thread]])
                buffer_add(&output, threads[thread][done[thread]++]);
        }
        const char *text = buffer_finish(&output, &arena);
        const char *excerpt = excerpt_of(text);
        if (!strstr(excerpt, "ValueError: corrupt sample 17"))
            print_error("for:\n%s", text);
        assert_contains(excerpt, "ValueError: corrupt sample 17");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(symptoms),
        cmocka_unit_test(the_excerpt_has_the_users_frame_and_the_innermost),
        cmocka_unit_test(a_syntax_error_has_no_header),
        cmocka_unit_test(a_paddle_loaders_error_is_found_however_the_two_threads_are_mixed),
        cmocka_unit_test(an_exception_that_was_handled_is_passed_over),
        cmocka_unit_test(exit_handlers_do_not_bury_an_uncaught_exception),
        cmocka_unit_test(an_error_that_training_went_on_from_makes_no_victim),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
