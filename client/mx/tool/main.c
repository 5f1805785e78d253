/* expertd-mlp: a layer of a checkpoint, or one MLP from a file. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/file.h"
#include "base/options.h"
#include "client/mx/tool/block.h"
#include "client/mx/tool/case.h"
#include "client/mx/tool/choice.h"

#define MOST_RANDOM_TOKENS 65536

static const char usage[] =
    "Usage: expertd-mlp [OPTIONS...] CHECKPOINT [--layer N] [--input IN --output OUT]\n"
    "       expertd-mlp [OPTIONS...] CASE.safetensors OUT.safetensors\n"
    "\n"
    "Run a layer's whole MoE block from an FP8 checkpoint, with its experts from the arena.\n"
    "Without --input, time it on random hidden states. The second form runs one MLP,\n"
    "whose weights and packed input are in CASE.\n"
    "\n"
    "  --layer N        default: the first that has routed experts\n"
    "  --input FILE     hidden states, as a safetensors file\n"
    "  --output FILE    where to write the tensor `output`\n"
    "  --tokens N       in each random batch (default: 1)\n"
    "  --repeats N      random batches (default: 5)\n"
    "  --json           print each timing as a line of JSON\n"
    "  --threads N      default: one for each processor\n"
    "  --schedule NAME  auto, hoisted or streamed; for the second form\n"
    "  --path NAME      auto, portable, avx2 or avx512\n";

enum { LAYER, INPUT, OUTPUT, TOKENS, REPEATS, JSON, THREADS, SCHEDULE, PATH, HELP, N_OPTIONS };

static int report(int status) {
    fprintf(stderr, "expertd-mlp: %s\n", error_text());
    return status;
}

/* Returns 1 for the first form, and 0 for the second. */
static int parse_job(const Option *options, char **operands, int n_operands, BlockJob *job) {
    struct stat status;

    if (!n_operands)
        return fail(EINVAL, "an argument is missing; see --help");

    bool is_block = n_operands == 1 || (stat(operands[0], &status) == 0 && S_ISDIR(status.st_mode));
    int most_operands = options[OUTPUT].value ? 1 : 2;
    for (int i = LAYER; i <= JSON; i++)
        is_block |= options[i].value != NULL;
    if (n_operands > most_operands)
        return fail(EINVAL, "unexpected argument '%s'; see --help", operands[most_operands]);
    *job = (BlockJob){operands[0],
                      FIRST_ROUTED_LAYER,
                      options[INPUT].value,
                      n_operands == 2 ? operands[1] : options[OUTPUT].value,
                      1,
                      5,
                      options[JSON].value};
    if (job->input && !job->output)
        return fail(EINVAL, "--input needs --output");
    if (job->input && (options[TOKENS].value || options[REPEATS].value || job->json))
        return fail(EINVAL, "--tokens, --repeats and --json are for random hidden states, not for --input");
    if (option_count(&options[LAYER], 0, INT32_MAX, &job->layer) < 0 ||
        option_count(&options[TOKENS], 1, MOST_RANDOM_TOKENS, &job->n_tokens) < 0 ||
        option_count(&options[REPEATS], 1, INT32_MAX, &job->n_repeats) < 0)
        return -EINVAL;
    return is_block;
}

int main(int argc, char **argv) {
    Option options[N_OPTIONS] = {{"layer", true},   {"input", true}, {"output", true},  {"tokens", true},
                                 {"repeats", true}, {"json"},        {"threads", true}, {"schedule", true},
                                 {"path", true},    {"help"}};
    int first = options_parse_all(argc, argv, options, N_OPTIONS, ANY_OPERANDS);
    int schedule = choose("--schedule", options[SCHEDULE].value, "auto hoisted streamed");
    int path = choose("--path", options[PATH].value, "auto portable avx2 avx512");
    expertd_mx_engine *engine = NULL;
    uint64_t n_threads = 0;
    BlockJob job;

    fd_reserve_standard();
    if (first < 0 || schedule < 0 || path < 0 || option_count(&options[THREADS], 1, 1024, &n_threads) < 0)
        return report(EXIT_USAGE);
    if (options[HELP].value)
        return fputs(usage, stdout) < 0;

    int r = parse_job(options, argv + first, argc - first, &job);
    if (r < 0)
        return report(EXIT_USAGE);
    if (expertd_mx_engine_new((unsigned)n_threads, path, schedule, &engine) < 0)
        r = fail(EINVAL, "%s", expertd_mx_error());
    else
        r = r ? block_job_run(engine, &job) : case_run(engine, job.checkpoint, job.output);
    expertd_mx_engine_free(engine);
    return r < 0 ? report(EXIT_FAILURE) : EXIT_SUCCESS;
}
