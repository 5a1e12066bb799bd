#include "job/paddle/paddle.h"

#include "base/text.h"
#include "job/paddle/ps.h"
#include "job/paddle/rec.h"

static bool has_legacy_option(const struct options *options)
{
    for (int i = 0; i < options->count; i++)
        if (options->values[i].source && options->values[i].group->tier == TIER_LEGACY)
            return true;
    return false;
}

bool paddle_is_legacy_line(const struct options *options)
{
    const char *compat = option(options, "compat")->text;
    return text_equal(compat, "1.2") || text_equal(compat, "legacy") ||
           option(options, "legacy")->number || has_legacy_option(options) ||
           text_equal(option(options, "run_mode")->text, "ps-heter");
}

bool paddle_read(struct job_spec *spec, struct options *options, struct error *error)
{
    if (text_equal(options->operands.items[0], "ipu"))
        return fail_invalid(error,
                            "ipu is not supported: Longboat does not launch IPU jobs; use poprun");
    if (!paddle_read_port_range(spec, options, error))
        return false;
    struct paddle_settings *settings = arena_alloc(spec->arena, 1, sizeof *settings);
    spec->dialect_data = settings;
    const char *compat = option(options, "compat")->text;
    if (text_equal(compat, "1.2"))
        return paddle_read_1_2(spec, settings, options, error);
    if (text_equal(compat, "paddlerec"))
        return paddle_is_legacy_line(options)
                   ? fail_invalid(error,
                                  "--compat paddlerec takes none of Paddle's legacy options; "
                                  "count the workers with --server_num and --trainer_num")
                   : paddlerec_read(spec, settings, options, error);
    if (!paddle_is_legacy_line(options))
        return paddle_read_current(spec, settings, options, error);
    if (paddle_wants_ps(options) && !text_equal(option(options, "run_mode")->text, "collective"))
        return paddle_read_legacy_ps(spec, settings, options, error);
    return paddle_read_legacy(spec, settings, options, error);
}
