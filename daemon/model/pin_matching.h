/* Decides which of the pins under a model's fingerprint are its own.
 *
 * Pins follow a file that is renamed, replaced, or copied and then deleted. But two files that both exist,
 * such as a model and its fine-tune, keep their own. So a set moves to a model if it names the model's inode
 * or path, or if its old file has gone. A worker finds out the last, with stat(). */
#pragma once

#include "daemon/model/models.h"

/* Call it whenever the model is opened. More sets may move to it until its `n_probes` is 0. */
void pins_match(ModelRecord *model);
