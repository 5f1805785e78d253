#include "client/ctl/launch/front_ends.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "client/ctl/launch/installation.h"
#include "client/ctl/launch/program.h"

#define UNITS "/etc/systemd/system"
#define LM_STUDIO "{.lmstudio,.cache/lm-studio}/extensions/backends"

typedef void (*Visit)(const FrontEnd *);

static glob_t matches_of(const char *pattern) {
    glob_t found = {0};

    glob(pattern, GLOB_BRACE | GLOB_TILDE, NULL, &found);
    return found;
}

static bool any_matches(const char *pattern) {
    glob_t found = matches_of(pattern);
    bool is_any = found.gl_pathc;

    globfree(&found);
    return is_any;
}

/* sudo has a $PATH of its own. */
static QuotedText expertctl(bool is_under_sudo) {
    char own[PATH_MAX] = "expertctl", found[PATH_MAX], real[PATH_MAX];

    installation_find(INSTALLED_EXPERTCTL, own);

    bool is_in_path = program_find("expertctl", found) && realpath(found, real) && strcmp(real, own) == 0;
    return text_quote(is_in_path && !is_under_sudo ? "expertctl" : own);
}

/* `other_way` may be NULL. It is a command that does better than wrapping the server. */
static void visit_server(Visit visit, FrontEnd end, const char *other_way) {
    char folder[PATH_MAX] = "", command[3 * sizeof(QuotedText)];
    BuildReport build = {0};
    bool is_found = realpath(end.path, folder);

    folder[path_last_component(folder) - folder] = '\0';

    bool needs_root = is_found && access(folder, W_OK) < 0;
    snprintf(command, sizeof(command), "%s%s wrap %s", needs_root ? "sudo " : "", expertctl(needs_root).text,
             text_quote(end.path).text);
    end.remedy = other_way ? other_way : command;
    end.is_paged |= wrapping_works(end.path);
    program_probe(end.path, true, &build);
    if (build.status == BUILD_UNPAGEABLE) {
        end.remedy = build_cut_off_remedy(&build);
        end.problem = build.reason;
    } else if (!program_is_binary(end.path)) {
        snprintf(command, sizeof(command), "%s run -- %s ...", expertctl(false).text,
                 text_quote(end.path).text);
    }
    end.is_paged &= !end.problem;
    visit(&end);
}

static void visit_llama(Visit visit) {
    char path[PATH_MAX];
    glob_t built = matches_of("~/llama.cpp/build/bin/llama-server");

    if (program_find("llama-server", path))
        visit_server(visit, (FrontEnd){"llama.cpp", path}, NULL);
    else if (built.gl_pathc)
        visit_server(visit, (FrontEnd){"llama.cpp", *built.gl_pathv}, NULL);
    globfree(&built);
}

/* An update replaces Ollama's folder and any wrapper in it, but leaves a drop-in alone. */
static void visit_ollama(Visit visit) {
    char path[PATH_MAX], real[PATH_MAX], beside[2 * PATH_MAX], drop_in[PATH_MAX],
        command[2 * sizeof(QuotedText)];

    if (!program_find("ollama", path) || !realpath(path, real))
        return;
    snprintf(beside, sizeof(beside), "%.*s../lib/ollama/llama-server",
             (int)(path_last_component(real) - real), real);
    if (!realpath(beside, real)) {
        visit(&(FrontEnd){"Ollama", path, false, "this version runs most models on an engine of its own",
                          "update it to 0.30 or later"});
        return;
    }

    bool takes_drop_in = any_matches("{" UNITS ",/usr/lib/systemd/system}/ollama.service") &&
                         installation_find(INSTALLED_DROP_IN, drop_in) == 0;
    if (takes_drop_in)
        snprintf(command, sizeof(command),
                 "sudo cp -rs %s " UNITS " && sudo systemctl daemon-reload && sudo systemctl restart ollama",
                 text_quote(drop_in).text);
    visit_server(visit, (FrontEnd){"Ollama", real, access(UNITS "/ollama.service.d/expertd.conf", F_OK) == 0},
                 takes_drop_in ? command : NULL);
}

static void visit_lm_studio(Visit visit) {
    glob_t servers = matches_of("~/" LM_STUDIO "/llama.cpp-*/llama-server");
    glob_t homes = matches_of("~/" LM_STUDIO);

    for (size_t i = 0; i < servers.gl_pathc; i++)
        visit_server(visit, (FrontEnd){"LM Studio", servers.gl_pathv[i]}, NULL);
    if (!servers.gl_pathc && homes.gl_pathc)
        visit(&(FrontEnd){"LM Studio", *homes.gl_pathv, false, "none of its runtimes has a llama-server",
                          "update LM Studio and its runtimes"});
    globfree(&servers);
    globfree(&homes);
}

/* It loads ggml only once it runs, so it can be neither examined nor wrapped. */
static void visit_kobold(Visit visit) {
    glob_t found =
        matches_of("{~,~/Downloads,~/koboldcpp,~/.local/bin,/usr/local/bin,/usr/bin,/opt/koboldcpp}/"
                   "koboldcpp{,-linux*,.py}");

    for (char **path = found.gl_pathv; path && *path; path++) {
        char command[3 * sizeof(QuotedText)];
        struct stat status;

        snprintf(command, sizeof(command), "%s run -- %s%s --usemmap", expertctl(false).text,
                 text_ends_with(*path, ".py") ? "python3 " : "", text_quote(*path).text);
        if (stat(*path, &status) == 0 && S_ISREG(status.st_mode))
            visit(&(FrontEnd){"KoboldCpp", *path, .remedy = command});
    }
    globfree(&found);
}

void front_ends_visit(Visit visit) {
    visit_llama(visit);
    visit_ollama(visit);
    visit_lm_studio(visit);
    visit_kobold(visit);
}
