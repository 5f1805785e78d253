#include <errno.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/memory.h"
#include "base/size.h"
#include "base/text.h"
#include "tests/unit/unit.h"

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

static void put(const char *root, const char *name, const char *text) {
    char path[PATH_MAX];

    snprintf(path, sizeof(path), "%s/%s", root, name);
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

static void memory_honours_the_tightest_cgroup(void **state) {
    char root[] = "/tmp/expertd-test-XXXXXX";

    assert_non_null(mkdtemp(root));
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
    nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

RUN_TESTS(TEST(sizes_are_read_in_powers_of_1024), TEST(bad_sizes_are_refused_by_name),
          TEST(names_become_plain_text), TEST(memory_honours_the_tightest_cgroup))
