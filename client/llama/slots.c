#include "client/llama/slots.h"

#include <errno.h>

#include "base/error.h"
#include "client/llama/ggml_abi.h"

/* clang-format off */
#define EACH_WORD(DO) \
    DO(0) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6) DO(7) \
    DO(8) DO(9) DO(10) DO(11) DO(12) DO(13) DO(14) DO(15) \
    DO(16) DO(17) DO(18) DO(19) DO(20) DO(21) DO(22) DO(23) \
    DO(24) DO(25) DO(26) DO(27) DO(28) DO(29) DO(30) DO(31)
/* clang-format on */

static _Thread_local int n_calls, called_word;
static _Thread_local uintptr_t answer;

static uintptr_t note_call(int word) {
    n_calls++;
    called_word = word;
    return answer;
}

/* With this alignment the first byte of each word is zero, so a flag that follows a table reads as false. */
#define DEFINE_STUB(word)                                                                                    \
    __attribute__((aligned(256))) static uintptr_t stub_##word(void) {                                       \
        return note_call(word);                                                                              \
    }
#define NAME_STUB(word) stub_##word,

EACH_WORD(DEFINE_STUB)

typedef void (*Wrapper)(void *, void *, void *, void *, void *);

static int word_called_by(Wrapper wrapper, Slot slot) {
    uintptr_t (*fake[])(void) = {EACH_WORD(NAME_STUB)};
    uint64_t output[128] = {0};
    Tensor from = {.ne = {1, 1, 1, 1}, .nb = {4, 4, 4, 4}, .data = output}, to = from;

    n_calls = 0;
    /* If a copy is declined, its wrapper goes on to the tensors' buffers. */
    answer = slot == SLOT_COPY_ASYNC;
    if (slot == SLOT_COPY_ASYNC)
        wrapper(fake, fake, &from, &to, NULL);
    else if (slot == SLOT_SET_ASYNC)
        wrapper(fake, &to, output, NULL, NULL);
    else /* The others take at most two more words, which they pass on, or fill if they are output. */
        wrapper(fake, output, output, NULL, NULL);
    return n_calls == 1 ? called_word : -1;
}

static int learn_range(Slots *slots, const Library *library, Slot first, Slot end) {
    static const char *const wrappers[N_SLOTS] = {
        [SLOT_GET_MEMORY] = "ggml_backend_dev_memory",
        [SLOT_GET_PROPS] = "ggml_backend_dev_get_props",
        [SLOT_INIT_BACKEND] = "ggml_backend_dev_init",
        [SLOT_HOST_BUFFER_TYPE] = "ggml_backend_dev_host_buffer_type",
        [SLOT_SUPPORTS_OP] = "ggml_backend_dev_supports_op",
        [SLOT_OFFLOAD_OP] = "ggml_backend_dev_offload_op",
        [SLOT_ALLOC_BUFFER] = "ggml_backend_buft_alloc_buffer",
        [SLOT_GRAPH_COMPUTE] = "ggml_backend_graph_compute_async",
        [SLOT_SET_ASYNC] = "ggml_backend_tensor_set_async",
        [SLOT_COPY_ASYNC] = "ggml_backend_tensor_copy_async",
        [SLOT_SYNCHRONIZE] = "ggml_backend_synchronize",
        [SLOT_FREE] = "ggml_backend_free",
    };

    for (Slot slot = first; slot < end; slot++) {
        void *wrapper = library_function(library, wrappers[slot]);

        if (!wrapper)
            return fail(ENOENT, "%s is missing", wrappers[slot]);
        /* The first word is a name or a backend's GUID, so it is never the one that is looked for. */
        slots->words[slot] = word_called_by(wrapper, slot);
        if (slots->words[slot] <= 0)
            return fail(ENOTSUP, "its %s is not what expertd knows", wrappers[slot]);
    }
    return 0;
}

int slots_learn(Slots *slots, const Library *library) {
    return learn_range(slots, library, 0, SLOT_SET_ASYNC);
}

int slots_learn_uploads(Slots *slots, const Library *library) {
    return learn_range(slots, library, SLOT_SET_ASYNC, N_SLOTS);
}
