#include "ps/config/table_fields.h"

#include <float.h>
#include <limits.h>
#include <math.h>

static const char *const kinds[] = {"sparse", "ctr", "dense"};
static const char *const layouts[] = {"feature_value", "ctr", "unit"};

const char *table_summary(struct arena *arena, const struct table_config *table)
{
    if (table->kind == TABLE_DENSE)
        return arena_printf(arena, "a dense table under %s",
                            dense_rule_name(table->dense_rule.kind));
    const char *rule = sparse_rule_name(table->rule.kind);
    if (table->kind == TABLE_SPARSE)
        return arena_printf(arena, "a sparse table of %zu weights under %s", table->dim, rule);
    return arena_printf(arena, "a CTR table under %s, with an embedx of %zu under %s", rule,
                        table->dim, sparse_rule_name(table->ctr.embedx_rule.kind));
}

static float bound_from_json(const json_t *bounds, size_t index, float none)
{
    const json_t *bound = json_array_get(bounds, index);
    double value = json_number_value(bound);
    return json_is_null(bound) || value > FLT_MAX || value < -FLT_MAX ? none : (float)value;
}

static json_t *bound_to_json(float bound)
{
    return isfinite(bound) ? json_real(bound) : json_null();
}

static bool is_bound(const json_t *value)
{
    return json_is_number(value) || json_is_null(value);
}

static void bounds_field(struct fields *fields, struct sparse_rule *rule)
{
    const json_t *bounds = field_json(fields, "weight_bounds");
    if (fields->writing) {
        json_object_set_new(
            fields->object, "weight_bounds",
            json_pack("[oo]", bound_to_json(rule->lowest), bound_to_json(rule->highest)));
    } else if (json_array_size(bounds) == 2 && is_bound(json_array_get(bounds, 0)) &&
               is_bound(json_array_get(bounds, 1))) {
        rule->lowest = bound_from_json(bounds, 0, -INFINITY);
        rule->highest = bound_from_json(bounds, 1, INFINITY);
    } else if (bounds) {
        field_fail(fields, "weight_bounds", "a list of the lowest weight and the highest");
    }
}

/* A number that the rule has no use for is unknown, so that nobody tunes it in vain. */
static void sparse_rule_fields(struct fields *fields, struct sparse_rule *rule)
{
    const char *names[SPARSE_RULE_COUNT + 1] = {[SPARSE_RULE_COUNT] = "sgd"};
    for (int kind = 0; kind < SPARSE_RULE_COUNT; kind++)
        names[kind] = sparse_rule_name((enum sparse_rule_kind)kind);
    int chosen = field_choice(fields, "rule", (int)rule->kind, names, SPARSE_RULE_COUNT + 1);
    enum sparse_rule_kind kind =
        chosen == SPARSE_RULE_COUNT ? SPARSE_NAIVE : (enum sparse_rule_kind)chosen;
    if (kind != rule->kind)
        *rule = sparse_rule_defaults(kind);
    field_float(fields, "learning_rate", &rule->learning_rate);
    field_float(fields, "initial_range", &rule->initial_range);
    bounds_field(fields, rule);
    if (kind == SPARSE_ADAGRAD || kind == SPARSE_STD_ADAGRAD || kind == SPARSE_TORCH_ADAGRAD)
        field_float(fields, "initial_g2sum", &rule->initial_g2sum);
    if (sparse_rule_is_adam(kind)) {
        field_float(fields, "beta1", &rule->beta1);
        field_float(fields, "beta2", &rule->beta2);
    }
    if (sparse_rule_is_adam(kind) || kind == SPARSE_TORCH_ADAGRAD)
        field_float(fields, "epsilon", &rule->epsilon);
    if (kind == SPARSE_FTRL) {
        field_float(fields, "beta", &rule->beta1);
        field_float(fields, "l1", &rule->l1);
        field_float(fields, "l2", &rule->l2);
    }
}

static void dense_rule_fields(struct fields *fields, struct dense_rule *rule)
{
    const char *names[DENSE_RULE_COUNT + 1] = {[DENSE_RULE_COUNT] = "naive"};
    for (int kind = 0; kind < DENSE_RULE_COUNT; kind++)
        names[kind] = dense_rule_name((enum dense_rule_kind)kind);
    int chosen = field_choice(fields, "rule", (int)rule->kind, names, DENSE_RULE_COUNT + 1);
    enum dense_rule_kind kind =
        chosen == DENSE_RULE_COUNT ? DENSE_SGD : (enum dense_rule_kind)chosen;
    if (kind != rule->kind)
        *rule = dense_rule_defaults(kind);
    field_double(fields, "learning_rate", &rule->learning_rate);
    if (kind == DENSE_ADAM || kind == DENSE_ADAM_D2SUM) {
        field_double(fields, "beta1", &rule->beta1);
        field_double(fields, "beta2", &rule->beta2);
        field_double(fields, "epsilon", &rule->epsilon);
    } else if (kind != DENSE_SGD && kind != DENSE_SUM) {
        field_double(fields, "decay", &rule->beta1);
    }
}

static void ctr_fields(struct fields *fields, struct table_config *table)
{
    struct ctr_config *ctr = &table->ctr;
    if (!fields->writing)
        *ctr = ctr_config_defaults(CTR_UNIT, table->rule);
    ctr->layout = (enum ctr_layout)field_choice(fields, "layout", (int)ctr->layout, layouts,
                                                COUNT_OF(layouts));
    field_bool(fields, "show_scale", &ctr->scales_by_show);
    field_bool(fields, "zero_init", &ctr->starts_at_zero);
    field_double(fields, "embedx_threshold", &ctr->embedx_threshold);
    for (const struct ctr_number *number = ctr_numbers; number->name; number++)
        field_double(fields, number->name, ctr_number_in(ctr, number));
    if (fields->writing || field_has(fields, "embedx")) {
        struct fields embedx = field_object(fields, "embedx");
        sparse_rule_fields(&embedx, &ctr->embedx_rule);
        fields_reject_unknown(&embedx);
    }
}

static void shape_fields(struct fields *fields, struct table_config *table)
{
    if (json_object_get(fields->object, "size"))
        table->kind = TABLE_DENSE;
    table->kind =
        (enum table_kind)field_choice(fields, "type", (int)table->kind, kinds, COUNT_OF(kinds));
    int dim = (int)table->dim;
    if (table->kind == TABLE_DENSE)
        field_int(fields, "size", &dim, 0, MAX_DENSE_SIZE);
    else
        field_int(fields, "dim", &dim, 1, MAX_DIM);
    table->dim = (size_t)dim;
}

void table_fields(struct fields *fields, struct table_config *table, uint64_t seed)
{
    if (!fields->writing)
        *table = (struct table_config){.id = -1,
                                       .rule = sparse_rule_defaults(SPARSE_ADAGRAD),
                                       .dense_rule = dense_rule_defaults(DENSE_SGD),
                                       .paddle_shards = DEFAULT_PADDLE_SHARDS};
    field_int(fields, "id", &table->id, 0, INT_MAX);
    shape_fields(fields, table);
    if (!fields->writing)
        table->seed = seed + (uint64_t)table->id;
    if (table->kind == TABLE_DENSE) {
        dense_rule_fields(fields, &table->dense_rule);
    } else {
        sparse_rule_fields(fields, &table->rule);
        field_uint64(fields, "seed", &table->seed, INT64_MAX);
        field_int(fields, "shard_num", &table->paddle_shards, 1, INT_MAX);
    }
    if (table->kind == TABLE_CTR)
        ctr_fields(fields, table);
    field_bool(fields, "compress_in_save", &table->paddle_compresses);
    fields_reject_unknown(fields);
    if (fields->writing || !fields_ok(fields))
        return;
    const char *problem = table->id < 0 ? "it needs an \"id\", such as 0"
                          : table->dim == 0 && table->kind != TABLE_DENSE
                              ? "it needs a \"dim\" for its rows, or a \"size\" if it is dense"
                              : table_config_problem(table);
    if (problem)
        error_set(fields->error, ERROR_INVALID, "%s: %s", fields->where, problem);
}
