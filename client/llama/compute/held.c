#include "client/llama/compute/held.h"

#include <errno.h>

int held_take(HeldSlices *held, Ledger *ledger, size_t most_bytes, const uint32_t *n_rows,
              uint32_t most_rows) {
    size_t bytes = 0, rows = 0;

    held->n_slices = held->n_unhashed = 0;
    while (held->n_slices < MOST_HELD_SLICES && bytes < most_bytes && (!n_rows || rows < most_rows)) {
        expertd_slice *slice = &held->slices[held->n_slices];
        int r = expertd_wait(ledger->model, slice);

        if (r == 0 || r == -EAGAIN)
            break;
        if (r < 0)
            return r;
        held->n_slices++;
        if (ledger_hold(ledger, slice))
            held->unhashed[held->n_unhashed++] = slice;
        bytes += slice->size;
        rows += n_rows ? n_rows[slice->index] : 0;
    }
    return (int)held->n_slices;
}
