#include "cli/opt_info.h"

#include "base/files.h"
#include "base/text.h"

#include <errno.h>
#include <string.h>

static const struct option_def definitions[] = {
    {"config fleet-desc", .kind = OPTION_PATH, .value = "FILE",
     .help = "The tables: an opt_info as JSON, or Paddle's fleet_desc."},
    {0},
};

const struct option_group opt_info_options = {
    .title = "Options", .options = definitions, .tier = TIER_NATIVE};

bool opt_info_read(struct ps_settings *settings, const struct options *options, struct error *error)
{
    const char *path = option(options, "config")->text;
    struct error problem;
    if (!path)
        return fail_invalid(error, "give --config a file that describes the tables, such as "
                                   "{\"tables\": [{\"id\": 0, \"dim\": 16}]}");
    errno = 0;
    const char *text = file_read(options->arena, path, MAX_OPT_INFO_BYTES);
    if (!text)
        return fail_invalid(error, "cannot read %s: %s", path,
                            errno ? strerror(errno) : "it is no file of up to 16 MiB");
    if (!ps_settings_parse(settings, options->arena, text, &problem))
        return fail(error, problem.kind, "%s: %s%s", path, problem.message,
                    text_ends(path, ".yaml") || text_ends(path, ".yml")
                        ? "; --config takes JSON or a fleet_desc, and not YAML"
                        : "");
    return true;
}
