/* Whole jobs against the roster, on simulated time, with messages that are late or lost.
 *
 * All processes go through the same positions in order, and each waits at some of them. So a
 * barrier has opened early if it is passed while another that it concerns has not got so far. */
#include "testing.h"

#include "ps/server/roster.h"

enum {
    MAX_PROCESSES = 8,
    STRETCHES = 5,
    STRETCH = 4, /* positions: a barrier, and then steps */
    TRAINED = STRETCHES * STRETCH,
    END,
    POSITIONS,
    TROUBLED_TICKS = 600,
    MAX_TICKS = 20000,
};

struct process {
    struct standing standing;
    int steps[STRETCHES];
    int position; /* where it waits, or has last waited */
    int furthest; /* counting the servers that had its seat before */
    bool is_over, is_connected, is_seated;
    millis broken_at;
    bool has_untold, has_answer;
};

static struct job {
    uint64_t seed;
    int servers, count;
    bool takes_steps; /* such a job never has a new server 0 */
    enum barrier barriers[STRETCHES];
    struct process processes[MAX_PROCESSES];
    struct roster *roster;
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
    return process->is_over || process->standing.is_leaving;
}

static enum barrier barrier_at(const struct process *process, int position)
{
    bool is_server = process->standing.is_server;
    if (position == END)
        return is_server ? BARRIER_END : BARRIER_NONE;
    if (position == TRAINED)
        return !is_server || process == job.processes ? BARRIER_TRAINED : BARRIER_NONE;
    enum barrier kind = position % STRETCH ? BARRIER_STEP : job.barriers[position / STRETCH];
    bool takes_part =
        is_server ? kind == BARRIER_ALL : position % STRETCH <= process->steps[position / STRETCH];
    return takes_part ? kind : BARRIER_NONE;
}

static void check_step(int position, const struct passage *passage)
{
    bool is_absent[MAX_PROCESSES] = {0};
    for (int i = 0; i < passage->absent_count; i++)
        is_absent[job.servers + (int)passage->absent[i]] = true;
    assert_int_equal(passage->takers + passage->absent_count, job.count - job.servers);
    for (int i = job.servers; i < job.count; i++)
        if (!has_gone(&job.processes[i]))
            assert_int_equal(is_absent[i], barrier_at(&job.processes[i], position) != BARRIER_STEP);
    for (int i = 0; i < POSITIONS; i++)
        if (job.step_numbers[i])
            assert_int_equal(job.step_numbers[i] == passage->step, i == position);
    job.step_numbers[position] = passage->step;
    seen.steps_with_absent += passage->absent_count > 0;
}

static void on_answer(void *context, int seat, const struct passage *passage)
{
    (void)context;
    struct process *process = &job.processes[seat];
    enum barrier at = process->standing.at;
    assert_true(process->is_seated && passage->is_open);
    assert_int_equal(passage->ticket, process->standing.ticket);
    for (int i = at == BARRIER_ALL ? 0 : job.servers; i < job.count; i++)
        assert_true(has_gone(&job.processes[i]) || job.processes[i].furthest >= process->position);
    assert_true(at != BARRIER_END || job.processes[0].furthest >= END);
    if (at == BARRIER_STEP)
        check_step(process->position, passage);
    process->has_answer = true;
}

static bool has_ended(void *context, const struct standing *last)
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

static void settle(void)
{
    job.wake_at = roster_settle(job.roster, job.now);
    assert_true(job.wake_at > job.now);
}

/* A worker that is leaving does not look for the servers again. */
static void cut(struct process *process)
{
    if (process->is_connected)
        process->broken_at = job.now;
    process->is_over |= process->standing.is_leaving && !process->standing.is_server;
    process->is_connected = process->is_seated = process->has_answer = false;
}

static void break_line(struct process *process)
{
    bool was_seated = process->is_seated;
    cut(process);
    if (was_seated) {
        roster_lose(job.roster, (int)(process - job.processes), job.now);
        settle();
    }
}

static void end(struct process *process)
{
    process->is_over = true;
    break_line(process);
}

static void go_to_next_barrier(struct process *process)
{
    struct standing *standing = &process->standing;
    while (standing->at == BARRIER_NONE && ++process->position < POSITIONS)
        standing->at = barrier_at(process, process->position);
    if (process->position > process->furthest)
        process->furthest = process->position;
    standing->is_leaving = process->position >= TRAINED;
    standing->ticket++;
    process->has_untold = true;
    if (process->position == POSITIONS)
        end(process);
}

static void tell(struct process *process)
{
    int seat = roster_hear(job.roster, &process->standing, job.now, &(struct error){0});
    assert_int_equal(seat, process - job.processes);
    process->is_connected = process->is_seated = true;
    process->has_untold = false;
    settle();
}

static void act(struct process *process)
{
    struct standing *standing = &process->standing;
    if (!process->is_connected || process->has_untold) {
        tell(process);
    } else if (process->has_answer) {
        if (standing->at < COUNTED_BARRIERS)
            standing->passed[standing->at]++;
        standing->at = BARRIER_NONE;
        process->has_answer = false;
    } else if (standing->at == BARRIER_NONE) {
        go_to_next_barrier(process);
    }
}

static void start(int seat)
{
    struct process *process = &job.processes[seat];
    bool is_server = seat < job.servers;
    *process = (struct process){{pick(&job.seed, 1U << 30), is_server,
                                 is_server ? seat : seat - job.servers, job.count - job.servers,
                                 .at = BARRIER_NONE},
                                .position = -1,
                                .furthest = process->furthest,
                                .broken_at = job.now};
    for (int i = 0; job.takes_steps && i < STRETCHES; i++)
        process->steps[i] = (int)pick(&job.seed, STRETCH);
}

static void start_roster(void)
{
    job.roster = roster_new(job.servers, (struct roster_handlers){.answer = on_answer,
                                                                  .has_ended = has_ended,
                                                                  .give_up = on_give_up});
    job.wake_at = NEVER;
}

static void restart_server(int seat)
{
    break_line(&job.processes[seat]);
    start(seat);
    if (seat > 0)
        return;
    for (int i = 0; i < job.count; i++)
        cut(&job.processes[i]);
    roster_free(job.roster);
    start_roster();
    seen.takeovers++;
}

static bool has_begun(const struct process *process)
{
    return process->standing.passed[BARRIER_WORKERS] > 0;
}

/* The last worker trains to the end, since a new server 0 learns of the job only from a worker. */
static void make_trouble(int seat)
{
    struct process *process = &job.processes[seat];
    const struct process *last = &job.processes[job.count - 1];
    bool may_go = has_begun(process) && process != last;
    if (chance(12))
        break_line(process);
    else if (may_go && chance(100))
        end(process);
    else if (may_go && process->standing.at == BARRIER_NONE && process->position < TRAINED &&
             chance(20))
        process->position = TRAINED - 1;
    else if (seat < job.servers && !job.takes_steps && has_begun(last) && !has_gone(last) &&
             chance(10))
        restart_server(seat);
}

/* Returns whether any process is left. */
static bool tick(bool is_troubled)
{
    bool is_running = false;
    int chosen = (int)pick(&job.seed, (unsigned)job.count);
    job.now += pick(&job.seed, 100);
    if (job.now >= job.wake_at)
        settle();
    if (is_troubled && !job.processes[chosen].is_over)
        make_trouble(chosen);
    for (int i = 0; i < job.count; i++) {
        struct process *process = &job.processes[i];
        is_running |= !process->is_over;
        bool is_late = !process->is_connected && job.now - process->broken_at > ABSENCE_GRACE - 200;
        /* In a job with steps, a connection may be down for far longer than the grace. */
        if (job.takes_steps && !process->is_connected && has_begun(process)) {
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
    job = (struct job){.takes_steps = seed % 2};
    job.servers = 1 + (int)pick(&seed, 3);
    job.count = job.servers + 1 + (int)pick(&seed, 5);
    for (int i = 1; i < STRETCHES; i++)
        job.barriers[i] = pick(&seed, 2) ? BARRIER_ALL : BARRIER_WORKERS;
    job.seed = seed;
    for (int i = 0; i < job.count; i++)
        start(i);
    start_roster();
    for (int ticks = 0; tick(ticks < TROUBLED_TICKS); ticks++)
        assert_true(ticks < MAX_TICKS);
    roster_free(job.roster);
}

TEST(no_barrier_opens_early_and_nobody_is_left_waiting)
{
    for (uint64_t seed = 0; seed < 3000; seed++)
        run_job(seed);
    assert_true(seen.steps_with_absent > 1000 && seen.given_up > 1000 && seen.takeovers > 1000);
    assert_true(seen.long_cuts > 1000);
}

static void ignore_answer(void *context, int seat, const struct passage *passage)
{
    (void)context, (void)seat, (void)passage;
}

static bool assume_ended(void *context, const struct standing *last)
{
    (void)context, (void)last;
    return true;
}

static void ignore_giving_up(void *context, int worker)
{
    (void)context, (void)worker;
}

/* Worker 1 is away for longer than its grace, while worker 0 is at `meanwhile`. */
static bool may_return(enum barrier meanwhile, struct error *error)
{
    struct roster *roster = roster_new(1, (struct roster_handlers){.answer = ignore_answer,
                                                                   .has_ended = assume_ended,
                                                                   .give_up = ignore_giving_up});
    struct standing stays = {.index = 0, .workers = 2, .identity = 1, .at = meanwhile, .ticket = 1};
    struct standing away = {.index = 1, .workers = 2, .identity = 2, .at = BARRIER_NONE};
    roster_lose(roster, roster_hear(roster, &away, 0, error), 0);
    roster_hear(roster, &stays, 0, error);
    roster_settle(roster, ABSENCE_GRACE);
    bool is_seated = roster_hear(roster, &away, ABSENCE_GRACE, error) >= 0;
    roster_free(roster);
    return is_seated;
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
