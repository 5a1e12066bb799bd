/* On a made-up machine: 2 sockets of 2 NUMA nodes. A node has 5 cores, whose second threads are
 * CPUs 20 to 39, and two caches: one for its first 2 cores, and one for the other 3. */
#include "testing.h"

#include "base/files.h"
#include "job/numa.h"

#include <stdlib.h>
#include <string.h>

static struct arena arena;
static char root[] = "/tmp/longboat-test-XXXXXX";

static void put(const char *name, const char *text)
{
    char *path = arena_printf(&arena, "%s/devices/system/%s", root, name);
    assert_true(dir_make(arena_strndup(&arena, path, (size_t)(strrchr(path, '/') - path)), 0700));
    assert_true(file_write(path, arena_printf(&arena, "%s\n", text), true, 0600));
}

static const char *cores(int first, int last)
{
    return arena_printf(&arena, "%d-%d,%d-%d", first, last, first + 20, last + 20);
}

static void put_for_cpu(int cpu, const char *name, const char *text)
{
    put(arena_printf(&arena, "cpu/cpu%d/%s", cpu, name), text);
}

static void build_machine(void)
{
    assert_non_null(mkdtemp(root));
    put("node/online", "0-3");
    for (int cpu = 0; cpu < 40; cpu++) {
        int core = cpu % 20;
        int base = core - core % 5;
        put(arena_printf(&arena, "node/node%d/cpulist", core / 5), cores(base, base + 4));
        put_for_cpu(cpu, "topology/physical_package_id", core < 10 ? "0" : "1");
        put_for_cpu(cpu, "topology/thread_siblings_list", cores(core, core));
        put_for_cpu(cpu, "cache/index0/level", "1");
        put_for_cpu(cpu, "cache/index0/shared_cpu_list", cores(core, core));
        put_for_cpu(cpu, "cache/index1/level", "3");
        put_for_cpu(cpu, "cache/index1/shared_cpu_list",
                    core % 5 < 2 ? cores(base, base + 1) : cores(base + 2, base + 4));
    }
}

static const char *choose(const char *mode, int gpu, const char *allowed)
{
    static const int gpu_nodes[] = {1, 3, 1, 1};
    static struct error error;
    struct numa_machine machine = {
        .arena = &arena, .sysfs = root, .gpu_nodes = gpu_nodes, .gpu_count = 4};
    struct bitset cpus;
    assert_true(bitset_parse(&machine.allowed, allowed, 39));
    return numa_choose_cpus(&machine, mode, gpu, &cpus, &error) ? bitset_format(&arena, &cpus, 0)
                                                                : error.message;
}

TEST(the_four_modes)
{
    build_machine();
    assert_string_equal(choose("node", 0, "0-39"), "5-9,25-29");
    assert_string_equal(choose("node", 1, "0-17"), "15-17");
    assert_string_equal(choose("socket", 1, "0-39"), "10-19,30-39");
    assert_string_equal(choose("exclusive", 0, "0-39"), "5-6,25-26");
    assert_string_equal(choose("exclusive", 2, "0-39"), "7-8,27-28");
    assert_string_equal(choose("exclusive", 3, "0-39"), "9,29");
    assert_string_equal(choose("core-complex", 0, "0-39"), "7-9,27-29");
    assert_string_equal(choose("core-complex", 2, "0-39"), "5-6,25-26");
    assert_string_equal(choose("core-complex", 3, "0-39"), "7-9,27-29");
    assert_non_null(strstr(choose("exclusive", 0, "5-6"), "2 usable cores for 3 workers"));
    assert_non_null(strstr(choose("node", 1, "0-9"), "no CPU of NUMA node 3"));
    dir_remove(root);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_four_modes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
