/* `longboat checkpoint`: looking into a checkpoint, and converting it. This file has the actions
 * for a parameter server's tables. */
#include "base/log.h"
#include "base/text.h"
#include "cli/checkpoint_state.h"
#include "cli/commands.h"
#include "cli/opt_info.h"
#include "ps/checkpoint/save_txn.h"
#include "ps/checkpoint/saved_file.h"
#include "ps/config/table_fields.h"
#include "ps/convert/convert.h"
#include "ps/wire/control_message.h"

#include <inttypes.h>
#include <stdio.h>

static const struct option_def definitions[] = {
    {"table", .kind = OPTION_INTEGER, .value = "ID", .max = INT32_MAX, .help = "Only this table."},
    {"servers", .kind = OPTION_INTEGER, .value = "N", .min = 1, .max = 1000, .default_text = "1",
     .help = "For to-paddle: the number of Paddle's servers to name the files after."},
    {"json", .kind = OPTION_SWITCH, .help = "For inspect: print JSON."},
    {"help", .letter = 'h', .kind = OPTION_SWITCH, .help = "Show this help."},
    {0},
};

static const struct option_group group = {NULL, definitions, TIER_NATIVE};

struct checkpoint_task {
    const struct options *options;
    struct arena *arena;
    int table;
    const char *source;
    struct manifest manifest; /* with only the chosen table, if one is */
    struct convert_output output;
    struct error error;
};

struct checkpoint_totals {
    uint64_t rows, bytes;
    int files;
};

static struct checkpoint_totals sum_parts(const struct saved_table *table)
{
    struct checkpoint_totals totals = {0};
    for (int i = 0; i < table->part_count; i++) {
        totals.rows += table->parts[i].rows;
        totals.files += table->parts[i].file_count;
        for (int j = 0; j < table->parts[i].file_count; j++)
            totals.bytes += table->parts[i].files[j].bytes;
    }
    return totals;
}

static void print_json(const struct checkpoint_task *task, const struct strlist *kept)
{
    const struct manifest *manifest = &task->manifest;
    json_t *tables = json_array();
    json_t *earlier = json_array();
    for (int i = 0; i < manifest->table_count; i++) {
        struct saved_table *table = &manifest->tables[i];
        struct checkpoint_totals totals = sum_parts(table);
        struct fields description = fields_write_json();
        table_fields(&description, &table->config, 0);
        json_array_append_new(tables,
                              json_pack("{si si sI sI si so}", "id", table->config.id, "mode",
                                        (int)table->mode, "rows", (json_int_t)totals.rows, "bytes",
                                        (json_int_t)totals.bytes, "files", totals.files,
                                        "description", description.object));
    }
    for (int i = 0; i < kept->count; i++)
        json_array_append_new(earlier, json_text(kept->items[i]));
    puts(json_finish(json_pack("{si si sf ss so? so so}", "version", CHECKPOINT_VERSION, "number",
                               manifest->number, "time", manifest->time, "origin",
                               save_origin_name(manifest->origin), "metadata",
                               metadata_parse(manifest->metadata), "tables", tables, "earlier",
                               earlier),
                     task->arena));
}

static bool inspect(struct checkpoint_task *task)
{
    static const char *const modes[] = {"", ", delta save", ", base save", ", end of day"};
    const struct manifest *manifest = &task->manifest;
    struct strlist kept;
    if (!checkpoint_list_kept(&kept, task->arena, task->source, &task->error))
        return false;
    if (option(task->options, "json")->number) {
        print_json(task, &kept);
        return true;
    }
    printf("%s: save %d, begun at %s%s\n", task->source, manifest->number,
           manifest_date(manifest, task->arena),
           manifest->origin == ORIGIN_SCRIPT    ? " by the script"
           : manifest->origin == ORIGIN_UNKNOWN ? ""
                                                : " by the servers");
    json_t *metadata = metadata_parse(manifest->metadata);
    if (metadata) { /* as ASCII, so that it holds no control character */
        fputs("  metadata: ", stdout);
        json_dumpf(metadata, stdout, JSON_ENSURE_ASCII);
        putchar('\n');
    }
    json_decref(metadata);
    for (int i = 0; i < manifest->table_count; i++) {
        const struct saved_table *table = &manifest->tables[i];
        struct checkpoint_totals totals = sum_parts(table);
        printf("  table %d: %s; %" PRIu64 " %s%s, %" PRIu64 " bytes in %d file%s%s\n",
               table->config.id, table_summary(task->arena, &table->config), totals.rows,
               table->config.kind == TABLE_DENSE ? "element" : "row", plural((long)totals.rows),
               totals.bytes, totals.files, plural(totals.files), modes[table->mode]);
    }
    for (int i = 0; i < kept.count; i++)
        printf("  earlier: %s\n", kept.items[i]);
    return true;
}

static bool verify(struct checkpoint_task *task)
{
    const struct manifest *manifest = &task->manifest;
    int files = 0;
    int damaged = 0;
    for (int i = 0; i < manifest->table_count; i++) {
        for (int j = 0; j < manifest->tables[i].part_count; j++) {
            const struct saved_part *part = &manifest->tables[i].parts[j];
            for (int k = 0; k < part->file_count; k++, files++)
                if (!saved_file_read(manifest->dir, &part->files[k], (struct saved_file_reader){0},
                                     &task->error))
                    damaged += error_report(&task->error) != 0;
        }
    }
    for (int i = 0; i < manifest->handover_count; i++, files++)
        if (!saved_file_read(manifest->dir, &manifest->handovers[i], (struct saved_file_reader){0},
                             &task->error))
            damaged += error_report(&task->error) != 0;
    if (damaged)
        return fail(&task->error, ERROR_FAILED,
                    "%s cannot be loaded: damage in %d of its %d file%s", task->source, damaged,
                    files, plural(files));
    printf("%s is whole: %d table%s in %d file%s\n", task->source, manifest->table_count,
           plural(manifest->table_count), files, plural(files));
    return true;
}

static bool to_numpy(struct checkpoint_task *task)
{
    for (int i = 0; i < task->manifest.table_count; i++)
        if (!npy_export(&task->manifest, &task->manifest.tables[i], &task->output, &task->error))
            return false;
    return true;
}

static bool to_paddle(struct checkpoint_task *task)
{
    int servers = (int)option(task->options, "servers")->number;
    for (int i = 0; i < task->manifest.table_count; i++)
        if (!paddle_export(&task->manifest, &task->manifest.tables[i], servers, &task->output,
                           &task->error))
            return false;
    return true;
}

static bool from_paddle(struct checkpoint_task *task)
{
    struct ps_settings settings;
    if (!opt_info_read(&settings, task->options, &task->error))
        return false;
    if (task->table != ALL_TABLES && !config_find_table(&settings.config, task->table))
        return fail_invalid(&task->error, "--config describes no table %d", task->table);
    return paddle_import(&settings.config, task->table, task->source, &task->output, &task->error);
}

static const struct checkpoint_action {
    const char *name;
    const char *operands;
    const char *option; /* the one beside --table that it takes */
    bool writes;
    bool (*run)(struct checkpoint_task *task);
} actions[] = {
    {"inspect", "CHECKPOINT", "json", false, inspect},
    {"verify", "CHECKPOINT", NULL, false, verify},
    {"export", "CHECKPOINT NEW_DIR", NULL, true, to_numpy},
    {"to-paddle", "CHECKPOINT NEW_DIR", "servers", true, to_paddle},
    {"from-paddle", "DIR NEW_CHECKPOINT", "config", true, from_paddle},
};

static bool check_options(struct checkpoint_task *task, const struct checkpoint_action *action)
{
    for (size_t i = 0; i < COUNT_OF(actions); i++) {
        const char *given =
            actions[i].option ? option(task->options, actions[i].option)->source : NULL;
        if (given && &actions[i] != action)
            return fail_invalid(&task->error, "%s is for %s, and not for %s", given,
                                actions[i].name, action->name);
    }
    return true;
}

static bool read_source(struct checkpoint_task *task)
{
    struct manifest *manifest = &task->manifest;
    checkpoint_pin(task->source); /* until the process ends */
    if (manifest_read(manifest, task->arena, task->source, &task->error) != MANIFEST_GOOD)
        return false;
    if (task->table == ALL_TABLES)
        return true;
    if (manifest->snapshot.world_size)
        return fail_invalid(
            &task->error,
            "--table is for a parameter server's tables, and %s holds a training state",
            task->source);
    manifest->tables = (struct saved_table *)manifest_find(manifest, task->table);
    manifest->table_count = 1;
    if (!manifest->tables)
        return fail_invalid(&task->error, "%s has no table %d", task->source, task->table);
    return true;
}

static bool run_on_state(struct checkpoint_task *task, const struct checkpoint_action *action,
                         const struct strlist *operands)
{
    const struct manifest *manifest = &task->manifest;
    if (action->run == inspect)
        return checkpoint_state_inspect(manifest, task->arena, task->source,
                                        option(task->options, "json")->number, &task->error);
    if (action->run == verify)
        return checkpoint_state_verify(manifest, task->source, &task->error);
    if (action->run != to_numpy)
        return fail_invalid(&task->error,
                            "%s is for a parameter server's tables, and %s holds a training state; "
                            "export writes its models",
                            action->name, task->source);
    return output_begin(&task->output, task->arena, operands->items[2], &task->error) &&
           checkpoint_state_export(manifest, &task->output, &task->error);
}

static bool run_action(struct checkpoint_task *task, const struct strlist *operands)
{
    const struct checkpoint_action *action = actions;
    while (!text_equal(action->name, operands->items[0]))
        if (++action == actions + COUNT_OF(actions))
            return fail_invalid(&task->error, "checkpoint can %s, and not '%s'",
                                "inspect, verify, export, to-paddle or from-paddle",
                                operands->items[0]);
    if (operands->count != 2 + action->writes)
        return fail_invalid(&task->error, "usage: longboat checkpoint %s %s", action->name,
                            action->operands);
    task->source = operands->items[1];
    if (!check_options(task, action) || (action->run != from_paddle && !read_source(task)))
        return false;
    if (task->manifest.snapshot.world_size)
        return run_on_state(task, action, operands);
    if (!action->writes)
        return action->run(task);
    if (!output_begin(&task->output, task->arena, operands->items[2], &task->error))
        return false;
    return output_end(&task->output, action->run(task), &task->error);
}

static int run(struct invocation *invocation)
{
    const struct option_value *table = option(&invocation->options, "table");
    struct checkpoint_task task = {.options = &invocation->options,
                                   .arena = invocation->arena,
                                   .table = table->text ? (int)table->number : ALL_TABLES};
    return run_action(&task, &invocation->options.operands) ? 0 : error_report(&task.error);
}

const struct cli_command checkpoint_command = {
    .name = "checkpoint",
    .operands = "ACTION PATH [NEW_DIR]",
    .choices = "inspect|verify|export|to-paddle|from-paddle",
    .takes_options_anywhere = true,
    .summary = "Inspect, verify or convert a checkpoint of a training state or of tables",
    .description =
        "inspect lists what the checkpoint at PATH holds, and verify checks all its files. "
        "export writes a training state's models to NEW_DIR, for safetensors and for torch.load, "
        "and a parameter server's tables as NumPy arrays. to-paddle writes tables in "
        "Paddle's text layout. from-paddle makes a checkpoint of such a directory, whose "
        "tables --config describes.",
    .options = (const struct option_group *const[]){&opt_info_options, &group, NULL},
    .run = run,
};
