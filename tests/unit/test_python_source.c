#include "testing.h"

#include "observe/stacks/source.h"

#define IN_TRY "try:\n    HERE\n"
#define IN_FINALLY "try:\n    f()\nfinally:\n    HERE\n"
#define IN_EXCEPT "try:\n    f()\nexcept KeyError:\n    HERE\n"

static const struct {
    bool propagates;
    enum frame_role role;
    const char *source;
} cases[] = {
    {true, FRAME_HANDLES, IN_FINALLY},
    {true, FRAME_HANDLES, "try: f()\nfinally: HERE\n"},
    {true, FRAME_HANDLES, "try:\r\n\tf()\r\nfinally:\r\n\tg(1,\r\nHERE)\r\n"},
    {true, FRAME_HANDLES,
     "try:\n  f()\nfinally:\n  '''\nreturn\n''' # return\n  x = \\\n1\n  HERE\n"},
    {true, FRAME_HANDLES, IN_FINALLY "    for t in threads:\n        break\n"},
    {false, FRAME_HANDLES, IN_FINALLY "    return 1\n"},
    {false, FRAME_HANDLES, IN_FINALLY "    if retry:\n        continue\n"},
    {true, FRAME_HANDLES, IN_EXCEPT "    raise\n"},
    {true, FRAME_HANDLES, IN_EXCEPT "    sys.exit(1)\n"},
    {false, FRAME_HANDLES, IN_EXCEPT},
    {false, FRAME_HANDLES, IN_EXCEPT "    raise RetryError from error\n"},
    {false, FRAME_HANDLES, IN_EXCEPT "    sys.exit(0)\n"},
    {false, FRAME_HANDLES, IN_EXCEPT "    raise SystemExit\n"},
    {false, FRAME_HANDLES, IN_EXCEPT "    if fatal:\n        raise\n"},
    {false, FRAME_HANDLES, IN_EXCEPT "    if fatal: raise\n"},
    {false, FRAME_HANDLES, "try:\n  try:\n    f()\n  finally:\n    HERE\nexcept:\n  pass\n"},
    {false, FRAME_HANDLES, "HERE\n"},
    {true, FRAME_HANDLES, "with open(HERE):\n    f()\n"},
    {true, FRAME_CALLS_EXIT, "with pool:\n    HERE\n"},
    {true, FRAME_IS_EXIT,
     "def __exit__(self):\n    HERE\n    return False\ndef g():\n    return 1\n"},
    {false, FRAME_IS_EXIT, "def __exit__(self, kind):\n    HERE\n    return kind is KeyError\n"},
    {true, FRAME_IS_CALLER, "HERE\n"},
    {true, FRAME_IS_CALLER, IN_TRY "except (os.OSError, KeyboardInterrupt) as error:\n    pass\n"},
    {true, FRAME_IS_CALLER,
     IN_TRY "except BaseException:\n    log()\n    raise\nelse:\n    pass\n"},
    {true, FRAME_IS_CALLER, "try:\n  def f():\n    HERE\nexcept:\n  pass\n"},
    {false, FRAME_IS_CALLER, IN_TRY "except OSError:\n    raise\nexcept LookupError:\n    pass\n"},
    {false, FRAME_IS_CALLER, IN_TRY "except* Exception:\n    pass\n"},
    {false, FRAME_IS_CALLER, IN_TRY "except self.retried:\n    pass\n"},
    {false, FRAME_IS_CALLER, IN_TRY "finally:\n    return\n"},
    {false, FRAME_IS_CALLER, "with contextlib.suppress(KeyError):\n    HERE\n"},
    {false, FRAME_HANDLES, IN_FINALLY "    sys.exit(0)\n"},
    {false, FRAME_HANDLES, IN_EXCEPT "    if harmless:\n        sys.exit()\n    raise\n"},
    {false, FRAME_IS_CALLER, IN_TRY "except* ValueError:\n    pass\n"},
    {false, FRAME_IS_CALLER, "RetryError = (KeyError,)\n" IN_TRY "except RetryError:\n    pass\n"},
    {false, FRAME_IS_CALLER, "from a import B as BError\n" IN_TRY "except BError:\n    pass\n"},

    {false, FRAME_IS_CALLER, "for attempt in Retrying():\n  with attempt:\n    HERE\n"},
    {false, FRAME_IS_CALLER, "with open(a) as f, errors.ignored():\n    HERE\n"},
    {false, FRAME_HANDLES, "with attempt: HERE\n"},
    {false, FRAME_CALLS_EXIT, "with attempt:\n  with pool:\n    HERE\n"},
    {false, FRAME_CALLS_EXIT, "with attempt, ThreadPoolExecutor():\n    HERE\n"},
    {true, FRAME_IS_CALLER, "with torch.no_grad(), open(a[1:], mode) as f:\n    HERE\n"},
    {true, FRAME_IS_CALLER, "with (\n  open(a) as f,\n  self.lock,\n):\n    HERE\n"},
    {true, FRAME_IS_CALLER, "def job():\n try:\n  yield\n finally:\n  f()\nwith job():\n HERE\n"},
    {false, FRAME_IS_CALLER, "def open():\n try:\n  yield\n except:\n  f()\nwith open():\n HERE\n"},
    {true, FRAME_IS_CALLER, "class Job:\n def __exit__(s):\n  f()\nwith Job():\n HERE\n"},
    {false, FRAME_IS_CALLER, "class Job:\n def __exit__(s):\n  return 1\nwith Job():\n HERE\n"},
    {false, FRAME_IS_CALLER, "class Job(Base):\n pass\nwith Job():\n HERE\n"},

    {true, FRAME_HAS_CAUGHT, IN_TRY "except Exception:\n    log()\n    sys.exit(1)\n"},
    {false, FRAME_HAS_CAUGHT, IN_TRY "except Exception:\n    log()\n    raise\n"},
    {false, FRAME_HAS_CAUGHT, "HERE\n"},
};

TEST(an_exception_goes_on_only_where_nothing_may_stop_it)
{
    struct arena arena = {0};
    struct strlist types =
        strlist_split(&arena, "KeyError,LookupError,Exception,BaseException", ',');
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        int line = 1;
        for (const char *at = cases[i].source; at < strstr(cases[i].source, "HERE"); at++)
            line += *at == '\n';
        bool propagates = source_propagates(cases[i].source, line, cases[i].role, &types);
        if (propagates != cases[i].propagates)
            print_error("for:\n%s", cases[i].source);
        assert_int_equal(propagates, cases[i].propagates);
    }
    arena_free(&arena);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_exception_goes_on_only_where_nothing_may_stop_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
