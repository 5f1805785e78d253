#include <errno.h>
#include <ftw.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/processors.h"
#include "base/size.h"
#include "base/text.h"
#include "tests/support/unit.h"

static void sizes_are_read_in_powers_of_1024(void **state) {
    static const struct {
        const char *text;
        uint64_t bytes;
    } cases[] = {{"512M", 512 * MIB}, {"4G", 4 * GIB}, {"1.5GiB", 1536 * MIB}, {"4 gb", 4 * GIB},
                 {"40%", 400},        {"100%", 1000},  {"12345", 12345}};

    for (size_t i = 0; i < N_ELEMENTS(cases); i++) {
        uint64_t bytes = 0;

        assert_int_equal(size_parse(cases[i].text, 1000, &bytes), 0);
        assert_int_equal(bytes, cases[i].bytes);
    }
}

static void bad_sizes_are_refused_by_name(void **state) {
    static const char *const cases[] = {"",   "-1G",   "1e3",  "0x10", "1,5G",
                                        "4X", "4GiBs", "101%", "nan",  "99999999999T"};

    for (size_t i = 0; i < N_ELEMENTS(cases); i++) {
        uint64_t bytes = 7;

        assert_true(size_parse(cases[i], 1000, &bytes) < 0);
        assert_int_equal(bytes, 7);
        assert_non_null(strstr(error_text(), cases[i]));
    }
}

static void names_become_plain_text(void **state) {
    char plain[32];

    text_copy_plain(plain, sizeof(plain), "a\n\033[31m\xc3\xa9\xff");
    assert_string_equal(plain, "a??[31m\xc3\xa9?");
    text_copy_plain(plain, 3, "a\xc3\xa9");
    assert_null(strchr(plain, '\xc3'));
}

static void put(const char *folder, const char *name, const char *text) {
    char path[PATH_MAX];

    snprintf(path, sizeof(path), "%s/%s", folder, name);
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }

    FILE *file = fopen(path, "we");
    assert_non_null(file);
    fputs(text, file);
    fclose(file);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    return remove(path);
}

/* It stands for the root of /proc and /sys. */
static char root[] = "/tmp/expertd-test-XXXXXX";

static void remove_root(void) {
    nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static void make_root(void) {
    memset(strrchr(root, '-') + 1, 'X', 6);
    assert_non_null(mkdtemp(root));
}

static void memory_honours_the_tightest_cgroup(void **state) {
    make_root();
    put(root, "proc/meminfo", "MemTotal: 1000 kB\nMemFree: 1 kB\nMemAvailable: 800 kB\n");
    assert_int_equal(memory_read(root).available, 800 * KIB);

    put(root, "proc/self/cgroup", "0::/outer/inner\n");
    put(root, "sys/fs/cgroup/outer/inner/memory.max", "max\n");
    put(root, "sys/fs/cgroup/outer/memory.max", "5000\n");
    put(root, "sys/fs/cgroup/outer/memory.current", "3000\n");
    put(root, "sys/fs/cgroup/outer/memory.stat", "anon 2000\ninactive_file 600\nactive_file 400\n");
    assert_int_equal(memory_read(root).total, 5000);
    assert_int_equal(memory_read(root).available, 3000);

    put(root, "proc/self/cgroup", "4:memory:/job\n1:name=systemd:/\n");
    put(root, "sys/fs/cgroup/memory/job/memory.limit_in_bytes", "4000\n");
    put(root, "sys/fs/cgroup/memory/job/memory.usage_in_bytes", "1500\n");
    assert_int_equal(memory_read(root).available, 2500);
    remove_root();
}

static void zfs_cache_counts_as_free_down_to_its_least_size(void **state) {
    make_root();
    put(root, "proc/meminfo", "MemTotal: 1000 kB\nMemAvailable: 100 kB\n");
    put(root, "proc/spl/kstat/zfs/arcstats",
        "9 1 0x01 147 39984 1 2\nname   type data\nhits   4    7\nc      4    600000\nc_min  4    30000\n"
        "c_max  4    900000\nsize   4    530000\nl2_size 4    999999\n");
    assert_int_equal(memory_read(root).available, 100 * KIB + 500000);

    put(root, "proc/spl/kstat/zfs/arcstats", "name type data\nc_min 4 30000\nsize 4 20000\n");
    assert_int_equal(memory_read(root).available, 100 * KIB);
    remove_root();
}

static void memory_is_that_of_the_nodes_that_are_allowed(void **state) {
    Nodes allowed = nodes_allowed();
    char name[64], text[256];
    unsigned node = 0;

    /* A kernel without NUMA has no nodes, and then sets no limit. */
    while (node < MOST_NODES && !bitmap_has(allowed.bits, node))
        node++;
    make_root();
    put(root, "proc/meminfo", "MemTotal: 1000 kB\nMemAvailable: 800 kB\n");
    snprintf(name, sizeof(name), "sys/devices/system/node/node%u/meminfo", node);
    snprintf(text, sizeof(text),
             "Node %u MemTotal: 400 kB\nNode %u MemFree: 50 kB\nNode %u Active(file): 7 kB\n", node, node,
             node);
    put(root, name, text);
    snprintf(text, sizeof(text), "%u\n", node);
    put(root, "sys/devices/system/node/has_memory", text);
    assert_int_equal(memory_read(root).available, 800 * KIB);

    snprintf(text, sizeof(text), "%u,1000-1001\n", node);
    put(root, "sys/devices/system/node/has_memory", text);
    assert_int_equal(memory_read(root).available, (node < MOST_NODES ? 57 : 800) * KIB);
    remove_root();
}

static void the_least_quota_above_a_process_counts(void **state) {
    make_root();
    put(root, "proc/self/cgroup", "0::/outer/inner\n");
    put(root, "sys/fs/cgroup/outer/inner/cpu.max", "max 100000\n");
    assert_true(isinf(processors_quota(root)));
    put(root, "sys/fs/cgroup/outer/cpu.max", "75000 50000\n");
    assert_true(processors_quota(root) == 1.5);

    put(root, "proc/self/cgroup", "5:cpuset:/other\n3:cpu,cpuacct:/job\n0::/outer/inner\n");
    put(root, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    put(root, "sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "400000\n");
    put(root, "sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000\n");
    assert_true(processors_quota(root) == 4);
    remove_root();
}

static void held_processors_are_those_of_the_set_that_others_use(void **state) {
    cpu_set_t set = {0};

    for (int processor = 1; processor <= 4; processor++)
        CPU_SET(processor, &set);
    make_root();
    /* In one second, the first is outside the set, two are busy, one is half busy, and one waits for the
     * disk. */
    put(root, "proc/stat",
        "cpu  300 0 50 50 100 0 0 0\ncpu0 100 0 0 0 0 0 0 0\ncpu1 100 0 0 0 0 0 0 0\ncpu2 50 0 50 0 0 0 0 0\n"
        "cpu3 50 0 0 50 0 0 0 0\ncpu4 0 0 0 0 100 0 0 0\nintr 5\n");

    ProcessorUse before = {0}, after = processors_read_use(root, &set);
    after.at = after.own_ns = SECOND;
    assert_true(processors_held(&before, &after) == 1.5);
    assert_true(processors_held(&after, &after) == 0);
    remove_root();
}

RUN_TESTS(TEST(sizes_are_read_in_powers_of_1024), TEST(bad_sizes_are_refused_by_name),
          TEST(names_become_plain_text), TEST(memory_honours_the_tightest_cgroup),
          TEST(zfs_cache_counts_as_free_down_to_its_least_size),
          TEST(memory_is_that_of_the_nodes_that_are_allowed), TEST(the_least_quota_above_a_process_counts),
          TEST(held_processors_are_those_of_the_set_that_others_use))
