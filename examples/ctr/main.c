/* Trains a factorisation machine. The launcher says whether this is a server or a worker:
 *
 *     longboat run --server_num 2 --trainer_num 2 ctr-fm --train data/train --test data/test
 *     longboat submit -m config.yaml
 */
#include "checkpoints.h"
#include "files.h"
#include "fm.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>
#include <unistd.h>

#define BAR "########################"
#define BAR_WIDTH ((int)sizeof BAR - 1)

struct worker {
    lb_fleet *fleet;
    struct options options;
    struct dataset train, test;
    bool is_first;
    size_t epoch;
};

/* A thread, with its part of an epoch. */
struct thread_task {
    const struct worker *worker;
    const struct sample *samples;
    size_t count;
    bool draws_progress;
    double loss;
    pthread_t thread;
};

/* Other threads may be at work, so nothing is tidied up. */
static _Noreturn void die(const char *message, int status)
{
    fprintf(stderr, "ctr-fm: %s\n", message);
    _exit(status);
}

static void check(lb_status status)
{
    if (status)
        die(lb_last_error(), status == LB_INVALID ? 2 : 1);
}

static double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static size_t batch_at(const struct options *options, size_t done, size_t count)
{
    return count - done < options->batch_size ? count - done : options->batch_size;
}

static void print_epoch(const struct worker *worker, int filled, double loss)
{
    const struct options *options = &worker->options;
    printf("%sepoch %zu/%zu", options->shows_progress ? "\r" : "", worker->epoch, options->epochs);
    if (options->shows_progress)
        printf(" [%-*.*s]", BAR_WIDTH, filled, BAR);
    printf(": loss %.4f", loss);
}

static void *run_thread(void *argument)
{
    struct thread_task *task = argument;
    const struct worker *worker = task->worker;
    struct fm fm = fm_new(worker->fleet, &worker->options, &worker->train);
    int drawn = -1;
    for (size_t done = 0; done < task->count;) {
        size_t count = batch_at(&worker->options, done, task->count);
        check(fm_train(&fm, task->samples + done, count, &task->loss));
        done += count;
        int filled = (int)(BAR_WIDTH * done / task->count);
        if (task->draws_progress && filled != drawn) {
            drawn = filled;
            print_epoch(worker, filled, task->loss / (double)done);
            fflush(stdout);
        }
    }
    check(lb_finish_steps(worker->fleet));
    fm_free(&fm);
    return NULL;
}

static void shuffle(struct dataset *dataset, uint64_t *state)
{
    for (size_t left = dataset->sample_count; left > 1; left--) {
        *state = *state * 6364136223846793005 + 1442695040888963407;
        size_t chosen = (*state >> 24) % left;
        struct sample last = dataset->samples[left - 1];
        dataset->samples[left - 1] = dataset->samples[chosen];
        dataset->samples[chosen] = last;
    }
}

/* Returns the sum of the losses. */
static double train_epoch(const struct worker *worker)
{
    size_t threads = worker->options.threads;
    size_t samples = worker->train.sample_count;
    struct thread_task *tasks = allocate(threads, sizeof *tasks);
    check(lb_set_step_threads(worker->fleet, (int)threads));
    for (size_t i = 0; i < threads; i++) {
        size_t first = samples * i / threads;
        tasks[i] = (struct thread_task){.worker = worker,
                                        .samples = worker->train.samples + first,
                                        .count = samples * (i + 1) / threads - first,
                                        .draws_progress = i == 0 && worker->is_first &&
                                                          worker->options.shows_progress};
        int failure = pthread_create(&tasks[i].thread, NULL, run_thread, &tasks[i]);
        if (failure)
            die("cannot start a thread; try fewer --threads", 1);
    }
    double loss = 0;
    for (size_t i = 0; i < threads; i++) {
        pthread_join(tasks[i].thread, NULL);
        loss += tasks[i].loss;
    }
    free(tasks);
    return loss;
}

static void train(struct worker *worker, size_t epochs_done)
{
    uint64_t random_state = (uint64_t)lb_worker_index(worker->fleet);
    double samples = (double)worker->train.sample_count;
    for (worker->epoch = epochs_done + 1; worker->epoch <= worker->options.epochs;
         worker->epoch++) {
        double start = seconds_now();
        shuffle(&worker->train, &random_state);
        double loss = samples > 0 ? train_epoch(worker) : 0;
        if (worker->is_first && samples > 0) {
            print_epoch(worker, BAR_WIDTH, loss / samples);
            printf(", %.0f samples/s on this worker\n", samples / (seconds_now() - start));
            fflush(stdout);
        }
        check(checkpoint_after_epoch(worker->fleet, &worker->options, worker->epoch));
    }
}

static void evaluate(const struct worker *worker)
{
    const struct dataset *test = &worker->test;
    struct fm fm = fm_new(worker->fleet, &worker->options, test);
    float *logits = allocate(test->sample_count, sizeof *logits);
    for (size_t done = 0, count; done < test->sample_count; done += count) {
        count = batch_at(&worker->options, done, test->sample_count);
        check(fm_predict(&fm, test->samples + done, count, logits + done));
    }
    double area = auc(test->samples, logits, test->sample_count);
    if (isnan(area))
        puts("held-out AUC: none, since it needs samples with each label");
    else
        printf("held-out AUC: %.4f\n", area);
    fflush(stdout);
    free(logits);
    fm_free(&fm);
}

static bool load_training_data(struct worker *worker, const struct schema *schema,
                               struct error_text *error)
{
    const struct options *options = &worker->options;
    if (options->dataset)
        return load_configured(&worker->train, schema, options, error);
    return load_worker_part(&worker->train, schema, options->train, lb_worker_index(worker->fleet),
                            lb_worker_num(worker->fleet), error);
}

static void load(struct worker *worker)
{
    const struct options *options = &worker->options;
    bool tests = worker->is_first && options->test;
    struct schema schema = {0};
    struct error_text error;
    if (!find_schema(&schema, options, &error) ||
        (!options->only_scores && !load_training_data(worker, &schema, &error)) ||
        !check_slots_occur(&schema, options->train, &error) ||
        (tests && !load_worker_part(&worker->test, &schema, options->test, 0, 1, &error)))
        die(error.text, 2);
    schema_free(&schema);
}

static void fit(struct worker *worker)
{
    const struct options *options = &worker->options;
    size_t epochs_done;
    check(checkpoint_resume(worker->fleet, options, &epochs_done));
    train(worker, epochs_done);
    check(lb_barrier_worker(worker->fleet));
    if (worker->is_first && options->test)
        evaluate(worker);
    if (worker->is_first && options->save)
        check(checkpoint_at_end(worker->fleet, options));
}

static void score_checkpoints(const struct worker *worker)
{
    char **paths;
    if (!worker->options.init)
        die("an infer runner needs an init_model_path", 2);
    check(checkpoints_find(worker->options.init, &paths));
    if (!*paths)
        die("there is no checkpoint in the runner's init_model_path", 2);
    for (char **path = paths; *path; path++) {
        check(checkpoint_load(worker->fleet, &worker->options, *path));
        printf("%s: ", *path);
        evaluate(worker);
    }
    lb_free((void *)paths);
}

static void run_worker(struct worker *worker, const char *opt_info)
{
    load(worker);
    check(lb_init_worker(worker->fleet, opt_info));
    if (worker->options.only_scores)
        score_checkpoints(worker);
    else
        fit(worker);
    dataset_free(&worker->train);
    dataset_free(&worker->test);
}

static const char *rule_of(const char *optimizer)
{
    /* The gradients are sums over a batch. The initial sum keeps rare features' steps small. */
    if (strcasecmp(optimizer, "Adagrad") == 0)
        return "\"rule\": \"torch_adagrad\", \"initial_g2sum\": 1";
    if (strcasecmp(optimizer, "Adam") == 0)
        return "\"rule\": \"adam\"";
    if (strcasecmp(optimizer, "SGD") == 0)
        return "\"rule\": \"sgd\"";
    die("the optimizer's class must be SGD, Adam or Adagrad", 2);
}

int main(int argc, char **argv)
{
    struct options options = options_parse(argc, argv);
    char opt_info[256];
    snprintf(opt_info, sizeof opt_info,
             "{\"mode\": \"%s\", \"root\": \"%s\", \"tables\": [{\"id\": %d, \"dim\": %zu, %s, "
             "\"learning_rate\": %g, \"initial_range\": 0.01}]}",
             options.mode, checkpoint_root(&options), FM_TABLE, 1 + options.dim,
             rule_of(options.optimizer), options.learning_rate);
    lb_fleet *fleet;
    check(lb_fleet_open(&fleet));
    if (lb_is_server(fleet))
        check(lb_init_pserver(fleet, opt_info));
    else
        run_worker(&(struct worker){.fleet = fleet,
                                    .options = options,
                                    .is_first = lb_worker_index(fleet) == 0},
                   opt_info);
    check(lb_stop(fleet));
    lb_fleet_close(fleet);
    lb_config_close(options.config);
    return 0;
}
