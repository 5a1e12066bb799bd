#include "ps/server/figures.h"

#include "base/thread.h"

#include <stdlib.h>
#include <string.h>

enum {
    INTERVAL = 1000,
    ASKING_INTERVAL = 200,
};

struct reading {
    uint64_t rows, bytes, pulled, pushed, pull_rate, push_rate;
};

struct figures {
    struct figures_setup setup;
    pthread_t thread;
    pthread_mutex_t lock; /* of `is_stopping` */
    pthread_cond_t stop;
    bool is_stopping;
};

static struct reading read_stores(const struct figures *figures)
{
    struct reading sum = {0};
    for (int shard = 0; shard < figures->setup.recovery->setup->shards; shard++) {
        struct store *store = &figures->setup.stores[shard];
        pthread_mutex_lock(&store->lock);
        for (int i = 0; i < store->setup.config->table_count; i++) {
            sum.rows += store->sparse[i].rows.count;
            sum.bytes += shard_bytes(&store->sparse[i]) + store->dense[i].memory.size;
        }
        sum.pulled += store->pulled_keys;
        sum.pushed += store->pushed_keys;
        pthread_mutex_unlock(&store->lock);
    }
    return sum;
}

static void report_reading(const struct figures *figures, const struct reading *reading)
{
    recovery_report_figures(figures->setup.recovery,
                            json_pack("{sI sI sI sI sI sI}", "rows", (json_int_t)reading->rows,
                                      "bytes", (json_int_t)reading->bytes, "pulled_keys",
                                      (json_int_t)reading->pulled, "pushed_keys",
                                      (json_int_t)reading->pushed, "pulled_keys_per_second",
                                      (json_int_t)reading->pull_rate, "pushed_keys_per_second",
                                      (json_int_t)reading->push_rate));
}

/* Rounded up, so that only an idle server has none. */
static uint64_t per_second(uint64_t keys, millis span)
{
    uint64_t divisor = (uint64_t)clock_later(span, 1);
    return (keys * 1000 + divisor - 1) / divisor;
}

static bool await_next_turn(struct figures *figures)
{
    pthread_mutex_lock(&figures->lock);
    if (!figures->is_stopping)
        condition_wait(&figures->stop, &figures->lock,
                       figures->setup.take_facts ? ASKING_INTERVAL : INTERVAL);
    bool goes_on = !figures->is_stopping;
    pthread_mutex_unlock(&figures->lock);
    return goes_on;
}

static void ask_launcher(const struct figures_setup *setup)
{
    struct arena arena = {0};
    struct job_facts facts = launcher_ask(&setup->recovery->setup->launcher, &arena, INTERVAL);
    if (facts.is_known)
        setup->take_facts(setup->context, &facts);
    arena_free(&arena);
}

static void *keep_figures(void *argument)
{
    struct figures *figures = argument;
    struct reading last = read_stores(figures);
    millis last_at = clock_now();
    report_reading(figures, &last);
    while (await_next_turn(figures)) {
        if (figures->setup.take_facts)
            ask_launcher(&figures->setup);
        millis now = clock_now();
        if (now - last_at < INTERVAL - ASKING_INTERVAL / 2)
            continue;
        struct reading reading = read_stores(figures);
        reading.pull_rate = per_second(reading.pulled - last.pulled, now - last_at);
        reading.push_rate = per_second(reading.pushed - last.pushed, now - last_at);
        if (memcmp(&reading, &last, sizeof last) != 0)
            report_reading(figures, &reading);
        last = reading;
        last_at = now;
    }
    return NULL;
}

static void figures_free(struct figures *figures)
{
    pthread_cond_destroy(&figures->stop);
    pthread_mutex_destroy(&figures->lock);
    free(figures);
}

struct figures *figures_start(struct figures_setup setup)
{
    struct figures *figures = xcalloc(1, sizeof *figures);
    figures->setup = setup;
    pthread_mutex_init(&figures->lock, NULL);
    condition_init(&figures->stop);
    if (thread_create(&figures->thread, keep_figures, figures))
        return figures;
    figures_free(figures);
    return NULL;
}

void figures_stop(struct figures *figures)
{
    if (!figures)
        return;
    pthread_mutex_lock(&figures->lock);
    figures->is_stopping = true;
    pthread_cond_signal(&figures->stop);
    pthread_mutex_unlock(&figures->lock);
    pthread_join(figures->thread, NULL);
    figures_free(figures);
}
