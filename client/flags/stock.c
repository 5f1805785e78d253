#include "client/flags/stock.h"

#include "base/memory.h"
#include "client/flags/tuned.h"

/* A private copy can never give way, so it must leave room for the context and for other programs. */
#define MOST_PERCENT_OF_MEMORY 75

bool stock_has_room(uint64_t file_bytes, const RunSettings *settings) {
    return !settings->has_sized_arena && file_bytes <= memory_read("").total / 100 * MOST_PERCENT_OF_MEMORY;
}

bool stock_pins_experts(const Command *command, const char *executable, const RunSettings *settings) {
    CommandModel model = command_read_model(command);

    return model.is_known && !model.is_dense && stock_has_room(model.file_bytes, settings) &&
           command_computes_prompts_on_gpu(command, executable);
}
