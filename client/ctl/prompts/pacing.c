#include "client/ctl/prompts/pacing.h"

#include "base/macros.h"

/* Other slots may keep the server from ever being quiet, so a change waits no longer than this. */
#define LONGEST_BUSY_TIME (10 * SECOND)
/* A busy slot is looked at again after this, and not after every token. */
#define BUSY_PAUSE SECOND
/* A long context takes seconds to save. The pause afterwards is this many times as long. */
#define PAUSE_PER_SAVING 10
/* Each saving writes a whole slot again. After a first burst, the pauses keep that to this many bytes a
 * second. It is a trade: that is 0.7 TB a day of wear at worst, and leaves a slot of 1 GiB unsaved for two
 * minutes. */
#define WRITE_RATE (8 * MIB)
#define BURST_TIME (4 * GIB / WRITE_RATE * SECOND)

void pacing_note_change(Pacing *pacing, uint64_t now) {
    pacing->changed_at = now;
    pacing->changed_since = pacing->changed_since ? pacing->changed_since : now;
}

void pacing_note_write(Pacing *pacing, uint64_t bytes, uint64_t now) {
    pacing->written_until = MAX(pacing->written_until, now) + bytes / (WRITE_RATE / 1000) * MILLISECOND;
}

void pacing_note_saving(Pacing *pacing, uint64_t start, uint64_t now, bool is_unfinished) {
    uint64_t pause = MAX((now - start) * PAUSE_PER_SAVING, is_unfinished ? BUSY_PAUSE : 0);

    pause = MAX(pause, pacing->written_until - MIN(pacing->written_until, now + BURST_TIME));
    pacing->next_save = now + MIN(pause, pacing->longest_pause);
    if (is_unfinished && !pacing->changed_since)
        pacing_note_change(pacing, now);
}

uint64_t pacing_due(const Pacing *pacing) {
    uint64_t quiet = MIN(pacing->changed_at + QUIET_TIME, pacing->changed_since + LONGEST_BUSY_TIME);

    return MAX(quiet, pacing->next_save);
}
