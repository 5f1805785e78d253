#include "client/ctl/plan/repository.h"

#include <errno.h>
#include <json-c/json.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/array.h"
#include "base/error.h"
#include "base/text.h"
#include "client/formats/model_stores.h"

#define NAME_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_."
#define MOST_PAGES 100

typedef struct {
    char repository[256];
    const char *quantisation; /* NULL for all */
    RepositoryModels *found;
    size_t n_models; /* of any quantisation */
} RepositoryListing;

bool repository_is_named_by(const char *text) {
    size_t owner = strspn(text, NAME_CHARACTERS),
           name = text[owner] == '/' ? strspn(text + owner + 1, NAME_CHARACTERS) : 0;
    char folder[256];

    if (!owner || !name || text[0] == '.' || owner + name >= sizeof(folder) - 1 ||
        !strchr(":", text[owner + 1 + name]))
        return false;
    snprintf(folder, sizeof(folder), "%.*s", (int)owner, text);
    return access(folder, F_OK) < 0 && !text_ends_with(text, ".gguf") &&
           !text_ends_with(text, ".safetensors");
}

static int add_url(RepositoryListing *listing, const char *path) {
    RepositoryModels *found = listing->found;
    char *url = NULL, *whole = NULL;
    CURLU *parts = curl_url();

    /* Only libcurl's parts of a URL escape a path and leave its slashes. */
    bool is_made = parts && curl_url_set(parts, CURLUPART_PATH, path, CURLU_URLENCODE) == CURLUE_OK &&
                   curl_url_get(parts, CURLUPART_PATH, &url, 0) == CURLUE_OK &&
                   RESERVE(found->urls, found->capacity, found->n_urls + 1) &&
                   asprintf(&whole, "%s%s/resolve/main/%s", http_hub_endpoint().text, listing->repository,
                            url + (*url == '/')) >= 0;
    curl_free(url);
    curl_url_cleanup(parts);
    if (!is_made)
        return fail_no_memory();
    found->urls[found->n_urls++] = whole;
    return 0;
}

static int take_page(RepositoryListing *listing, const char *body) {
    json_object *entries = json_tokener_parse(body);
    int r =
        json_object_is_type(entries, json_type_array) ? 0 : fail(EPROTO, "the answer is not a list of files");

    for (size_t i = 0; r == 0 && i < json_object_array_length(entries); i++) {
        const char *path =
            json_object_get_string(json_object_object_get(json_object_array_get_idx(entries, i), "path"));

        if (!path || !stores_is_model(path))
            continue;
        listing->n_models++;
        if (!listing->quantisation ||
            (!listing->found->n_urls && stores_has_quantisation(path, listing->quantisation)))
            r = add_url(listing, path);
    }
    json_object_put(entries);
    return r;
}

int repository_list(Http *http, const char *name, RepositoryModels *ret) {
    const char *colon = strchrnul(name, ':');
    RepositoryListing listing = {.quantisation = *colon && colon[1] ? colon + 1 : NULL, .found = ret};
    char *url = NULL;
    int r = 0;

    *ret = (RepositoryModels){0};
    snprintf(listing.repository, sizeof(listing.repository), "%.*s", (int)(colon - name), name);
    if (asprintf(&url, "%sapi/models/%s/tree/main?recursive=true", http_hub_endpoint().text,
                 listing.repository) < 0)
        return fail_no_memory();
    for (int n_pages = 0; r == 0 && url; n_pages++) {
        char *body = NULL, *next = NULL;

        r = n_pages < MOST_PAGES ? http_get_page(http, url, &body, &next)
                                 : fail(EPROTO, "the list does not end");
        if (r == 0)
            r = take_page(&listing, body);
        free(body);
        free(url);
        url = next;
    }
    free(url);
    if (r < 0)
        return fail(-r, "cannot list %s at %s: %s", listing.repository, http_hub_endpoint().text,
                    error_text());
    if (!listing.n_models)
        return fail(ENOENT, "%s has no GGUF model", listing.repository);
    return ret->n_urls ? 0
                       : fail(ENOENT, "%s has no quantisation %s; leave out :%s to see those that it has",
                              listing.repository, listing.quantisation, listing.quantisation);
}

void repository_models_free(RepositoryModels *models) {
    for (size_t i = 0; i < models->n_urls; i++)
        free(models->urls[i]);
    free(models->urls);
}
