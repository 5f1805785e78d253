#include "daemon/peer/admission.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/size.h"
#include "base/text.h"

#define ADVICE "to share one arena, keep models where everyone may read them, such as /srv/models"

/* A review looks at paths, and a scrub waits for the reads that are under way. A device may have hung. */
#define REVIEW_TIMEOUT SECOND
#define SCRUB_TIMEOUT (10 * SECOND)

/* An ordinary user who has been given the arena, with the groups that they had then. */
typedef struct ArenaHolder {
    struct ArenaHolder *next;
    uid_t uid;
    Groups groups;
} ArenaHolder;

static ArenaHolder *holders;

static bool takes_arena(const Peer *peer) {
    return !peer->observer && !peer->message->hello->passive;
}

static bool is_ordinary(uid_t uid) {
    return uid != 0 && uid != geteuid() && uid != NO_USER;
}

static bool has_arena(uid_t uid) {
    const ArenaHolder *holder = holders;

    while (holder && holder->uid != uid)
        holder = holder->next;
    return holder;
}

static bool is_reader(Readers readers, uid_t uid, const Groups *groups) {
    return readers.everyone || readers.user == uid || groups_have(groups, readers.group);
}

static bool is_newcomer(const Peer *peer) {
    return is_ordinary(peer->credentials.uid) && !has_arena(peer->credentials.uid);
}

bool admission_may_read(const Peer *peer, const ModelRecord *model) {
    uid_t uid = peer->credentials.uid;

    return !is_newcomer(peer) || model->opener == uid || is_reader(model->readers, uid, &peer->groups);
}

int admission_check_model(const Peer *peer, const ModelRecord *model) {
    return admission_may_read(peer, model) ? 0 : fail(EACCES, "that is another user's private model");
}

typedef struct {
    Job job;
    Models *models;
    uint64_t model;
    FileLocation location;
    Readers readers;
} ReadersReview;

static void review_run(Job *job) {
    ReadersReview *review = CONTAINER_OF(job, ReadersReview, job);

    readers_narrow(&review->readers, review->location.path, review->location.device, review->location.inode);
}

static void review_done(Job *job) {
    ReadersReview *review = CONTAINER_OF(job, ReadersReview, job);
    ModelRecord *model = models_find(review->models, review->model);

    if (model) {
        readers_keep_common(&model->readers, review->readers);
        model->is_being_reviewed = false;
    }
    free(review->location.path);
    free(review);
}

/* A model may have been made private after its opening. */
static void review_models(Models *models) {
    ModelRecord *model;

    TAILQ_FOREACH (model, &models->list, link) {
        ReadersReview *review =
            model->location.reachable && !model->is_being_reviewed ? malloc(sizeof(*review)) : NULL;

        if (!review)
            continue;
        *review = (ReadersReview){
            {.run = review_run, .done = review_done}, models, model->id, .readers = ALL_READERS};
        model->is_being_reviewed = file_location_copy(&review->location, &model->location);
        if (model->is_being_reviewed)
            workers_submit(&review->job);
        else
            free(review);
    }
}

static bool is_reviewing(const Models *models) {
    const ModelRecord *model;

    TAILQ_FOREACH (model, &models->list, link)
        if (model->is_being_reviewed)
            return true;
    return false;
}

static int check_newcomer(Peer *peer) {
    const ModelRecord *model;

    TAILQ_FOREACH (model, &peer->daemon->models.list, link)
        if (model_is_needed(model) && !admission_may_read(peer, model)) {
            peer->user->was_turned_away = true;
            return fail(EPERM, "the shared arena holds another user's private model (" ADVICE ")");
        }
    return 0;
}

/* The user has the arena from now on, but must not be sent it before the scrub has ended. */
static int admit_peer(Peer *peer) {
    Daemon *daemon = peer->daemon;
    int r = check_newcomer(peer);

    if (r < 0 || !takes_arena(peer) || !is_newcomer(peer))
        return r;

    ArenaHolder *holder = malloc(sizeof(*holder));
    if (!holder)
        return fail_no_memory();
    for (ModelRecord *model = TAILQ_FIRST(&daemon->models.list), *next; model; model = next) {
        next = TAILQ_NEXT(model, link);
        if (!admission_may_read(peer, model))
            model_remove(model);
    }
    *holder = (ArenaHolder){holders, peer->credentials.uid, peer->groups};
    holders = holder;
    peer->user->awaits_scrub = true;
    cache_scrub(daemon->cache);
    return 0;
}

/* Root and expertd-restore.service open models on behalf of their users. */
static uid_t user_of(const ModelRecord *model) {
    return is_ordinary(model->opener) ? model->opener : model->readers.user;
}

static bool would_leak(const Daemon *daemon, Readers readers, uid_t sender) {
    const ModelRecord *model;

    for (const ArenaHolder *holder = holders; holder; holder = holder->next)
        if (holder->uid != sender && !is_reader(readers, holder->uid, &holder->groups))
            return true;
    TAILQ_FOREACH (model, &daemon->models.list, link) {
        uid_t user = user_of(model);
        bool has_same_group = readers.group != NO_GROUP && readers.group == model->readers.group;

        if (!model->readers.everyone && model_is_needed(model) && is_ordinary(user) && !has_arena(user) &&
            user != sender && user != readers.user && !has_same_group)
            return true;
    }
    return false;
}

int admission_check_upload(Peer *peer) {
    CatalogUpload *upload = peer->upload;
    uid_t uid = peer->credentials.uid;

    /* A container or a service may see a file in a place that nobody else can reach. */
    if (!upload->is_reachable) {
        upload->readers.everyone = false;
        upload->readers = is_ordinary(uid) ? NO_READERS : upload->readers;
    }
    if (upload->readers.everyone)
        return 0;
    if (would_leak(peer->daemon, upload->readers, uid)) {
        peer->user->was_turned_away = true;
        return fail(EPERM, "%s is private, and other users share the arena (" ADVICE ")", upload->name);
    }
    return 0;
}

static bool has_clients(const Daemon *daemon, const User *user) {
    const Peer *peer;

    TAILQ_FOREACH (peer, &daemon->peers, link)
        if (peer->user == user && peer->latest)
            return true;
    return false;
}

static int send_welcome(Peer *peer) {
    Daemon *daemon = peer->daemon;
    CacheStats cache = cache_stats(daemon->cache);
    Wire__Welcome welcome = WIRE__WELCOME__INIT;

    welcome.version = MIN(peer->message->hello->version, PROTOCOL_VERSION);
    welcome.arena_bytes = daemon->arena.memory.size;
    welcome.committed_bytes = daemon->arena.committed;
    welcome.budget_bytes = cache.size;
    welcome.target_bytes = cache.limit;
    welcome.min_bytes = MIN(daemon->arena_least, cache.limit);
    welcome.auto_size = daemon->arena_limit == ARENA_AUTO;
    welcome.automatic = daemon->origin->is_automatic;
    welcome.takes_prefetch = welcome.takes_mirrors = true;
    welcome.turned_away = peer->user->was_turned_away;
    welcome.has_clients = has_clients(daemon, peer->user);
    /* A program that has just started may have taken much since the last look. */
    if (!peer->observer)
        monitor_wake(&daemon->memory);

    int r = takes_arena(peer) ? channel_attach(&peer->channel, daemon->arena.memory.fd) : 0;
    return r < 0 ? r : peer_answer(peer, TO_CLIENT(WELCOME, welcome, &welcome));
}

static int await_scrub(Peer *peer, int result) {
    peer->user->awaits_scrub &= cache_is_scrubbing(peer->daemon->cache);
    if (!peer->user->awaits_scrub || !takes_arena(peer))
        return send_welcome(peer);
    if (peer->failed || now_ns() > peer->greeted_at + SCRUB_TIMEOUT)
        return fail(EPERM, "a stalled read keeps another user's private model in the shared arena");
    return peer_defer(peer, NULL, await_scrub);
}

static int await_review(Peer *peer, int result) {
    if (is_newcomer(peer) && is_reviewing(&peer->daemon->models) &&
        now_ns() < peer->greeted_at + REVIEW_TIMEOUT)
        return peer_defer(peer, NULL, await_review);

    int r = admit_peer(peer);
    return r < 0 ? r : await_scrub(peer, 0);
}

int admission_greet(Peer *peer) {
    const Wire__Hello *hello = peer->message->hello;

    if (!hello->version)
        return fail(EPROTONOSUPPORT, "there is no protocol version 0");
    peer->greeted = true;
    peer->greeted_at = now_ns();
    peer->observer = hello->observer;
    text_copy_plain(peer->program, sizeof(peer->program), hello->program);
    if (peer->observer)
        return send_welcome(peer);
    if (is_newcomer(peer))
        review_models(&peer->daemon->models);
    return await_review(peer, 0);
}
