#include "base/readers.h"

#include <endian.h>
#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <stdio.h>
#include <string.h>
#include <sys/xattr.h>

/* A longer ACL cannot be read, and so counts as one that denies. */
#define MOST_ACL_ENTRIES 128

/* Reads the users and groups that an ACL adds to the mode. Returns false if it denies `right` to any of them.
 * `ret_user` gets one of the users who have it. */
static bool acl_admits_all(const char *path, unsigned right, uid_t *ret_user) {
    struct {
        struct posix_acl_xattr_header header;
        struct posix_acl_xattr_entry entries[MOST_ACL_ENTRIES];
    } acl;
    ssize_t size = getxattr(path, "system.posix_acl_access", &acl, sizeof(acl));
    bool admits_all = size >= 0 || errno == ENODATA || errno == ENOTSUP;

    for (size_t i = 0; (ssize_t)(sizeof(acl.header) + (i + 1) * sizeof(*acl.entries)) <= size; i++) {
        unsigned tag = le16toh(acl.entries[i].e_tag);
        bool has_right = le16toh(acl.entries[i].e_perm) & right;

        admits_all &= has_right || !(tag & (ACL_USER | ACL_GROUP | ACL_GROUP_OBJ));
        if (has_right && tag == ACL_USER)
            *ret_user = le32toh(acl.entries[i].e_id);
    }
    /* An NFS server's ACL names people in its own terms. */
    return admits_all && getxattr(path, "system.nfs4_acl", NULL, 0) < 0;
}

/* Who may read one file, or pass through one folder. An owner always can, by changing the mode. */
static Readers readers_of(const char *path, const struct stat *status) {
    unsigned right = S_ISDIR(status->st_mode) ? ACL_EXECUTE : ACL_READ;
    /* With an ACL, the group's bits are the most that any of its entries gives. */
    bool group_bit = status->st_mode >> 3 & right;
    uid_t named = NO_USER;
    bool group_may = acl_admits_all(path, right, &named) && group_bit;
    /* Root needs no mention. A desktop's removable drives are root's, with an ACL for their user. */
    uid_t user = status->st_uid || !group_bit ? status->st_uid : named;

    return (Readers){group_may && (status->st_mode & right), user, group_may ? status->st_gid : NO_GROUP};
}

void readers_keep_common(Readers *readers, Readers others) {
    if (others.everyone) {
        readers->user = readers->everyone && readers->user == NO_USER ? others.user : readers->user;
    } else if (readers->everyone) {
        *readers = others;
    } else {
        readers->user = readers->user == others.user ? others.user : NO_USER;
        readers->group = readers->group == others.group ? others.group : NO_GROUP;
    }
}

void readers_narrow(Readers *readers, const char *path, dev_t device, ino_t inode) {
    char buffer[PATH_MAX];
    struct stat status;

    snprintf(buffer, sizeof(buffer), "%s", path);
    if (*path != '/' || lstat(path, &status) < 0 || status.st_dev != device || status.st_ino != inode) {
        *readers = NO_READERS;
        return;
    }
    readers_keep_common(readers, readers_of(path, &status));
    for (char *folder = buffer; strcmp(folder, "/") != 0;) {
        folder = dirname(folder);
        readers_keep_common(readers, lstat(folder, &status) < 0 ? NO_READERS : readers_of(folder, &status));
    }
}
