#include "job/deepspeed/resources.h"

#include "base/log.h"
#include "base/text.h"
#include "job/devices.h"
#include "job/numa.h"

#include <string.h>
#include <strings.h>
#include <unistd.h>

#define FILTER_FORM "hosts and their slots, such as gpu1@gpu2:0,2"

static struct bitset first_slots(int count)
{
    struct bitset slots = {0};
    for (int slot = 0; slot < count; slot++)
        bitset_add(&slots, slot);
    return slots;
}

static void set_labels(struct arena *arena, struct host *host, struct strlist labels)
{
    host->slots = labels.count;
    host->devices = strlist_join(arena, &labels, ",");
}

static void set_slots(struct arena *arena, struct host *host, struct bitset slots)
{
    struct strlist labels = {0};
    for (int slot = bitset_next(&slots, 0); slot >= 0; slot = bitset_next(&slots, slot + 1))
        strlist_add(arena, &labels, arena_printf(arena, "%d", slot));
    set_labels(arena, host, labels);
}

/* --include and --exclude */

struct host_mention {
    bool is_named;
    struct bitset slots; /* empty for all */
};

static bool read_mention(struct arena *arena, const struct option_value *filter, const char *entry,
                         const struct hosts *hosts, struct host_mention *mentions,
                         struct error *error)
{
    struct strlist parts = strlist_split(arena, entry, ':');
    struct bitset slots = {0};
    if (parts.count < 1 || parts.count > 2 || !*parts.items[0] ||
        (parts.count == 2 &&
         (!bitset_parse(&slots, parts.items[1], BITSET_SIZE - 1) || bitset_count(&slots) == 0)))
        return option_fail(filter, error, FILTER_FORM);
    bool is_known = false;
    for (int i = 0; i < hosts->count; i++) {
        const struct host *host = &hosts->items[i];
        if (strcasecmp(host->name, parts.items[0]) != 0)
            continue;
        if (bitset_next(&slots, host->slots) >= 0)
            return fail_invalid(error, "%s: %s has %d slot%s, counted from 0, and so no slot %d",
                                filter->source, host->name, host->slots, plural(host->slots),
                                bitset_next(&slots, host->slots));
        is_known = mentions[i].is_named = true;
        bitset_unite(&mentions[i].slots, &slots);
    }
    if (!is_known)
        return fail_invalid(error, "%s: '%.60s' is not among the job's hosts, which are %s%s",
                            filter->source, parts.items[0], hosts->items[0].name,
                            hosts->count > 1 ? " and the others of the hostfile" : " alone");
    return true;
}

bool deepspeed_filter_hosts(struct arena *arena, const struct option_value *filter, bool excludes,
                            struct hosts *hosts, struct error *error)
{
    struct host_mention *mentions = arena_alloc(arena, (size_t)hosts->count, sizeof *mentions);
    struct strlist entries = strlist_split(arena, filter->text, '@');
    for (int i = 0; i < entries.count; i++)
        if (!read_mention(arena, filter, entries.items[i], hosts, mentions, error))
            return false;
    int kept = 0;
    for (int i = 0; i < hosts->count; i++) {
        struct bitset rest = first_slots(hosts->items[i].slots);
        struct bitset named = mentions[i].slots;
        if (mentions[i].is_named && bitset_count(&named) == 0)
            named = rest;
        bitset_subtract(&rest, &named);
        set_slots(arena, &hosts->items[i], excludes ? rest : named);
        if (hosts->items[i].slots > 0)
            hosts->items[kept++] = hosts->items[i];
    }
    hosts->count = kept;
    return kept > 0 ? true : fail_invalid(error, "%s leaves the job no slot", filter->source);
}

/* The hostfile */

bool deepspeed_is_no_hostfile(const char *path)
{
    /* Tools that have no file pass Python's None. */
    return text_is_blank(path) || strcasecmp(path, "none") == 0 || text_equal(path, "/dev/null") ||
           (text_equal(path, DEFAULT_HOSTFILE) && access(path, F_OK) < 0);
}

/* Other tools' files may repeat a host or give no slots. DeepSpeed refuses both, rightly: a line
 * that was pasted twice would double the workers on a host's GPUs. */
static bool read_hostfile(struct arena *arena, const char *path, struct hosts *hosts,
                          struct error *error)
{
    if (!hosts_read_file(arena, path, hosts, error))
        return false;
    for (int i = 0; i < hosts->count; i++) {
        const struct host *host = &hosts->items[i];
        if (host->is_repeated || host->slots == 0)
            return fail_invalid(error, "%s %s; give each host one line, such as '%s slots=8'", path,
                                arena_printf(arena,
                                             host->is_repeated ? "has %s more than once"
                                                               : "does not give the slots of %s",
                                             host->name),
                                host->name);
    }
    return true;
}

/* This machine alone */

/* The files are those of AMD's, Huawei's and Habana's drivers. */
static bool has_other_accelerators(const struct env *env)
{
    const char *kind = env_get_or(env, "DS_ACCELERATOR", NULL);
    if (kind)
        return !text_equal(kind, "cpu");
    return access("/dev/kfd", F_OK) == 0 || access("/dev/davinci_manager", F_OK) == 0 ||
           access("/sys/module/habanalabs", F_OK) == 0;
}

/* As DeepSpeed counts them, whichever are visible, unless none is. 0 for accelerators that NVML
 * does not know. */
static int count_own_slots(struct arena *arena, const struct env *env)
{
    int count = 0;
    if (!text_equal(env_get(env, "DS_ACCELERATOR"), "cpu") &&
        !text_equal(env_get(env, "CUDA_VISIBLE_DEVICES"), ""))
        count = devices_find_gpus(arena, &(struct env){.arena = arena}).labels.count;
    if (count > 0 || has_other_accelerators(env))
        return count;
    if (text_to_int(env_get_or(env, "LOCAL_SIZE", ""), 1, MAX_WORKERS, &count))
        return count;
    return numa_count_nodes();
}

/* Numbers are put in order, as by DeepSpeed. It cannot read UUIDs, which are kept as they are. */
static bool use_listed(struct arena *arena, const char *source, struct strlist labels,
                       struct host *host, struct error *error)
{
    struct bitset slots = {0};
    if (labels.count == 0 || labels.count > MAX_WORKERS)
        return fail_invalid(error, "%s must list from 1 to %d devices, as in 0,1", source,
                            MAX_WORKERS);
    if (bitset_parse(&slots, strlist_join(arena, &labels, ","), BITSET_SIZE - 1))
        set_slots(arena, host, slots);
    else
        set_labels(arena, host, labels);
    return true;
}

static bool use_first_visible(struct arena *arena, const struct option_value *count,
                              struct strlist visible, struct host *host, struct error *error)
{
    if (count->number > visible.count)
        return fail_invalid(error, "%s is %s, and this node's CUDA_VISIBLE_DEVICES lists only %d",
                            count->source, count->text, visible.count);
    set_labels(arena, host, strlist_slice(&visible, 0, (int)count->number));
    return true;
}

/* Sets the host's `devices` if they are decided here, and else its count of slots. */
static bool read_own_slots(const struct options *options, const struct env *env, bool is_submitted,
                           const struct option_value *filter, struct host *host,
                           struct error *error)
{
    struct arena *arena = options->arena;
    const struct option_value *gpus = option(options, "num_gpus");
    const struct option_value *choice = gpus->number > 0 ? gpus : filter;
    struct devices visible = devices_listed_gpus(arena, env);
    visible.listed &= env_get_or(env, visible.variable, NULL) != NULL;
    if (visible.listed && !choice)
        return use_listed(arena, visible.variable, visible.labels, host, error);
    if (visible.labels.count > 0 && choice == gpus && is_submitted)
        return use_first_visible(arena, gpus, visible.labels, host, error);
    if (choice == gpus)
        return true;
    host->slots = count_own_slots(arena, env);
    if (host->slots > 0)
        return true;
    host->slots = MAX_WORKERS;
    if (filter == option(options, "include") && strchr(filter->text, ':'))
        return true;
    return fail_invalid(error, "Longboat can count only NVIDIA's GPUs, and this machine has other "
                               "accelerators; give their number with --num_gpus");
}

static void warn_of_hidden_devices(struct arena *arena, const struct env *env,
                                   const struct host *host)
{
    struct strlist visible = devices_listed_gpus(arena, env).labels;
    struct strlist chosen = strlist_split(arena, host->devices, ',');
    for (int i = 0; visible.count > 0 && i < chosen.count; i++) {
        if (strlist_find(&visible, chosen.items[i]) >= 0)
            continue;
        log_warning("as in DeepSpeed, the options override CUDA_VISIBLE_DEVICES=%s, so the job "
                    "uses the devices %s; leave them out to use the variable's",
                    strlist_join(arena, &visible, ","), host->devices);
        return;
    }
}

/* Both */

static const struct option_value *if_given(const struct options *options, const char *name)
{
    const struct option_value *value = option(options, name);
    bool is_empty =
        value->def->kind == OPTION_INTEGER ? value->number < 0 : text_is_blank(value->text);
    return value->source && !is_empty ? value : NULL;
}

static bool check_conflicts(const struct options *options, struct error *error)
{
    static const char *const pairs[][2] = {
        {"include", "exclude"},  {"include", "num_gpus"},  {"include", "num_nodes"},
        {"exclude", "num_gpus"}, {"exclude", "num_nodes"}, {"slots", "include"},
        {"slots", "exclude"},    {"slots", "num_gpus"},    {"nnodes", "num_nodes"},
    };
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        const struct option_value *one = if_given(options, pairs[i][0]);
        const struct option_value *other = if_given(options, pairs[i][1]);
        if (one && other)
            return fail_invalid(error, "%s and %s cannot go together; give one", one->source,
                                other->source);
    }
    return true;
}

static bool apply_counts(const struct options *options, struct deepspeed_resources *resources,
                         struct error *error)
{
    struct hosts *hosts = &resources->hosts;
    const struct option_value *nodes = option(options, "num_nodes");
    int gpus = (int)option(options, "num_gpus")->number;
    if (nodes->number > hosts->count && resources->has_hostfile)
        return fail_invalid(error, "%s is %s, and %s has only %d host%s", nodes->source,
                            nodes->text, option(options, "hostfile")->text, hosts->count,
                            plural(hosts->count));
    if (nodes->number > 0 && resources->has_hostfile)
        hosts->count = (int)nodes->number;
    for (struct host *host = hosts->items; host < hosts->items + hosts->count; host++)
        if (!host->devices)
            set_slots(options->arena, host, first_slots(gpus > 0 ? gpus : host->slots));
    return true;
}

bool deepspeed_read_resources(const struct options *options, const struct env *env,
                              bool is_submitted, struct deepspeed_resources *resources,
                              struct error *error)
{
    struct arena *arena = options->arena;
    struct hosts *hosts = &resources->hosts;
    const struct option_value *hostfile = option(options, "hostfile");
    const struct option_value *slots = if_given(options, "slots");
    const struct option_value *exclude = if_given(options, "exclude");
    const struct option_value *filter = exclude ? exclude : if_given(options, "include");
    resources->has_hostfile = !deepspeed_is_no_hostfile(hostfile->text);
    if (!check_conflicts(options, error))
        return false;
    if (resources->has_hostfile && slots)
        return fail_invalid(error, "%s is for a node with no hostfile; with %s, use --include",
                            slots->source, hostfile->text);
    if (resources->has_hostfile) {
        if (!read_hostfile(arena, hostfile->text, hosts, error))
            return false;
    } else {
        *hosts = (struct hosts){arena_alloc(arena, 1, sizeof *hosts->items), 1};
        hosts->items->name = "localhost";
        if (slots)
            return use_listed(arena, slots->source, devices_parse_list(arena, slots->text),
                              hosts->items, error);
        if (!read_own_slots(options, env, is_submitted, filter, hosts->items, error))
            return false;
    }
    if ((filter && !deepspeed_filter_hosts(arena, filter, filter == exclude, hosts, error)) ||
        !apply_counts(options, resources, error))
        return false;
    if (hosts->count == 1)
        warn_of_hidden_devices(arena, env, hosts->items);
    return true;
}
