/* The folders into which Hugging Face's tools and Ollama download models. Both name a file by its hash, and
 * keep its real name beside it. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

bool stores_is_blob(const char *path);

/* For a blob of a Hugging Face cache, returns `buffer` with the link that names it, and else `path`. */
const char *stores_linked_path(const char *path, char buffer[PATH_MAX]);
/* For a blob of Ollama's, gives the name that `ollama list` shows. */
bool stores_ollama_name(const char *path, char *ret, size_t size);

/* Looks for a model of that name in this user's stores, and in that of Ollama's service. Returns -ENOENT, or
 * -ENOTUNIQ if different files have the name. */
int stores_find(const char *name, char ret[PATH_MAX]);
/* Finds what llama.cpp has downloaded for -hf and -hff, the second of which may be empty. So is the path if
 * it has not. */
void stores_find_download(const char *repository, const char *file, char ret[PATH_MAX]);

/* These judge a repository's file by its path: whether it begins a model, and whether it is, say, Q4_K_M. */
bool stores_is_model(const char *path);
bool stores_has_quantisation(const char *path, const char *quantisation);
