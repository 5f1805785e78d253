/* Whether llama.cpp may repack a model that has experts.
 *
 * Repacked experts cannot be paged, and repacking only the other weights would give logits that no stock run
 * gives. So either expertd computes the model and nothing is repacked, or the model is left wholly to stock.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Call this before main(). */
void repacking_note_flags(char **argv);
/* Call this before main() too, if stock_pins_experts(). */
void repacking_note_pinning(void);
/* Whether a model with experts, in files of this size, is left to stock. */
bool repacking_is_allowed(uint64_t file_bytes);
/* Says why the model is left to stock, or why the user's --repack is not followed. */
void repacking_explain(const char *model, bool is_allowed);
