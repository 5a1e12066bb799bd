#include "testing.h"

#include "scratch.h"

#include "base/buffer.h"
#include "base/text.h"
#include "observe/events.h"
#include "observe/history.h"

#include <math.h>

static struct arena arena;

/* Each line is "TIME EVENT FIELDS", with ' for ". */
static const char *events(const char *lines)
{
    struct strlist list = strlist_split(&arena, lines, '\n');
    struct buffer text = {0};
    for (int i = 0; i < list.count; i++) {
        struct strlist words = strlist_split(&arena, list.items[i], ' ');
        if (words.count < 2)
            continue;
        struct strlist fields = strlist_slice(&words, 2, words.count - 2);
        buffer_printf(&text, "{'version':1,'time':%s,'event':'%s'%s%s}\n", words.items[0],
                      words.items[1], fields.count ? "," : "", strlist_join(&arena, &fields, " "));
    }
    char *json = buffer_finish(&text, &arena);
    for (char *at = json; (at = strchr(at, '\''));)
        *at = '"';
    return json;
}

static size_t feed(struct launcher_record *record, const char *text, size_t length)
{
    ssize_t parsed = launcher_record_parse(record, text, length, "test", &(struct error){0});
    assert_in_range(parsed, 0, length);
    return (size_t)parsed;
}

static struct launcher_record *record_of_text(const char *text)
{
    struct launcher_record *record = launcher_record_new(&arena);
    feed(record, text, strlen(text));
    return record;
}

static struct launcher_record *record(const char *lines)
{
    struct launcher_record *parsed = record_of_text(events(lines));
    assert_int_equal(parsed->damaged_lines, 0);
    return parsed;
}

static struct launcher_record *running(struct launcher_record *record)
{
    record->is_running = true;
    return record;
}

static const struct job_history *history_of(struct launcher_record *const *records)
{
    int count = 0;
    while (records[count])
        count++;
    return history_build(&arena, records, count, 1000);
}

#define HISTORY(...) history_of((struct launcher_record *[]){__VA_ARGS__, NULL})

#define assert_seconds(actual, expected) assert_string_equal(rounded(actual), rounded(expected))

static const char *rounded(double number)
{
    return arena_printf(&arena, "%.3f", number);
}

static const char *spans_of(const struct job_history *history)
{
    struct buffer text = {0};
    for (int i = 0; i < history->span_count; i++)
        buffer_printf(&text, "%s%s %g", i ? ", " : "", time_use_names[history->spans[i].use],
                      history->spans[i].end);
    return buffer_finish(&text, &arena);
}

#define ALONE "100 job_started 'name':'a','host':'a','nodes':1,'node_rank':0\n"
#define NODE(time, name) \
#time " job_started 'name':'" name "','host':'" name "','nodes':2,'node_rank':-1\n"
#define ATTEMPT(time, number, node)                                                             \
#time " attempt_started 'attempt':" #number ",'store_port':1" #number ",'node_rank':" #node \
          ",'first_rank':" #node ",'pids':[7]\n"
#define SUCCESS(time) #time " job_ended 'status':0,'outcome':'succeeded'\n"

TEST(a_crash_and_a_hang_are_accounted_for)
{
    const struct job_history *history = HISTORY(
        record(ALONE ATTEMPT(101, 0, 0) //
               "150 worker_exited 'attempt':0,'rank':0,'exit_code':3\n"
               "152 attempt_ended 'attempt':0,'first_output':102,'first_heartbeat':110,'step':9\n"
               "152 attempt_failed 'attempt':0,'seconds':49,'status':3,'cause':{'reason':'exit',"
               "'exit_code':3,'exception':'E: one\\ntwo'}\n" ATTEMPT(153, 1, 0) //
               "153 worker_started_warm 'attempt':1,'rank':0\n"
               "200 workers_signalled 'attempt':1\n"
               "201 attempt_ended 'attempt':1,'first_heartbeat':154,'last_output':200.5\n"
               "201 attempt_failed 'attempt':1,'cause':{'reason':'hung'},'hang':{'seconds':30,"
               "'summary':'rank 0 is in f'}\n" ATTEMPT(202, 2, 0) //
               "202 worker_started_warm 'attempt':2,'rank':0\n"
               "202 worker_started_cold 'attempt':2,'rank':0,'why':'it read RANK'\n"
               "300 attempt_ended 'attempt':2,'first_heartbeat':206\n" SUCCESS(301)));
    assert_string_equal(spans_of(history),
                        "startup 110, training 150, recovery 154, training 170, hang 200, "
                        "recovery 206, training 300, stopping 301");
    assert_seconds(history->seconds[TIME_TRAINING], 150);
    assert_seconds(history->typical_recovery, 5);
    assert_int_equal(history->generation_count - 1, 2);
    assert_string_equal(history->generations[0].cause, "rank 0 exited with status 3: E: one");
    assert_int_equal(history->generations[0].attempts[0].workers[0].exit_code, 3);
    assert_int_equal(history->generations[0].step, 9);
    assert_int_equal(history->generations[1].ending, GENERATION_HUNG);
    assert_string_equal(history->generations[1].cause, "no progress for 30 s: rank 0 is in f");
    assert_int_equal(history->generations[1].warm, 1);
    assert_int_equal(history->generations[2].warm, 0);
    assert_int_equal(history->generations[2].cold, 1);
    assert_int_equal(history->generations[2].ending, GENERATION_SUCCEEDED);
}

TEST(a_hang_in_start_up_trained_for_no_time)
{
    const struct job_history *history =
        HISTORY(record(ALONE ATTEMPT(100, 0, 0) //
                       "200 attempt_ended 'attempt':0,'first_output':101,"
                       "'last_output':120\n"
                       "200 attempt_failed 'attempt':0,'cause':{'reason':'hung'},"
                       "'hang':{'seconds':80,'in_startup':true}\n"));
    assert_string_equal(spans_of(history), "startup 120, hang 200");
}

TEST(a_job_with_no_end_runs_until_now_or_stopped_at_its_last_event)
{
    struct launcher_record *own =
        record(ALONE ATTEMPT(101, 0, 0) "130 standbys_ready 'attempt':0\n");
    const struct job_history *killed = HISTORY(own), *live = HISTORY(running(own));
    assert_null(killed->outcome);
    assert_false(killed->is_running);
    assert_int_equal(killed->generations[0].ending, GENERATION_END_UNKNOWN);
    assert_true(killed->generations[0].attempts[0].is_lost);
    assert_string_equal(spans_of(killed), "startup 101, training 130");
    assert_true(live->is_running);
    assert_int_equal(live->generations[0].ending, GENERATION_RUNNING);
    assert_string_equal(spans_of(live), "startup 101, training 1000");
}

#define SURVIVOR                                                                          \
    NODE(100, "a")                                                                        \
    ATTEMPT(105, 0, 0)                                                                    \
    "200 membership_changed 'what':'b was lost; stopping the workers'\n"                  \
    "200 workers_signalled 'attempt':0\n"                                                 \
    "201 attempt_ended 'attempt':0,'first_heartbeat':110,'last_heartbeat':190\n" ATTEMPT( \
        230, 1, 0) "300 attempt_ended 'attempt':1,'first_heartbeat':232\n" SUCCESS(300)
#define VICTIM NODE(101, "b") ATTEMPT(105, 0, 1)
/* Its clock is 1.5 s ahead. */
#define SPARE                                                 \
    NODE(111.5, "c")                                          \
    "201.5 membership_changed 'what':'b was lost'\n" ATTEMPT( \
        231.5, 1, 1) "301.5 attempt_ended 'attempt':1,'first_heartbeat':233.5\n" SUCCESS(301.5)

TEST(nodes_with_different_clocks_merge_into_one_job)
{
    struct launcher_record *spare = record(SPARE);
    const struct job_history *history =
        HISTORY(spare, record(VICTIM), record(SURVIVOR), record(NODE(100, "a")));
    assert_seconds(spare->start, 111.5); /* the records are left as they were */
    assert_seconds(spare->attempts[0].start, 231.5);
    assert_seconds(spare->incidents[INCIDENT_MEMBERSHIP_CHANGE].items[0].time, 201.5);
    assert_string_equal(spans_of(history), "waiting 105, startup 110, training 190, recovery 201, "
                                           "waiting 230, recovery 232, training 300");
    assert_int_equal(history->launcher_count, 3);
    assert_int_equal(history->incidents[INCIDENT_MEMBERSHIP_CHANGE].count, 1);
    assert_seconds(history->launchers[2].clock_offset, -1.5);
    assert_true(history->is_complete);
    assert_string_equal(history->outcome, "succeeded");
    assert_int_equal(history->generations[0].ending, GENERATION_MEMBERSHIP_CHANGED);
    assert_true(history->generations[0].attempts[1].is_lost);
    assert_seconds(history->generations[0].attempts[1].end, 200);
    assert_int_equal(history->generations[1].attempts[1].launcher, 2);
}

TEST(a_spare_alone_does_not_know_what_came_before_its_turn)
{
    const struct job_history *history = HISTORY(record(SPARE));
    assert_false(history->is_complete);
    assert_string_equal(spans_of(history), "unknown 231.5, startup 233.5, training 301.5");
}

TEST(a_node_that_was_set_aside_does_not_know_what_came_after)
{
    const struct job_history *history =
        HISTORY(record(VICTIM "200 membership_changed 'what':'b is set aside'\n"
                              "200 workers_signalled 'attempt':0\n"
                              "200 attempt_ended 'attempt':0\n"
                              "200 node_set_aside 'why':'Xid 79'\n" SUCCESS(300)));
    assert_int_equal(history->generations[0].ending, GENERATION_MEMBERSHIP_CHANGED);
    assert_string_equal(history->launchers[0].why_set_aside, "Xid 79");
    assert_string_equal(spans_of(history), "waiting 105, training 200, unknown 300");
}

TEST(the_outcome_is_not_that_of_a_spare_that_left)
{
    struct launcher_record *left =
        record(NODE(102, "c") "103 job_ended 'status':143,'outcome':'signalled'");
    struct launcher_record *stayed =
        record(NODE(102, "d") "400 job_ended 'status':124,'outcome':'timed_out'");
    assert_null(HISTORY(record(VICTIM), left)->outcome);
    assert_string_equal(HISTORY(record(VICTIM), left, stayed)->outcome, "timed_out");
    assert_string_equal(HISTORY(record(SURVIVOR), stayed)->outcome, "succeeded");
}

TEST(an_old_change_is_not_why_a_generation_ended)
{
    const struct job_history *history =
        HISTORY(record(NODE(100, "a") ATTEMPT(100, 0, 0) //
                       "110 membership_changed 'what':'a spare left'\n"
                       "200 workers_signalled 'attempt':0\n" ATTEMPT(201, 1, 0) //
                       "250 restart_requested\n"
                       "250 membership_changed 'what':'a restart was asked for'\n"
                       "250 workers_signalled 'attempt':1\n" ATTEMPT(251, 2, 0) //
                       "300 job_ended 'status':143,'outcome':'signalled'\n"));
    assert_int_equal(history->generations[0].ending, GENERATION_END_UNKNOWN);
    assert_int_equal(history->generations[1].ending, GENERATION_RESTART_REQUESTED);
    assert_int_equal(history->incidents[INCIDENT_MEMBERSHIP_CHANGE].count, 1);
    assert_string_equal(history->generations[2].cause, "stopped by SIGTERM");
}

static bool same(struct launcher_record *a, struct launcher_record *b)
{
    assert_int_equal(launcher_records_share_job(a, b), launcher_records_share_job(b, a));
    return launcher_records_share_job(a, b);
}

TEST(launchers_of_one_job_are_told_from_others)
{
    struct launcher_record *survivor = record(SURVIVOR);
    assert_true(same(survivor, record(VICTIM)));
    assert_true(same(survivor, record(SPARE)));
    assert_true(same(survivor, record(NODE(150, "never-ran"))));
    assert_true(same(running(record(VICTIM)), record(NODE(900, "late"))));
    assert_false(same(record(VICTIM), record(NODE(900, "late"))));
    assert_false(same(survivor, record(NODE(400, "rerun") ATTEMPT(401, 0, 1))));
    assert_false(same(survivor, record(NODE(101, "twin") ATTEMPT(105, 0, 0))));
    assert_false(same(survivor, record(NODE(101, "other-store") "105 attempt_started 'attempt':0,"
                                                                "'node_rank':1,'store_port':5")));
    assert_false(same(survivor, record("150 job_started 'name':'x','nodes':2,'job_id':'other'")));
    assert_false(same(record(ALONE SUCCESS(200)),
                      record("150 job_started 'name':'x','nodes':1,'node_rank':0")));
    assert_false(same(survivor, record("")));
}

TEST(lines_that_are_not_events_are_skipped)
{
    struct launcher_record *own = record_of_text(
        BYTE_ORDER_MARK "{\"version\":1,\"time\":1,\"event\":\"job_started\"}\r\n\r\n \n"
                        "{\"version\":1,\"time\":2,\"event\":\"from_the_future\"}\n"
                        "[1]\n\xff\n{\"version\":1,\"time\":3,\"event\":\"job_en\n");
    assert_seconds(own->start, 1);
    assert_seconds(own->last_event, 2);
    assert_int_equal(own->damaged_lines, 3);
    assert_true(isnan(own->end));
    assert_null(HISTORY(record("")));
}

TEST(files_that_cannot_be_read_are_refused_by_name)
{
    struct error error;
    file_write("newer", "{\"version\":2}\n", true, 0600);
    file_write("empty", "", true, 0600);
    file_write("large", "", true, 0600);
    assert_int_equal(truncate("large", MAX_EVENT_FILE_BYTES + 1), 0);
    const char *cases[][2] = {{"newer", "newer has events of version 2"},
                              {"empty", "empty is not a job's events"},
                              {"large", "large is larger than the 256 MiB"},
                              {"none", "cannot read none: No such file"},
                              {".", "not a regular file"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_null(launcher_record_load(&arena, cases[i][0], &error));
        assert_contains(error.message, cases[i][1]);
    }
}

TEST(events_read_in_any_pieces_give_the_same_record)
{
    const char *text = events(SURVIVOR);
    uint64_t seed = 1;
    for (int round = 0; round < 50; round++) {
        struct launcher_record *own = record("");
        for (size_t from = 0, to = 0; text[to];) { /* as a reader of a growing file does */
            to += strnlen(text + to, pick(&seed, 200));
            from += feed(own, text + from, to - from);
        }
        assert_int_equal(own->damaged_lines, 0);
        assert_int_equal(own->attempt_count, 2);
        assert_string_equal(own->outcome, "succeeded");
        assert_string_equal(spans_of(HISTORY(own)), spans_of(HISTORY(record(SURVIVOR))));
    }
}

TEST(a_change_that_all_nodes_record_is_listed_once_each_time_that_it_happens)
{
    const struct job_history *history =
        HISTORY(record(NODE(100, "a") "110 membership_changed 'what':'x left; stopping'\n"
                                      "112 membership_changed 'what':'x left'\n"),
                record(NODE(100, "b") "111 membership_changed 'what':'x left; waiting'\n"
                                      "111 membership_changed 'what':'y left'\n"
                                      "130 membership_changed 'what':'x left'\n"));
    const struct incidents *changes = &history->incidents[INCIDENT_MEMBERSHIP_CHANGE];
    const double times[] = {110, 111, 112, 130};
    assert_int_equal(changes->count, COUNT_OF(times));
    for (int i = 0; i < changes->count; i++)
        assert_seconds(changes->items[i].time, times[i]);
}

TEST(changes_within_one_millisecond_keep_their_order)
{
    const struct job_history *history =
        HISTORY(record(NODE(100, "a") "110 membership_changed 'what':'x was lost'\n"
                                      "110 membership_changed 'what':'y joined'\n"));
    assert_string_equal(history->incidents[INCIDENT_MEMBERSHIP_CHANGE].items[0].text, "x was lost");
}

TEST(an_attempt_keeps_as_many_workers_as_the_limit_allows)
{
    struct buffer pids = {0};
    for (int i = 0; i < 70000; i++)
        buffer_add(&pids, "1,");
    const char *lines = arena_printf(&arena, ALONE "101 attempt_started 'pids':[%s1]",
                                     buffer_finish(&pids, &arena));
    assert_int_equal(record(lines)->attempts[0].worker_count, 1 << 16);
}

TEST(a_line_that_is_too_long_does_not_hold_up_the_reader)
{
    char *text = arena_alloc(&arena, MAX_EVENT_LINE_BYTES + 1, 1);
    struct launcher_record *own = record(ALONE);
    assert_int_equal(feed(own, text, MAX_EVENT_LINE_BYTES + 1), MAX_EVENT_LINE_BYTES);
    assert_int_equal(own->damaged_lines, 1);
}

static struct launcher_record *random_record(uint64_t *seed, unsigned node)
{
    static const char *const names[] = {
        "attempt_started", "attempt_started", "workers_signalled",  "attempt_ended",
        "job_ended",       "attempt_failed",  "membership_changed", "restart_requested",
        "worker_exited",   "hang_warning",    "progress_resumed",   "heartbeats_missed"};
    struct buffer lines = {0};
    unsigned time = pick(seed, 50), attempt = 0;
    buffer_printf(&lines, "%u job_started 'name':'%u','host':'%u','nodes':3\n", time, node, node);
    for (unsigned left = pick(seed, 16); left > 0; left--) {
        time = pick(seed, 10) ? time + pick(seed, 30) : pick(seed, 300); /* a clock may be set */
        unsigned which = pick(seed, COUNT_OF(names));
        attempt += which < 2;
        buffer_printf(&lines,
                      "%u %s 'attempt':%u,'pids':[1],'rank':0,'first_%s':%u,'seconds':%u,"
                      "'last_heartbeat':%u,'cause':{'reason':'%s'},'hang':{'seconds':5}\n",
                      time, names[which], attempt, time % 2 ? "output" : "heartbeat",
                      pick(seed, 300), pick(seed, 60), pick(seed, 300),
                      pick(seed, 2) ? "hung" : "exit");
    }
    struct launcher_record *parsed = record(buffer_finish(&lines, &arena));
    return pick(seed, 3) ? parsed : running(parsed);
}

TEST(any_events_give_times_that_are_in_order_and_add_up)
{
    uint64_t seed = 2;
    for (int round = 0; round < 300; round++) {
        const struct job_history *history =
            HISTORY(random_record(&seed, 0), random_record(&seed, 1), random_record(&seed, 2));
        double time = history->start, sum = 0;
        for (int i = 0; i < history->generation_count; i++) {
            const struct generation_record *next = &history->generations[i];
            const double times[] = {next->start, next->training_from, next->training_to,
                                    next->stopped, next->end};
            for (size_t j = 0; j < COUNT_OF(times); j++) {
                assert_true(times[j] >= time);
                time = times[j];
            }
        }
        assert_true(time <= history->end);
        for (int use = 0; use < TIME_USE_COUNT; use++)
            sum += history->seconds[use];
        assert_seconds(sum, history->end - history->start);
    }
}

#define FAILURE(time, number) \
#time " attempt_failed 'attempt':" #number ",'cause':{'reason':'exit'}\n"
#define STOP(time) #time " job_ended 'status':143,'outcome':'signalled'\n"

TEST(a_generation_that_never_took_a_step_did_not_train)
{
    const struct job_history *history = HISTORY(record(
        ALONE ATTEMPT(100, 0, 0) //
        "150 attempt_ended 'attempt':0,'first_heartbeat':110,'last_heartbeat':150\n" FAILURE(150, 0)
            ATTEMPT(150, 1, 0)                                                                  //
        "200 attempt_ended 'attempt':1,'first_output':151\n" FAILURE(200, 1) ATTEMPT(200, 2, 0) //
        "300 attempt_ended 'attempt':2,'first_heartbeat':210\n" SUCCESS(300)));
    assert_string_equal(spans_of(history), "startup 110, training 150, recovery 210, training 300");
    assert_seconds(history->generations[0].recovery, 60);
    assert_int_equal(history->recovery_until, SIGN_HEARTBEAT);
    history = HISTORY(record(
        ALONE ATTEMPT(100, 0, 0) "200 heartbeats_missed 'attempt':0\n"
                                 "200 attempt_ended 'attempt':0,'first_output':101\n" STOP(200)));
    assert_string_equal(spans_of(history), "startup 200");
}

TEST(without_heartbeats_a_recovery_lasts_until_the_first_output)
{
    const struct job_history *history =
        HISTORY(record(ALONE ATTEMPT(100, 0, 0) "150 attempt_ended 'attempt':0\n" FAILURE(150, 0)
                           ATTEMPT(150, 1, 0) //
                       "300 attempt_ended 'attempt':1,'first_output':152\n" SUCCESS(300)));
    assert_int_equal(history->generations[0].recovery_until, SIGN_OUTPUT);
    assert_int_equal(history->recovery_until, SIGN_OUTPUT);
}

static const char *spans_after_start(const char *lines)
{
    return spans_of(
        HISTORY(running(record(arena_printf(&arena, ALONE ATTEMPT(100, 0, 0) "%s", lines)))));
}

#define BEATS(last) \
    "900 attempt_ended 'attempt':0,'step':100,'first_heartbeat':110,'last_heartbeat':" #last "\n"
#define OUTPUT "900 attempt_ended 'attempt':0,'first_output':110,'last_output':900\n"
#define HUNG "startup 110, training 200, hang 900"
#define TRAINED "startup 110, training 900"
#define WARNING "500 hang_warning 'attempt':0,'seconds':300,'summary':'s'\n"
#define RESUMED(time, seconds) #time " progress_resumed 'attempt':0,'seconds':" #seconds "\n"

TEST(a_hang_that_no_timeout_detected_is_not_training)
{
    static const char *const cases[][2] = {
        {BEATS(200) FAILURE(900, 0) STOP(900), HUNG},
        {BEATS(200) STOP(900), HUNG},
        {BEATS(890) STOP(900), TRAINED},
        {"900 sections_timed 'attempt':0,'last_change':201,'open':[{'has_timeout':true}]\n" BEATS(
             200) STOP(900),
         TRAINED},
        {WARNING OUTPUT STOP(900), HUNG},
        {WARNING RESUMED(890, 690) OUTPUT FAILURE(900, 0) STOP(900), HUNG},
        {WARNING RESUMED(600, 400) OUTPUT STOP(900), TRAINED},
        {WARNING OUTPUT SUCCESS(900), TRAINED},
        {WARNING RESUMED(603, 400) BEATS(900) SUCCESS(900),
         "startup 110, training 200, hang 600, training 900"},
        {"110 attempt_progressed 'attempt':0,'first':'heartbeat'\n" WARNING,
         "startup 110, training 200, hang 1000"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_string_equal(spans_after_start(cases[i][0]), cases[i][1]);
}

/* clang-format off */
#define RESTORED(time, dir, step) #time " state_restored 'dir':'" dir "','step':" #step "\n"
#define MADE(time, dir, step, seconds) \
    #time " attempt_ended\n" \
    #time " state_progress 'dir':'" dir "','last_step':" #step ",'seconds':" #seconds "\n"
#define SAVED(time, dir, step) #time " state_saved 'dir':'" dir "','step':" #step "\n"
/* clang-format on */

TEST(lost_steps_are_not_training)
{
    const struct job_history *history =
        HISTORY(record(ALONE ATTEMPT(100, 0, 0) RESTORED(110, "a", 0) MADE(212, "a", 100, 100) //
                       ATTEMPT(212, 1, 0) "213 attempt_ended\n"                                //
                       ATTEMPT(213, 2, 0) RESTORED(215, "a", 90) MADE(300, "a", 170, 80)       //
                       SAVED(301, "a", 170) SUCCESS(301)));
    assert_string_equal(spans_of(history), "startup 110, training 200, lost_steps 212, "
                                           "recovery 215, training 300, stopping 301");
    assert_int_equal(history->generations[0].state.lost_steps, 10);
    assert_int_equal(history->generations[1].state.lost_steps, -1);
    assert_int_equal(history->generations[0].recovery_until, SIGN_RESTORE);
    assert_int_equal(history->lost_steps, 10);
    assert_int_equal(history->state.step, 170);
    assert_int_equal(history->state.disk_step, 170);
    assert_seconds(history_training_share(history), 175.0 / 201);
}

TEST(a_fall_back_to_an_old_save_loses_the_steps_of_earlier_generations)
{
    const struct job_history *history = HISTORY(
        running(record(ALONE ATTEMPT(100, 0, 0) RESTORED(100, "a", 0) MADE(200, "a", 100, 100) //
                       ATTEMPT(200, 1, 0) RESTORED(200, "a", 100) MADE(300, "a", 200, 100)     //
                       ATTEMPT(300, 2, 0) RESTORED(310, "a", 40))));
    assert_string_equal(spans_of(history),
                        "training 140, lost_steps 300, recovery 310, training 1000");
    assert_int_equal(history->generations[0].state.lost_steps, 0);
    assert_int_equal(history->generations[1].state.lost_steps, 160);
}

TEST(a_job_that_gives_up_loses_what_its_slowest_node_made_after_the_last_save)
{
#define GAVE_UP SAVED(201, "a", 80) "201 job_ended 'status':3,'outcome':'failed'\n"
    const struct job_history *history =
        HISTORY(record(NODE(100, "a") ATTEMPT(100, 0, 0) RESTORED(100, "a", 0)
                           MADE(200, "a", 101, 100) GAVE_UP),
                record(NODE(100, "b") ATTEMPT(100, 0, 1) RESTORED(100, "a", 0)
                           MADE(200, "a", 100, 100) GAVE_UP));
    assert_string_equal(spans_of(history), "training 180, lost_steps 200, stopping 201");
    assert_int_equal(history->lost_steps, 20);
}

TEST(each_directory_has_its_own_steps)
{
    const struct job_history *history = HISTORY(running(record(
        ALONE ATTEMPT(100, 0, 0) RESTORED(100, "a", 0) RESTORED(150, "b", 0) //
        MADE(200, "b", 50, 50) MADE(200, "a", 900, 50)                       //
        ATTEMPT(200, 1, 0) RESTORED(200, "a", 900) RESTORED(201, "b", 45) SAVED(202, "a", 900))));
    assert_string_equal(spans_of(history), "training 195, lost_steps 200, training 1000");
    assert_int_equal(history->lost_steps, 5);
    assert_int_equal(history->state.disk_step, -1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_crash_and_a_hang_are_accounted_for),
        cmocka_unit_test(a_hang_in_start_up_trained_for_no_time),
        cmocka_unit_test(a_job_with_no_end_runs_until_now_or_stopped_at_its_last_event),
        cmocka_unit_test(nodes_with_different_clocks_merge_into_one_job),
        cmocka_unit_test(a_spare_alone_does_not_know_what_came_before_its_turn),
        cmocka_unit_test(a_node_that_was_set_aside_does_not_know_what_came_after),
        cmocka_unit_test(the_outcome_is_not_that_of_a_spare_that_left),
        cmocka_unit_test(an_old_change_is_not_why_a_generation_ended),
        cmocka_unit_test(launchers_of_one_job_are_told_from_others),
        cmocka_unit_test(lines_that_are_not_events_are_skipped),
        TEST_WITH_DIR(files_that_cannot_be_read_are_refused_by_name),
        cmocka_unit_test(events_read_in_any_pieces_give_the_same_record),
        cmocka_unit_test(a_change_that_all_nodes_record_is_listed_once_each_time_that_it_happens),
        cmocka_unit_test(changes_within_one_millisecond_keep_their_order),
        cmocka_unit_test(an_attempt_keeps_as_many_workers_as_the_limit_allows),
        cmocka_unit_test(a_line_that_is_too_long_does_not_hold_up_the_reader),
        cmocka_unit_test(any_events_give_times_that_are_in_order_and_add_up),
        cmocka_unit_test(a_generation_that_never_took_a_step_did_not_train),
        cmocka_unit_test(without_heartbeats_a_recovery_lasts_until_the_first_output),
        cmocka_unit_test(a_hang_that_no_timeout_detected_is_not_training),
        cmocka_unit_test(lost_steps_are_not_training),
        cmocka_unit_test(a_fall_back_to_an_old_save_loses_the_steps_of_earlier_generations),
        cmocka_unit_test(a_job_that_gives_up_loses_what_its_slowest_node_made_after_the_last_save),
        cmocka_unit_test(each_directory_has_its_own_steps),
    };
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    arena_free(&arena);
    return failed;
}
