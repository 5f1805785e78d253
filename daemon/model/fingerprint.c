#include "daemon/model/fingerprint.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <xxhash.h>

#include "base/error.h"

#define HEADER_SAMPLE (64 * KIB)
#define SLICE_SAMPLE (4 * KIB)
#define SLICES_SAMPLED 4

static int hash_sample(XXH3_state_t *hash, ModelFile *file, uint64_t offset, uint64_t length) {
    _Alignas(READ_UNIT) char bytes[HEADER_SAMPLE + READ_UNIT];
    uint64_t skew = offset % READ_UNIT;
    FileRead read = {file, bytes, offset - skew, align_up(skew + length, READ_UNIT), skew + length};

    if (length)
        file_read_finish(&read);
    if (read.error)
        return file_read_failure(&read);
    XXH3_128bits_update(hash, bytes + skew, length);
    return 0;
}

int fingerprint_compute(const Layout *layout, ModelFile *const *files, Fingerprint *ret) {
    XXH3_state_t *hash = XXH3_createState();
    int r = 0;

    if (!hash)
        return fail_no_memory();
    XXH3_128bits_reset(hash);
    for (const Group *group = layout->groups; group < layout->groups + layout->n_groups; group++)
        XXH3_128bits_update(hash, (uint32_t[]){group->layer, group->n_experts, group->n_parts},
                            3 * sizeof(uint32_t));
    for (const Extent *extent = layout->extents; extent < layout->extents + layout->n_slices; extent++)
        XXH3_128bits_update(hash, (uint64_t[]){extent->file, extent->offset, extent->length},
                            3 * sizeof(uint64_t));
    for (size_t i = 0; r == 0 && i < layout->n_files; i++) {
        XXH3_128bits_update(hash, &files[i]->facts.size, sizeof(uint64_t));
        r = hash_sample(hash, files[i], 0, MIN(files[i]->facts.size, HEADER_SAMPLE));
    }
    for (size_t i = 0; r == 0 && i < SLICES_SAMPLED; i++) {
        const Extent *extent = &layout->extents[i * layout->n_slices / SLICES_SAMPLED];

        r = hash_sample(hash, files[extent->file], extent->offset, MIN(extent->length, SLICE_SAMPLE));
    }

    XXH128_hash_t digest = XXH3_128bits_digest(hash);
    XXH3_freeState(hash);
    snprintf(ret->text, sizeof(ret->text), "%016" PRIx64 "%016" PRIx64, digest.high64, digest.low64);
    return r;
}
