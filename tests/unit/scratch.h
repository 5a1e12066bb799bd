/* A directory for a test's files, which is removed afterwards. */
#pragma once

#include "base/files.h"

#include <stdlib.h>
#include <unistd.h>

#define TEST_WITH_DIR(name) cmocka_unit_test_setup_teardown(name, make_scratch, remove_scratch)

/* The working directory, so that the tests' paths can be short. */
static inline int make_scratch(void **state)
{
    char path[] = "/tmp/longboat-test-XXXXXX";
    if (!mkdtemp(path))
        return -1;
    *state = xstrdup(path);
    return chdir(path);
}

static inline int remove_scratch(void **state)
{
    int result = chdir("/");
    dir_remove(*state);
    free(*state);
    return result;
}
