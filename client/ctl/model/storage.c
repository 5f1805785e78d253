#include "client/ctl/model/storage.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <linux/fiemap.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statfs.h>

#include "base/file.h"
#include "base/macros.h"
#include "base/system.h"

/* A large compressed model has millions of extents, so only the start of each tensor is looked at. */
#define EXTENTS_PER_TENSOR 64

bool storage_is_fuse(const char *path) {
    char absolute[PATH_MAX];
    struct statfs system;

    if (path_make_absolute(path, absolute) < 0)
        return false;
    /* FUSE answers statfs() on its mount point to everyone. */
    for (char *at = absolute; statfs(at, &system) < 0; at = dirname(at))
        if (errno != EACCES || strcmp(at, "/") == 0)
            return false;
    return system.f_type == FUSE_SUPER_MAGIC;
}

/* A compressed header often shares an extent with the first experts, so a small share does not count. */
static bool experts_are_compressed(const GgufFile *file) {
    struct fiemap *map = calloc(1, sizeof(*map) + EXTENTS_PER_TENSOR * sizeof(struct fiemap_extent));
    uint64_t seen = 0, compressed = 0;

    for (const GgufTensor *tensor = file->tensors; map && tensor < file->tensors + file->n_tensors;
         tensor++) {
        if (!gguf_tensor_is_experts(tensor))
            continue;
        /* Without the sync, data that has just been written has no extents yet. */
        *map = (struct fiemap){.fm_start = tensor->offset,
                               .fm_length = tensor->size,
                               .fm_flags = seen ? 0 : FIEMAP_FLAG_SYNC,
                               .fm_extent_count = EXTENTS_PER_TENSOR};
        if (ioctl(file->fd, FS_IOC_FIEMAP, map) < 0)
            break;
        for (uint32_t i = 0; i < map->fm_mapped_extents; i++) {
            const struct fiemap_extent *extent = &map->fm_extents[i];
            uint64_t length = MIN(extent->fe_length, tensor->size);

            seen += length;
            compressed += extent->fe_flags & FIEMAP_EXTENT_ENCODED ? length : 0;
        }
    }
    free(map);
    return compressed > seen / 20;
}

/* ext4 says this of files with data=journal or fs-verity, for example. It needs Linux 6.1. */
static bool declares_no_direct_reads(int fd) {
#ifdef STATX_DIOALIGN
    struct statx status;

    return statx(fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &status) == 0 && (status.stx_mask & STATX_DIOALIGN) &&
           !status.stx_dio_offset_align;
#else
    return false;
#endif
}

const char *storage_why_buffered(const GgufFile *file) {
    if (experts_are_compressed(file))
        return "it is stored compressed";
    return declares_no_direct_reads(file->fd) ? "its file system cannot read it directly" : NULL;
}
