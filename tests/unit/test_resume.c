/* The restore plans, against a model in which each table is one number. */
#include "testing.h"

#include "base/files.h"
#include "ps/checkpoint/resume.h"

enum {
    TABLES = 3,
    CHANGES = 40,
    EMPTY = 0,
};

static struct table_config tables[TABLES] = {{.id = 0}, {.id = 1}, {.id = 2}};
static const struct ps_config config = {.tables = tables, .table_count = TABLES};

struct contents {
    uint64_t tables[TABLES];
};

static struct run {
    struct arena arena;
    struct resume_rules rules;
    struct resume_state state;
    struct contents live;
    struct contents saves[CHANGES + 2]; /* by number */
    int save_count;
    bool has_updates;
} run;

static void follow(struct contents *contents, const struct restore_step *step)
{
    for (int i = 0; i < TABLES; i++) {
        uint64_t saved = restore_reads_save(step) ? run.saves[step->number].tables[i] : EMPTY;
        if (step->table != ALL_TABLES && step->table != i)
            continue;
        contents->tables[i] =
            step->action == RESTORE_MERGE ? contents->tables[i] * 31 + saved : saved;
    }
}

static struct contents made_by(const struct restore_plan *plan)
{
    struct contents contents = {0};
    for (int i = 0; i < plan->count; i++)
        follow(&contents, &plan->steps[i]);
    return contents;
}

static void expect_plan(const struct restore_plan *plan, struct contents expected)
{
    struct contents made = made_by(plan);
    assert_memory_equal(&made, &expected, sizeof made);
}

static void begin(bool takes_latest)
{
    arena_free(&run.arena);
    run = (struct run){.rules = {.config = &config, .takes_latest = takes_latest},
                       .saves = {[1] = {{101, 102, 103}}},
                       .save_count = 1};
}

static void train(uint64_t *seed)
{
    for (int i = 0; i < TABLES; i++)
        run.live.tables[i] = 1 + pick(seed, 1U << 30);
    run.has_updates = true;
}

/* The state goes through its text each time, as it does between processes. */
static void change(struct table_change change)
{
    change.has_updates = run.has_updates;
    follow(&run.live, &change.step);
    run.has_updates = !resume_advance(&run.state, &run.arena, &run.rules, &change);
    assert_true(resume_parse(&run.state, &run.arena, resume_format(&run.state, &run.arena), "",
                             &(struct error){0}));
    if (!run.has_updates)
        expect_plan(&run.state.job_plan, run.live);
}

static void save(enum save_cause cause, int table)
{
    run.saves[++run.save_count] = run.live;
    const char *path = cause == CAUSE_SCRIPT ? arena_printf(&run.arena, "%d", table) : NULL;
    change((struct table_change){.step = {.action = RESTORE_LOAD,
                                          .table = table,
                                          .path = path,
                                          .number = run.save_count,
                                          .is_saved = true},
                                 .cause = cause});
}

static void load_or_clear(enum restore_action action, int table)
{
    change((struct table_change){
        .step = {.action = action, .table = table, .path = "pretrained", .number = 1}});
}

TEST(a_server_alone_gets_back_all_but_the_updates_since_the_last_save)
{
    for (uint64_t round = 0; round < 300; round++) {
        uint64_t seed = round;
        begin(round % 2);
        struct contents expected = run.live;
        for (int i = 0; i < CHANGES; i++) {
            int table = (int)pick(&seed, TABLES + 1) - 1;
            unsigned kind = pick(&seed, 6);
            enum save_cause cause = pick(&seed, 2) ? CAUSE_SCRIPT : pick(&seed, CAUSE_FINISH + 1);
            if (kind == 5) {
                train(&seed);
                continue;
            }
            if (kind <= RESTORE_CLEAR)
                load_or_clear(kind, table);
            else
                save(cause, table = cause == CAUSE_SCRIPT ? table : ALL_TABLES);
            follow(&expected,
                   &(struct restore_step){.action = kind <= RESTORE_CLEAR ? kind : RESTORE_LOAD,
                                          .table = table,
                                          .number = kind <= RESTORE_CLEAR ? 1 : run.save_count});
            expect_plan(&run.state.server_plan, expected);
        }
    }
}

TEST(a_job_goes_back_to_the_scripts_save_unless_a_later_one_counts)
{
    for (uint64_t round = 0; round < 300; round++) {
        uint64_t seed = round;
        begin(round % 4 == 0);
        struct contents expected = run.live;
        bool script_has_saved = false;
        for (int i = 0; i < CHANGES; i++) {
            enum save_cause cause = pick(&seed, CAUSE_FINISH + 1);
            train(&seed);
            save(cause, ALL_TABLES);
            bool counts = cause == CAUSE_SCRIPT || cause == CAUSE_INTERVAL ||
                          run.rules.takes_latest || !script_has_saved;
            if (counts) {
                expected = run.live;
                script_has_saved = cause == CAUSE_SCRIPT;
            }
            expect_plan(&run.state.job_plan, expected);
        }
    }
}

TEST(tables_that_the_script_saves_one_by_one_count_together)
{
    uint64_t seed = 1;
    begin(false);
    train(&seed);
    save(CAUSE_SCRIPT, ALL_TABLES);
    struct contents first = run.live;
    train(&seed);
    for (int i = 0; i < TABLES; i++) {
        expect_plan(&run.state.job_plan, first);
        save(CAUSE_SCRIPT, i);
    }
    expect_plan(&run.state.job_plan, run.live);
}

TEST(the_resume_file_of_each_release_is_read)
{
    begin(false);
    const char *text = file_read(&run.arena, FIXTURES "/resume-v1.json", MAX_RESUME_STATE_BYTES);
    assert_true(resume_parse(&run.state, &run.arena, text, "", &(struct error){0}));
    const struct restore_plan *plan = &run.state.job_plan;
    assert_true(run.state.job == 0x0123456789abcdef && run.state.serial == 4);
    assert_true(run.state.anchor == ANCHOR_SAVE && run.state.server_plan.count == 1);
    assert_int_equal(plan->count, 3);
    assert_string_equal(plan->steps[0].path, "model");
    assert_true(plan->steps[0].number == 2 && plan->steps[0].time == 1798900000.25);
    assert_true(plan->steps[1].action == RESTORE_CLEAR && plan->steps[1].table == 1);
    assert_true(plan->steps[2].action == RESTORE_MERGE && !plan->steps[2].is_saved);
    arena_free(&run.arena);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_server_alone_gets_back_all_but_the_updates_since_the_last_save),
        cmocka_unit_test(a_job_goes_back_to_the_scripts_save_unless_a_later_one_counts),
        cmocka_unit_test(tables_that_the_script_saves_one_by_one_count_together),
        cmocka_unit_test(the_resume_file_of_each_release_is_read),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
