/* The GGUF models of a Hugging Face repository, named as llama.cpp's -hf names them: OWNER/NAME[:QUANT] */
#pragma once

#include "client/ctl/plan/http.h"

/* Whether the text has that form, and is no path into a folder that exists. */
bool repository_is_named_by(const char *text);

typedef struct {
    char **urls; /* of each model's first file */
    size_t n_urls, capacity;
} RepositoryModels;

/* With a QUANT, it lists only the model that llama.cpp would download. It fails if there is none.
 * repository_models_free() is needed after a failure too. */
int repository_list(Http *http, const char *name, RepositoryModels *ret);
void repository_models_free(RepositoryModels *models);
