/* A job in one process, through the public API: a fleet and a thread for each server and worker. */
#pragma once

#include "longboat/fleet.h"

#include <stdbool.h>

/* cmocka's assertions are for its own thread only, so these end the program. */
#define require(condition) require_at((condition), #condition, __FILE__, __LINE__)
#define require_ok(call) require((call) == LB_OK)
void require_at(bool holds, const char *condition, const char *file, int line);

enum {
    /* Both tables start at zero and add up what they are given. */
    ROWS = 0,
    ELEMENTS = 1,
    WIDTH = 2,
    KEYS = 3000,
    SIZE = KEYS * WIDTH,
};

typedef void work(lb_fleet *fleet, int index);

struct test_job {
    int servers; /* 0 for a worker with no launcher */
    int workers;
    const char *options; /* members of the opt_info, each with a comma after it */
    work *train;         /* between lb_init_worker() and lb_stop() */
};

void run_job(struct test_job job);

/* Returns when all have. Each gets its number. */
void in_threads(lb_fleet *fleet, int count, work *body);

const uint64_t *all_keys(void);
/* SIZE floats, which the caller frees. */
float *filled_with(float value);
/* To every weight of both tables. */
void push_to_all(lb_fleet *fleet, float value);
bool all_are(const float *values, float value);
bool all_weights_are(lb_fleet *fleet, float value);
