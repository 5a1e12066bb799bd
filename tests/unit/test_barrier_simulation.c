/* Whole jobs against the barrier state machine, on simulated time, with messages that are late or
 * lost.
 *
 * All processes go through the same positions in order, and each waits at some of them. So a
 * barrier has opened early if it is passed while another that it concerns has not got so far. */
#include "testing.h"

#include "ps/server/barrier.h"

enum {
    MAX_PROCESSES = 8,
    STRETCHES = 5,
    STRETCH = 4, /* positions: a barrier, and then steps */
    TRAINED = STRETCHES * STRETCH,
    END,
    POSITIONS,
    FAULTY_TICKS = 600,
    MAX_TICKS = 20000,
};

struct process {
    struct barrier_request request;
    int steps[STRETCHES];
    int position; /* where it waits, or has last waited */
    int furthest; /* counting the servers that had its index before */
    bool is_over, is_connected, is_admitted;
    millis broken_at;
    bool has_unsent, has_reply;
};

static struct job {
    uint64_t seed;
    int servers, count;
    bool has_steps; /* such a job never has a new server 0 */
    enum barrier_kind kinds[STRETCHES];
    struct process processes[MAX_PROCESSES];
    struct barrier_set *barriers;
    millis now, wake_at;
    int step_numbers[POSITIONS];
} job;

static struct {
    int steps_with_absent, given_up, takeovers, long_cuts;
} seen;

static bool chance(unsigned one_in)
{
    return pick(&job.seed, one_in) == 0;
}

static bool has_gone(const struct process *process)
{
    return process->is_over || process->request.is_leaving;
}

static enum barrier_kind barrier_at(const struct process *process, int position)
{
    bool is_server = process->request.is_server;
    if (position == END)
        return is_server ? BARRIER_END : BARRIER_NONE;
    if (position == TRAINED)
        return !is_server || process == job.processes ? BARRIER_TRAINED : BARRIER_NONE;
    enum barrier_kind kind = position % STRETCH ? BARRIER_STEP : job.kinds[position / STRETCH];
    bool takes_part =
        is_server ? kind == BARRIER_ALL : position % STRETCH <= process->steps[position / STRETCH];
    return takes_part ? kind : BARRIER_NONE;
}

static void check_step(int position, const struct barrier_reply *reply)
{
    bool is_absent[MAX_PROCESSES] = {0};
    for (int i = 0; i < reply->absent_count; i++)
        is_absent[job.servers + (int)reply->absent[i]] = true;
    assert_int_equal(reply->participants + reply->absent_count, job.count - job.servers);
    for (int i = job.servers; i < job.count; i++)
        if (!has_gone(&job.processes[i]))
            assert_int_equal(is_absent[i], barrier_at(&job.processes[i], position) != BARRIER_STEP);
    for (int i = 0; i < POSITIONS; i++)
        if (job.step_numbers[i])
            assert_int_equal(job.step_numbers[i] == reply->step, i == position);
    job.step_numbers[position] = reply->step;
    seen.steps_with_absent += reply->absent_count > 0;
}

static void on_reply(void *context, int member, const struct barrier_reply *reply)
{
    (void)context;
    struct process *process = &job.processes[member];
    enum barrier_kind at = process->request.at;
    assert_true(process->is_admitted && reply->is_open);
    assert_int_equal(reply->sequence, process->request.sequence);
    for (int i = at == BARRIER_ALL ? 0 : job.servers; i < job.count; i++)
        assert_true(has_gone(&job.processes[i]) || job.processes[i].furthest >= process->position);
    assert_true(at != BARRIER_END || job.processes[0].furthest >= END);
    if (at == BARRIER_STEP)
        check_step(process->position, reply);
    process->has_reply = true;
}

static bool has_ended(void *context, const struct barrier_request *last)
{
    (void)context;
    return !last || job.processes[job.servers + last->index].is_over;
}

static void on_give_up(void *context, int worker)
{
    (void)context;
    assert_true(job.processes[job.servers + worker].is_over);
    seen.given_up++;
}

static void advance(void)
{
    job.wake_at = barrier_set_advance(job.barriers, job.now);
    assert_true(job.wake_at > job.now);
}

/* A worker that is leaving does not look for the servers again. */
static void cut(struct process *process)
{
    if (process->is_connected)
        process->broken_at = job.now;
    process->is_over |= process->request.is_leaving && !process->request.is_server;
    process->is_connected = process->is_admitted = process->has_reply = false;
}

static void disconnect(struct process *process)
{
    bool was_admitted = process->is_admitted;
    cut(process);
    if (was_admitted) {
        barrier_set_on_disconnect(job.barriers, (int)(process - job.processes), job.now);
        advance();
    }
}

static void end(struct process *process)
{
    process->is_over = true;
    disconnect(process);
}

static void go_to_next_barrier(struct process *process)
{
    struct barrier_request *request = &process->request;
    while (request->at == BARRIER_NONE && ++process->position < POSITIONS)
        request->at = barrier_at(process, process->position);
    if (process->position > process->furthest)
        process->furthest = process->position;
    request->is_leaving = process->position >= TRAINED;
    request->sequence++;
    process->has_unsent = true;
    if (process->position == POSITIONS)
        end(process);
}

static void send_request(struct process *process)
{
    int member =
        barrier_set_on_request(job.barriers, &process->request, job.now, &(struct error){0});
    assert_int_equal(member, process - job.processes);
    process->is_connected = process->is_admitted = true;
    process->has_unsent = false;
    advance();
}

static void act(struct process *process)
{
    struct barrier_request *request = &process->request;
    if (!process->is_connected || process->has_unsent) {
        send_request(process);
    } else if (process->has_reply) {
        if (request->at < COUNTED_BARRIERS)
            request->passed[request->at]++;
        request->at = BARRIER_NONE;
        process->has_reply = false;
    } else if (request->at == BARRIER_NONE) {
        go_to_next_barrier(process);
    }
}

static void start(int member)
{
    struct process *process = &job.processes[member];
    bool is_server = member < job.servers;
    *process = (struct process){
        .request = (struct barrier_request){.identity = pick(&job.seed, 1U << 30),
                                            .is_server = is_server,
                                            .index = is_server ? member : member - job.servers,
                                            .workers = job.count - job.servers,
                                            .at = BARRIER_NONE},
        .position = -1,
        .furthest = process->furthest,
        .broken_at = job.now};
    for (int i = 0; job.has_steps && i < STRETCHES; i++)
        process->steps[i] = (int)pick(&job.seed, STRETCH);
}

static void start_barriers(void)
{
    job.barriers = barrier_set_new(job.servers, (struct barrier_handlers){.reply = on_reply,
                                                                          .has_ended = has_ended,
                                                                          .give_up = on_give_up});
    job.wake_at = NEVER;
}

static void restart_server(int member)
{
    disconnect(&job.processes[member]);
    start(member);
    if (member > 0)
        return;
    for (int i = 0; i < job.count; i++)
        cut(&job.processes[i]);
    barrier_set_free(job.barriers);
    start_barriers();
    seen.takeovers++;
}

static bool has_begun(const struct process *process)
{
    return process->request.passed[BARRIER_WORKERS] > 0;
}

/* The last worker trains to the end, since a new server 0 learns of the job only from a worker. */
static void inject_fault(int member)
{
    struct process *process = &job.processes[member];
    const struct process *last = &job.processes[job.count - 1];
    bool may_go = has_begun(process) && process != last;
    if (chance(12))
        disconnect(process);
    else if (may_go && chance(100))
        end(process);
    else if (may_go && process->request.at == BARRIER_NONE && process->position < TRAINED &&
             chance(20))
        process->position = TRAINED - 1;
    else if (member < job.servers && !job.has_steps && has_begun(last) && !has_gone(last) &&
             chance(10))
        restart_server(member);
}

/* Returns whether any process is left. */
static bool tick(bool has_faults)
{
    bool is_running = false;
    int chosen = (int)pick(&job.seed, (unsigned)job.count);
    job.now += pick(&job.seed, 100);
    if (job.now >= job.wake_at)
        advance();
    if (has_faults && !job.processes[chosen].is_over)
        inject_fault(chosen);
    for (int i = 0; i < job.count; i++) {
        struct process *process = &job.processes[i];
        is_running |= !process->is_over;
        bool is_late =
            !process->is_connected && job.now - process->broken_at > DISCONNECT_GRACE_MS - 200;
        /* In a job with steps, a connection may be down for far longer than the grace. */
        if (job.has_steps && !process->is_connected && has_begun(process)) {
            seen.long_cuts += is_late && !process->is_over;
            is_late = false;
            if (!chance(20))
                continue;
        }
        if (!process->is_over && (is_late || chance(4)))
            act(process);
    }
    return is_running;
}

static void run_job(uint64_t seed)
{
    job = (struct job){.has_steps = seed % 2};
    job.servers = 1 + (int)pick(&seed, 3);
    job.count = job.servers + 1 + (int)pick(&seed, 5);
    for (int i = 1; i < STRETCHES; i++)
        job.kinds[i] = pick(&seed, 2) ? BARRIER_ALL : BARRIER_WORKERS;
    job.seed = seed;
    for (int i = 0; i < job.count; i++)
        start(i);
    start_barriers();
    for (int ticks = 0; tick(ticks < FAULTY_TICKS); ticks++)
        assert_true(ticks < MAX_TICKS);
    barrier_set_free(job.barriers);
}

TEST(no_barrier_opens_early_and_nobody_is_left_waiting)
{
    for (uint64_t seed = 0; seed < 3000; seed++)
        run_job(seed);
    assert_true(seen.steps_with_absent > 1000 && seen.given_up > 1000 && seen.takeovers > 1000);
    assert_true(seen.long_cuts > 1000);
}

static void ignore_reply(void *context, int member, const struct barrier_reply *reply)
{
    (void)context, (void)member, (void)reply;
}

static bool assume_ended(void *context, const struct barrier_request *last)
{
    (void)context, (void)last;
    return true;
}

static void ignore_giving_up(void *context, int worker)
{
    (void)context, (void)worker;
}

/* Worker 1 is away for longer than its grace, while worker 0 is at `meanwhile`. */
static bool may_return(enum barrier_kind meanwhile, struct error *error)
{
    struct barrier_set *barriers = barrier_set_new(
        1, (struct barrier_handlers){
               .reply = ignore_reply, .has_ended = assume_ended, .give_up = ignore_giving_up});
    struct barrier_request stays = {
        .index = 0, .workers = 2, .identity = 1, .at = meanwhile, .sequence = 1};
    struct barrier_request away = {.index = 1, .workers = 2, .identity = 2, .at = BARRIER_NONE};
    barrier_set_on_disconnect(barriers, barrier_set_on_request(barriers, &away, 0, error), 0);
    barrier_set_on_request(barriers, &stays, 0, error);
    barrier_set_advance(barriers, DISCONNECT_GRACE_MS);
    bool is_admitted = barrier_set_on_request(barriers, &away, DISCONNECT_GRACE_MS, error) >= 0;
    barrier_set_free(barriers);
    return is_admitted;
}

TEST(a_worker_that_the_others_went_on_without_is_told_so)
{
    struct error error = {0};
    assert_true(may_return(BARRIER_NONE, &error));
    assert_false(may_return(BARRIER_STEP, &error));
    assert_false(may_return(BARRIER_WORKERS, &error));
    assert_int_equal(error.kind, ERROR_TIMED_OUT);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_barrier_opens_early_and_nobody_is_left_waiting),
        cmocka_unit_test(a_worker_that_the_others_went_on_without_is_told_so),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
