#include "ps/server/stats.h"

#include <string.h>

enum {
    REPORT_INTERVAL_MS = 1000,
    POLL_INTERVAL_MS = 200,
};

struct stats_sample {
    uint64_t rows, bytes, pulled, pushed, pull_rate, push_rate;
};

static struct stats_sample take_sample(const struct stats_reporter *reporter)
{
    struct stats_sample sum = {0};
    for (int index = 0; index < reporter->tracker->setup->shards; index++) {
        struct shard *shard = &reporter->shards[index];
        pthread_mutex_lock(&shard->lock);
        for (int i = 0; i < shard->setup.config->table_count; i++) {
            sum.rows += shard->sparse[i].rows.count;
            sum.bytes += sparse_table_bytes(&shard->sparse[i]) + shard->dense[i].memory.size;
        }
        sum.pulled += shard->pulled_keys;
        sum.pushed += shard->pushed_keys;
        pthread_mutex_unlock(&shard->lock);
    }
    return sum;
}

static void report_sample(const struct stats_reporter *reporter, const struct stats_sample *sample)
{
    save_tracker_report_stats(reporter->tracker,
                              json_pack("{sI sI sI sI sI sI}", "rows", (json_int_t)sample->rows,
                                        "bytes", (json_int_t)sample->bytes, "pulled_keys",
                                        (json_int_t)sample->pulled, "pushed_keys",
                                        (json_int_t)sample->pushed, "pulled_keys_per_second",
                                        (json_int_t)sample->pull_rate, "pushed_keys_per_second",
                                        (json_int_t)sample->push_rate));
}

/* Rounded up, so that only an idle server has none. */
static uint64_t per_second(uint64_t keys, millis span)
{
    uint64_t divisor = (uint64_t)clock_later(span, 1);
    return (keys * 1000 + divisor - 1) / divisor;
}

static void poll_launcher(const struct stats_reporter *reporter)
{
    struct arena arena = {0};
    struct launcher_job_info job_info =
        launcher_get_job_info(&reporter->tracker->setup->launcher, &arena, REPORT_INTERVAL_MS);
    if (job_info.is_known)
        reporter->on_job_info(reporter->context, &job_info);
    arena_free(&arena);
}

static void *run_reporter(void *argument)
{
    struct stats_reporter *reporter = argument;
    struct stats_sample last = take_sample(reporter);
    millis last_at = clock_now();
    report_sample(reporter, &last);
    while (thread_sleep(&reporter->thread,
                        reporter->on_job_info ? POLL_INTERVAL_MS : REPORT_INTERVAL_MS)) {
        if (reporter->on_job_info)
            poll_launcher(reporter);
        millis now = clock_now();
        if (now - last_at < REPORT_INTERVAL_MS - POLL_INTERVAL_MS / 2)
            continue;
        struct stats_sample sample = take_sample(reporter);
        sample.pull_rate = per_second(sample.pulled - last.pulled, now - last_at);
        sample.push_rate = per_second(sample.pushed - last.pushed, now - last_at);
        if (memcmp(&sample, &last, sizeof last) != 0)
            report_sample(reporter, &sample);
        last = sample;
        last_at = now;
    }
    return NULL;
}

bool stats_reporter_start(struct stats_reporter *reporter)
{
    return thread_start(&reporter->thread, run_reporter, reporter);
}
