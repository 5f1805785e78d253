/* `wrap` treats each of its programs by itself, so one failure does not keep the others from being done. */
#include <errno.h>
#include <stdio.h>

#include "base/error.h"
#include "client/ctl/launch/installation.h"
#include "client/ctl/launch/program.h"
#include "client/ctl/output/json.h"
#include "client/ctl/verbs/verbs.h"
#include "proto/wrapper.h"

static const char usage[] =
    "Usage: expertctl wrap [--undo] [--json] PROGRAM...\n"
    "\n"
    "Make a llama.cpp program page its experts whoever starts it, as if under `run`. A small\n"
    "wrapper takes its place, and it is kept beside that as PROGRAM" WRAPPED_SUFFIX ".\n"
    "\n"
    "  --undo  put the program back\n"
    "  --json  for programs\n";

static const char *outcome(const Wrapping *wrapping, bool undoes) {
    if (!undoes)
        return wrapping->was_wrapped ? "was wrapped already" : "is wrapped, from its next start on";
    if (wrapping->was_replaced)
        return "was replaced by an update, which stays; the older copy is deleted";
    return wrapping->was_wrapped ? "is as it was before" : "was not wrapped";
}

static void report(const Wrapping *wrapping, bool undoes, json_object *results) {
    json_object *result = results ? json_object_new_object() : NULL;

    if (wrapping->is_unchecked)
        say("%s does not start by itself, so only its log will say whether it is paged", wrapping->path);
    if (!result) {
        printf("%s %s.\n", wrapping->path, outcome(wrapping, undoes));
        return;
    }
    json_add_text(result, "program", wrapping->path);
    json_add_bool(result, "was_wrapped", wrapping->was_wrapped);
    json_object_array_add(results, result);
}

int verb_wrap(int argc, char **argv) {
    enum { UNDO, JSON, HELP };
    Option options[] = {{"undo"}, {"json"}, {"help"}};
    int first = options_parse_all(argc, argv, options, N_ELEMENTS(options), ANY_OPERANDS);

    if (first == argc && !options[HELP].value)
        first = fail(EINVAL, "wrap needs a program, as in: expertctl wrap llama-server");

    int status = check_usage(first, &options[HELP], usage);
    if (status != KEEP_GOING)
        return status;

    json_object *results = options[JSON].value ? json_object_new_array() : NULL;
    bool undoes = options[UNDO].value, has_failed = false;
    for (char **program = argv + first; *program; program++) {
        Wrapping wrapping;

        if ((undoes ? wrapping_remove : wrapping_add)(*program, &wrapping) == 0) {
            report(&wrapping, undoes, results);
        } else {
            say("%s", error_text());
            has_failed = true;
        }
    }
    if (!undoes && !has_failed && geteuid() == 0 && !installation_is_public())
        say("other users cannot run this expertctl, so it is not paged for them; keep expertd in /opt, say");
    return conclude(results ? json_print(results) : 0) | has_failed;
}
