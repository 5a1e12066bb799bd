#include "job/numa.h"

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "job/devices.h"
#include "job/nvml.h"

#include <sched.h>

enum {
    MAX_SYSFS_BYTES = 64 * 1024
};

/* CPUs that share a core or a cache. */
struct cpu_groups {
    struct bitset *members; /* ordered by their lowest CPU */
    int count;
};

typedef struct bitset sibling_finder(const struct numa_machine *machine, int cpu);

PRINTF_LIKE(2)
static const char *read_sysfs(const struct numa_machine *machine, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    const char *name = arena_vprintf(machine->arena, format, arguments);
    va_end(arguments);
    const char *path = arena_printf(machine->arena, "%s/%s", machine->sysfs, name);
    char *text = file_read(machine->arena, path, MAX_SYSFS_BYTES);
    return text ? text_trim(text) : "";
}

static struct bitset as_set(const char *list)
{
    struct bitset set;
    return bitset_parse(&set, list, BITSET_SIZE - 1) ? set : (struct bitset){0};
}

static int as_number(const char *text)
{
    int number;
    return text_to_int(text, 0, INT_MAX, &number) ? number : 0;
}

static struct bitset online_nodes(const struct numa_machine *machine)
{
    return as_set(read_sysfs(machine, "devices/system/node/online"));
}

static struct bitset cpus_of_node(const struct numa_machine *machine, int node)
{
    struct bitset cpus = as_set(read_sysfs(machine, "devices/system/node/node%d/cpulist", node));
    bitset_intersect(&cpus, &machine->allowed);
    return cpus;
}

static int socket_of(const struct numa_machine *machine, const struct bitset *cpus)
{
    return as_number(read_sysfs(machine, "devices/system/cpu/cpu%d/topology/physical_package_id",
                                bitset_next(cpus, 0)));
}

static void widen_to_socket(const struct numa_machine *machine, struct bitset *cpus)
{
    int socket = socket_of(machine, cpus);
    struct bitset nodes = online_nodes(machine);
    for (int node = bitset_next(&nodes, 0); node >= 0; node = bitset_next(&nodes, node + 1)) {
        struct bitset others = cpus_of_node(machine, node);
        if (socket_of(machine, &others) == socket)
            bitset_unite(cpus, &others);
    }
}

static struct bitset same_core(const struct numa_machine *machine, int cpu)
{
    return as_set(
        read_sysfs(machine, "devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu));
}

static struct bitset same_last_cache(const struct numa_machine *machine, int cpu)
{
    struct bitset sharing = {0};
    int highest = 0;
    for (int index = 0;; index++) {
        const char *cache =
            arena_printf(machine->arena, "devices/system/cpu/cpu%d/cache/index%d", cpu, index);
        int level = as_number(read_sysfs(machine, "%s/level", cache));
        if (level == 0)
            return sharing;
        if (level > highest && !text_equal(read_sysfs(machine, "%s/type", cache), "Instruction")) {
            highest = level;
            sharing = as_set(read_sysfs(machine, "%s/shared_cpu_list", cache));
        }
    }
}

static struct cpu_groups group_cpus(const struct numa_machine *machine, struct bitset cpus,
                                    sibling_finder *siblings_of)
{
    struct cpu_groups groups = {
        .members = arena_alloc(machine->arena, (size_t)bitset_count(&cpus), sizeof cpus)};
    for (int cpu; (cpu = bitset_next(&cpus, 0)) >= 0; groups.count++) {
        struct bitset *group = &groups.members[groups.count];
        *group = siblings_of(machine, cpu);
        bitset_add(group, cpu);
        bitset_intersect(group, &cpus);
        bitset_subtract(&cpus, group);
    }
    return groups;
}

/* How many of the first `limit` GPUs are on the same node as `gpu`. */
static int neighbours_among(const struct numa_machine *machine, int gpu, int limit)
{
    int count = 0;
    for (int other = 0; other < limit; other++)
        count += machine->gpu_nodes[other] == machine->gpu_nodes[gpu];
    return count;
}

/* Divides the node's cores into contiguous ranges. The first GPUs get any that are left over. */
static bool narrow_to_own_cores(const struct numa_machine *machine, int gpu, struct bitset *cpus,
                                struct error *error)
{
    struct cpu_groups cores = group_cpus(machine, *cpus, same_core);
    int index = neighbours_among(machine, gpu, gpu);
    int gpus = neighbours_among(machine, gpu, machine->gpu_count);
    if (gpus < 1 || cores.count < gpus)
        return fail_invalid(
            error,
            "--numa-binding exclusive: NUMA node %d has %d usable core%s for %d workers; "
            "try --numa-binding node",
            machine->gpu_nodes[gpu], cores.count, plural(cores.count), gpus);
    int each = cores.count / gpus;
    int extra = cores.count % gpus;
    int first = index * each + (index < extra ? index : extra);
    *cpus = (struct bitset){0};
    for (int core = first; core < first + each + (index < extra); core++)
        bitset_unite(cpus, &cores.members[core]);
    return true;
}

/* Assigns the node's last-level caches round-robin, those with most usable CPUs first. */
static void narrow_to_one_cache(const struct numa_machine *machine, int gpu, struct bitset *cpus)
{
    struct cpu_groups caches = group_cpus(machine, *cpus, same_last_cache);
    int index = neighbours_among(machine, gpu, gpu);
    for (int cache = 0; cache < caches.count; cache++) {
        int size = bitset_count(&caches.members[cache]);
        int ahead = 0;
        for (int other = 0; other < caches.count; other++) {
            int other_size = bitset_count(&caches.members[other]);
            ahead += other_size > size || (other_size == size && other < cache);
        }
        if (ahead == index % caches.count)
            *cpus = caches.members[cache];
    }
}

bool numa_choose_cpus(const struct numa_machine *machine, const char *mode, int gpu,
                      struct bitset *cpus, struct error *error)
{
    *cpus = cpus_of_node(machine, machine->gpu_nodes[gpu]);
    if (bitset_count(cpus) == 0)
        return fail_invalid(error,
                            "--numa-binding: this process may use no CPU of NUMA node %d, where "
                            "local rank %d belongs",
                            machine->gpu_nodes[gpu], gpu);
    if (text_equal(mode, "socket"))
        widen_to_socket(machine, cpus);
    if (text_equal(mode, "core-complex"))
        narrow_to_one_cache(machine, gpu, cpus);
    if (!text_equal(mode, "exclusive"))
        return true;
    return narrow_to_own_cores(machine, gpu, cpus, error);
}

static bool locate_gpus(struct numa_machine *machine, const struct strlist *labels,
                        struct error *error)
{
    int *nodes = arena_alloc(machine->arena, (size_t)labels->count, sizeof *nodes);
    machine->gpu_nodes = nodes;
    struct nvml *nvml = nvml_open();
    for (; machine->gpu_count < labels->count; machine->gpu_count++) {
        struct nvml_gpu *gpu = nvml_find(nvml, labels->items[machine->gpu_count]);
        if (!gpu)
            break;
        /* A machine with one node reports -1, which reads as 0. */
        nodes[machine->gpu_count] = as_number(read_sysfs(machine, "bus/pci/devices/%s/numa_node",
                                                         nvml_identify(nvml, gpu).pci_address));
    }
    nvml_close(nvml);
    if (machine->gpu_count < labels->count)
        return fail_invalid(error,
                            "--numa-binding: NVML knows no GPU '%s'; check CUDA_VISIBLE_DEVICES",
                            labels->items[machine->gpu_count]);
    return true;
}

/* With no GPU, the workers are divided evenly among the usable nodes. */
static void spread_over_nodes(struct numa_machine *machine, int workers)
{
    struct bitset online = online_nodes(machine);
    int *usable = arena_alloc(machine->arena, (size_t)bitset_count(&online) + 1, sizeof *usable);
    int count = 0;
    for (int node = bitset_next(&online, 0); node >= 0; node = bitset_next(&online, node + 1)) {
        struct bitset cpus = cpus_of_node(machine, node);
        if (bitset_count(&cpus) > 0)
            usable[count++] = node;
    }
    int *nodes = arena_alloc(machine->arena, (size_t)workers, sizeof *nodes);
    for (int worker = 0; worker < workers; worker++)
        nodes[worker] = usable[worker * count / workers];
    machine->gpu_nodes = nodes;
    machine->gpu_count = workers;
    log_info("--numa-binding found no GPU; spreading the workers over %d NUMA node%s", count,
             plural(count));
}

static bool choose_all_cpus(struct numa_machine *machine, struct job_spec *spec, const char *mode,
                            struct error *error)
{
    sched_getaffinity(0, sizeof machine->allowed, (cpu_set_t *)&machine->allowed);
    struct devices gpus = devices_find_gpus(machine->arena, &spec->inherited);
    if (gpus.labels.count == 0)
        spread_over_nodes(machine, spec->workers);
    else if (gpus.labels.count < spec->workers)
        return fail_invalid(error,
                            "--numa-binding needs a GPU for each of the %d workers, and found %d",
                            spec->workers, gpus.labels.count);
    else if (!locate_gpus(machine, &gpus.labels, error))
        return false;
    spec->cpus = arena_alloc(spec->arena, (size_t)spec->workers, sizeof *spec->cpus);
    for (int worker = 0; worker < spec->workers; worker++)
        if (!numa_choose_cpus(machine, mode, worker, &spec->cpus[worker], error))
            return false;
    return true;
}

bool numa_bind_workers(struct job_spec *spec, const char *mode, struct error *error)
{
    struct arena scratch = {0};
    struct numa_machine machine = {.arena = &scratch, .sysfs = "/sys"};
    bool ok = choose_all_cpus(&machine, spec, mode, error);
    arena_free(&scratch);
    return ok;
}

int numa_count_nodes(void)
{
    struct arena scratch = {0};
    struct numa_machine machine = {.arena = &scratch, .sysfs = "/sys"};
    sched_getaffinity(0, sizeof machine.allowed, (cpu_set_t *)&machine.allowed);
    struct bitset nodes = online_nodes(&machine);
    int count = 0;
    for (int node = bitset_next(&nodes, 0); node >= 0; node = bitset_next(&nodes, node + 1)) {
        struct bitset cpus = cpus_of_node(&machine, node);
        count += bitset_count(&cpus) > 0;
    }
    arena_free(&scratch);
    return count ? count : 1;
}

struct bitset numa_one_cpu_per_core(const struct bitset *cpus)
{
    struct arena scratch = {0};
    struct numa_machine machine = {.arena = &scratch, .sysfs = "/sys"};
    struct cpu_groups cores = group_cpus(&machine, *cpus, same_core);
    struct bitset firsts = {0};
    for (int i = 0; i < cores.count; i++)
        bitset_add(&firsts, bitset_next(&cores.members[i], 0));
    arena_free(&scratch);
    return firsts;
}
