#include "test_job.h"

#include "base/buffer.h"
#include "base/ports.h"
#include "base/thread.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    MAX_THREADS = 8
};

static uint64_t keys[KEYS];
static struct test_job running;
static const char *opt_info;
static lb_fleet *fleets[MAX_THREADS];

void require_at(bool holds, const char *condition, const char *file, int line)
{
    if (holds)
        return;
    fprintf(stderr, "%s:%d: %s is false; last error: %s\n", file, line, condition, lb_last_error());
    abort();
}

struct test_thread {
    pthread_t thread;
    lb_fleet *fleet;
    int index;
    work *body;
};

static void *run_thread(void *context)
{
    const struct test_thread *thread = context;
    thread->body(thread->fleet, thread->index);
    return NULL;
}

void in_threads(lb_fleet *fleet, int count, work *body)
{
    struct test_thread threads[MAX_THREADS];
    for (int i = 0; i < count; i++) {
        threads[i] = (struct test_thread){.fleet = fleet, .index = i, .body = body};
        require(thread_create(&threads[i].thread, run_thread, &threads[i]));
    }
    for (int i = 0; i < count; i++)
        pthread_join(threads[i].thread, NULL);
}

static void run_process(lb_fleet *none, int index)
{
    (void)none;
    lb_fleet *fleet = fleets[index];
    if (lb_is_server(fleet)) {
        require_ok(lb_init_pserver(fleet, opt_info));
    } else {
        require_ok(lb_init_worker(fleet, opt_info));
        running.train(fleet, lb_worker_index(fleet));
    }
    require_ok(lb_stop(fleet));
    lb_fleet_close(fleet);
}

static void set_number(const char *name, int number)
{
    char text[16];
    snprintf(text, sizeof text, "%d", number);
    setenv(name, text, true);
}

/* All are opened before any thread starts, since the environment is the whole process's. */
static void open_fleets(const int *ports)
{
    struct buffer list = {0};
    for (int i = 0; i < running.servers; i++)
        buffer_printf(&list, "%s127.0.0.1:%d", i ? "," : "", ports[i]);
    clearenv();
    if (running.servers)
        setenv("PADDLE_PSERVERS_IP_PORT_LIST", buffer_text(&list), true);
    buffer_free(&list);
    setenv("LONGBOAT_TOKEN", "the job's token", true);
    set_number("PADDLE_TRAINERS_NUM", running.workers);
    for (int i = 0; i < running.servers + running.workers; i++) {
        setenv("TRAINING_ROLE", i < running.servers ? "PSERVER" : "TRAINER", true);
        set_number("PADDLE_PORT", ports[i]);
        set_number("PADDLE_TRAINER_ID", i - running.servers);
        require_ok(lb_fleet_open(&fleets[i]));
    }
}

void run_job(struct test_job job)
{
    struct arena arena = {0};
    int ports[MAX_THREADS] = {0};
    int reservations[MAX_THREADS];
    running = job;
    opt_info = arena_printf(
        &arena,
        "{%s \"timeout\": 30, \"wait_timeout\": 30, \"tables\": [{\"id\": %d, \"dim\": %d, "
        "\"rule\": \"sum\", \"initial_range\": 0}, {\"id\": %d, \"size\": %d, \"rule\": \"sum\"}]}",
        job.options, ROWS, WIDTH, ELEMENTS, SIZE);
    for (uint64_t i = 0; i < KEYS; i++)
        keys[i] = i << 40;
    for (int i = 0; i < job.servers; i++)
        reservations[i] = port_reserve_free((struct port_range){0}, 0, &ports[i]);
    open_fleets(ports);
    in_threads(NULL, job.servers + job.workers, run_process);
    for (int i = 0; i < job.servers; i++)
        close(reservations[i]);
    arena_free(&arena);
}

const uint64_t *all_keys(void)
{
    return keys;
}

float *filled_with(float value)
{
    float *values = xcalloc(SIZE, sizeof *values);
    for (size_t i = 0; i < SIZE; i++)
        values[i] = value;
    return values;
}

void push_to_all(lb_fleet *fleet, float value)
{
    float *values = filled_with(value);
    require_ok(lb_push(fleet, ROWS, keys, KEYS, values));
    require_ok(lb_dense_push(fleet, ELEMENTS, values, SIZE));
    free(values);
}

bool all_are(const float *values, float value)
{
    for (size_t i = 0; i < SIZE; i++)
        if (values[i] != value)
            return false;
    return true;
}

bool all_weights_are(lb_fleet *fleet, float value)
{
    float rows[SIZE];
    float elements[SIZE];
    require_ok(lb_peek(fleet, ROWS, keys, KEYS, rows));
    require_ok(lb_dense_pull(fleet, ELEMENTS, elements, SIZE));
    return all_are(rows, value) && all_are(elements, value);
}
