#include "client/ctl/bench/llama_server.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/array.h"
#include "base/error.h"
#include "base/text.h"
#include "client/ctl/output/console.h"

/* It bounds the error in the measured time to load. */
#define POLL_MICROSECONDS 20000
#define SHOWN_LOG 1500 /* bytes, or about a screen */
#define EVENT "data: "

static _Noreturn void exec_server(char **command, char *socket, int log, pid_t parent) {
    size_t n = 0;

    while (command[n])
        n++;

    char **whole = calloc(n + 3, sizeof(*whole));
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (whole && getppid() == parent && dup2(log, STDOUT_FILENO) >= 0 && dup2(log, STDERR_FILENO) >= 0) {
        memcpy(whole, command, n * sizeof(*whole));
        whole[n] = "--host";
        whole[n + 1] = socket;
        execvp(whole[0], whole);
        fprintf(stderr, "cannot run %s: %s; --server names another\n", whole[0], strerror(errno));
    }
    _exit(EXIT_FAILURE);
}

static void show_log(const LlamaServer *server) {
    char text[SHOWN_LOG + 1] = "";
    off_t start = MAX(lseek(server->log, 0, SEEK_END) - SHOWN_LOG, 0);

    progress_clear();
    if (pread(server->log, text, SHOWN_LOG, start) > 0)
        fputs(start && strchr(text, '\n') ? strchr(text, '\n') + 1 : text, stderr);
}

/* `flags` are those of waitpid(). */
static int check_running(LlamaServer *server, int flags) {
    int status = 0;

    if (waitpid(server->pid, &status, flags) == 0)
        return 0;
    server->pid = 0;
    show_log(server);
    if (!WIFSIGNALED(status))
        return fail(ECHILD, "%s ended with status %d", server->program, WEXITSTATUS(status));
    return fail(ECHILD, "%s was killed by signal %d%s", server->program, WTERMSIG(status),
                WTERMSIG(status) == SIGKILL ? ", perhaps for lack of memory" : "");
}

/* Removes the socket and its folder when the parent closes the pipe or dies. */
static _Noreturn void clean_up(const int ends[2], const char *folder, const char *socket) {
    char byte;

    close(ends[1]);
    while (read(ends[0], &byte, 1) > 0)
        continue;
    unlink(socket);
    _exit(rmdir(folder) == 0 ? EXIT_SUCCESS : EXIT_FAILURE);
}

/* Once the socket exists it is reached through a descriptor, so that an interrupted run leaves no file
 * behind. */
static int spawn(LlamaServer *server, char **command) {
    char folder[] = "/tmp/expertctl-bench-XXXXXX", socket[sizeof(folder) + 16];
    pid_t parent = getpid(), cleaner;
    int ends[2] = {-1, -1}, r = 0;

    if (!mkdtemp(folder))
        return fail_errno("cannot make a folder in /tmp");
    snprintf(socket, sizeof(socket), "%s/llama.sock", folder);
    signal(SIGCHLD, SIG_DFL);
    if ((cleaner = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1) == 0)
        clean_up(ends, folder, socket);
    /* A process group of its own keeps Ctrl-C from the cleaner. */
    if (cleaner < 0 || setpgid(cleaner, cleaner) < 0 || (server->pid = fork()) < 0)
        r = fail_errno("cannot run %s", server->program);
    else if (server->pid == 0)
        exec_server(command, socket, server->log, parent);
    while (r == 0 && (server->socket = open(socket, O_PATH | O_CLOEXEC)) < 0) {
        usleep(POLL_MICROSECONDS);
        r = check_running(server, WNOHANG);
    }
    close(ends[0]);
    close(ends[1]);
    if (cleaner > 0)
        waitpid(cleaner, NULL, 0);
    else
        rmdir(folder);
    return r;
}

typedef struct {
    char *text; /* For a stream, this is only its unfinished line. */
    size_t size, capacity;
    json_object *events;
    void (*on_event)(size_t, void *);
    void *context;
} ServerAnswer;

static size_t take_body(char *data, size_t one, size_t size, void *context) {
    ServerAnswer *answer = context;

    if (!RESERVE(answer->text, answer->capacity, answer->size + size + 1))
        return 0;
    memcpy(answer->text + answer->size, data, size);
    answer->text[answer->size += size] = '\0';
    for (char *end; answer->events && (end = strchr(answer->text, '\n'));) {
        *end++ = '\0';
        if (text_starts_with(answer->text, EVENT)) {
            json_object_array_add(answer->events, json_tokener_parse(answer->text + strlen(EVENT)));
            answer->on_event(json_object_array_length(answer->events), answer->context);
        }
        answer->size -= (size_t)(end - answer->text);
        memmove(answer->text, end, answer->size + 1);
    }
    return size;
}

/* Returns the HTTP status, which is 0 if there was no whole answer. */
static long perform(LlamaServer *server, const char *path, json_object *body, ServerAnswer *answer) {
    CURL *curl = llama_api_request(&server->api, path, body ? json_object_to_json_string(body) : NULL);
    long status = 0;

    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, answer);
    if (curl_easy_perform(curl) == CURLE_OK)
        curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    curl_easy_cleanup(curl);
    return status;
}

int llama_server_start(LlamaServer *server, char **command) {
    struct sockaddr_storage address = {AF_UNIX};
    struct sockaddr_un *local = (struct sockaddr_un *)&address;

    *server = (LlamaServer){command[0], .log = memfd_create("llama-server", MFD_CLOEXEC), .socket = -1};

    int r = server->log < 0 ? fail_no_memory() : llama_api_init(&server->api, &(Command){command});
    if (r == 0)
        r = spawn(server, command);
    snprintf(local->sun_path, sizeof(local->sun_path), "/proc/self/fd/%d", server->socket);
    llama_api_set_address(&server->api, &address);
    for (long status = 0; r == 0 && (!status || status == LLAMA_HTTP_LOADING);) {
        ServerAnswer answer = {0};

        usleep(POLL_MICROSECONDS);
        status = perform(server, "/health", NULL, &answer);
        free(answer.text);
        r = check_running(server, WNOHANG);
    }
    return r;
}

void llama_server_stop(LlamaServer *server) {
    /* It has nothing to save. */
    if (server->pid > 0 && kill(server->pid, SIGKILL) == 0)
        waitpid(server->pid, NULL, 0);
    llama_api_deinit(&server->api);
    if (server->log >= 0)
        close(server->log);
    if (server->socket >= 0)
        close(server->socket);
}

int llama_server_ask(LlamaServer *server, const char *path, json_object *body,
                     void (*on_event)(size_t, void *), void *context, json_object **ret) {
    ServerAnswer answer = {.events = on_event ? json_object_new_array() : NULL, on_event, context};
    long status = perform(server, path, body, &answer);
    int r = 0;

    *ret = on_event ? answer.events : json_tokener_parse(answer.text ? answer.text : "");
    if (!status) {
        /* It is dying, or else cannot be used any more. */
        kill(server->pid, SIGKILL);
        r = check_running(server, 0);
    } else if (status != LLAMA_HTTP_OK) {
        r = fail(EIO, "%s answered with HTTP %ld: %.300s", server->program, status,
                 answer.text ? answer.text : "");
    }
    json_object_put(body);
    free(answer.text);
    return r;
}
