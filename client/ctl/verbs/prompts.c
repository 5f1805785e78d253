/* `prompts` lists or deletes the files in the store. It needs neither a daemon nor a server. */
#include <errno.h>

#include "base/clock.h"
#include "base/size.h"
#include "client/ctl/output/console.h"
#include "client/ctl/output/json.h"
#include "client/ctl/prompts/store.h"
#include "client/ctl/verbs/verbs.h"

static const char usage[] = "Usage: expertctl prompts [--clear] [--json]\n"
                            "\n"
                            "List the prompts that `expertctl run --keep-prompts` has kept on disk.\n"
                            "\n"
                            "  --clear  delete them all\n";

static int print_json(const PromptStore *store) {
    json_object *array = json_object_new_array();
    char path[2 * PATH_MAX];

    for (size_t i = 0; i < store->n_prompts; i++) {
        const KeptPrompt *prompt = &store->prompts[i];
        json_object *object = json_object_new_object();

        snprintf(path, sizeof(path), "%s/%s", store->path, prompt->name);
        json_add_text(object, "model", prompt->model);
        json_add_count(object, "slot", prompt->slot);
        json_add_count(object, "tokens", prompt->n_tokens);
        json_add_count(object, "bytes", prompt->bytes);
        json_add_count(object, "used", (uint64_t)prompt->used.tv_sec);
        json_add_text(object, "path", path);
        json_object_array_add(array, object);
    }
    return json_print(array);
}

static int print_table(const PromptStore *store) {
    Table table;

    table_init(&table, "MODEL\t>SLOT\t>TOKENS\t>SIZE\t>LAST USED");
    for (const KeptPrompt *prompt = store->prompts; prompt < store->prompts + store->n_prompts; prompt++) {
        table_add(&table, "%s", *prompt->model ? prompt->model : "(of another version)");
        table_add(&table, "%u", prompt->slot);
        table_add(&table, "%u", prompt->n_tokens);
        table_add(&table, "%s", size_format(prompt->bytes).text);
        table_add(&table, "%s ago",
                  figure_duration((uint64_t)MAX(time(NULL) - prompt->used.tv_sec, 1) * SECOND).text);
    }
    return table_print(&table, stdout);
}

static int report(const PromptStore *store, bool has_cleared) {
    uint64_t bytes = 0;

    for (size_t i = 0; i < store->n_prompts; i++)
        bytes += store->prompts[i].bytes;
    if (!store->n_prompts) {
        puts("No prompts are kept.");
        return 0;
    }

    int r = has_cleared ? 0 : print_table(store);
    printf("%s%zu prompt%s, %s in %s\n", has_cleared ? "Deleted " : "\n", store->n_prompts,
           store->n_prompts > 1 ? "s" : "", size_format(bytes).text, store->path);
    return r;
}

int verb_prompts(int argc, char **argv) {
    enum { CLEAR, JSON, HELP };
    Option options[] = {{"clear"}, {"json"}, {"help"}};
    int status =
        check_usage(options_parse_all(argc, argv, options, N_ELEMENTS(options), 0), &options[HELP], usage);
    PromptStore store = {.fd = -1};
    char folder[PATH_MAX];

    if (status != KEEP_GOING)
        return status;

    int r = store_find_folder(folder);
    if (r == 0)
        r = store_open(&store, folder, false);
    r = r == 0 ? store_list(&store) : r == -ENOENT ? 0 : r;
    for (size_t i = 0; r == 0 && options[CLEAR].value && i < store.n_prompts; i++)
        r = store_delete(&store, &store.prompts[i]);
    if (r == 0)
        r = options[JSON].value ? print_json(&store) : report(&store, options[CLEAR].value);
    store_close(&store);
    return conclude(r);
}
