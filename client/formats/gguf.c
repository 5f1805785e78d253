#include "client/formats/gguf.h"

#include <endian.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/array.h"
#include "base/error.h"
#include "client/formats/gguf_types.h"

#define MAGIC "GGUF"
#define DEFAULT_ALIGNMENT 32
/* Real headers have up to a few tens of megabytes. */
#define LARGEST_HEADER (256 * MIB)
#define PAST_THE_END "%s is truncated or damaged: its header runs past the end"

enum { VALUE_STRING = 8, VALUE_ARRAY = 9, N_VALUE_TYPES = 13 };
static const uint8_t value_bytes[N_VALUE_TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

/* A leading dot stands for the architecture's name. */
static const char *const key_names[GGUF_N_KEYS] = {
    [GGUF_ALIGNMENT] = "general.alignment",
    [GGUF_SPLIT_NUMBER] = "split.no",
    [GGUF_SPLIT_COUNT] = "split.count",
    [GGUF_LAYERS] = ".block_count",
    [GGUF_CONTEXT_LENGTH] = ".context_length",
    [GGUF_EMBEDDING_LENGTH] = ".embedding_length",
    [GGUF_HEADS] = ".attention.head_count",
    [GGUF_KV_HEADS] = ".attention.head_count_kv",
    [GGUF_EXPERTS_USED] = ".expert_used_count",
    [GGUF_KEY_LENGTH] = ".attention.key_length",
    [GGUF_VALUE_LENGTH] = ".attention.value_length",
    [GGUF_DRAFT_LAYERS] = ".nextn_predict_layers",
    [GGUF_SHARED_KV_LAYERS] = ".attention.shared_kv_layers",
    [GGUF_LATENT_KEY_LENGTH] = ".attention.key_length_mla",
    [GGUF_INDEXER_KEY_LENGTH] = ".attention.indexer.key_length",
    [GGUF_WINDOW] = ".attention.sliding_window",
    [GGUF_WINDOW_PATTERN] = ".attention.sliding_window_pattern",
    [GGUF_WINDOW_KEY_LENGTH] = ".attention.key_length_swa",
    [GGUF_WINDOW_VALUE_LENGTH] = ".attention.value_length_swa",
    [GGUF_RECURRENT_LAYERS] = ".attention.recurrent_layers",
    [GGUF_SSM_KERNEL] = ".ssm.conv_kernel",
    [GGUF_SSM_INNER] = ".ssm.inner_size",
    [GGUF_SSM_STATE] = ".ssm.state_size",
    [GGUF_SSM_GROUPS] = ".ssm.group_count",
    [GGUF_KDA_HEAD_LENGTH] = ".kda.head_dim",
    [GGUF_SHORT_CONVOLUTION] = ".shortconv.l_cache",
};

/* After the first failure every read gives zeros, so that only loops need to check. */
typedef struct {
    GgufSource read;
    void *source;
    const char *path;
    uint64_t at, size;
    int result;
    uint64_t window_at, window_size;
    uint8_t window[16 * KIB];
} Cursor;

static bool skip(Cursor *c, uint64_t n, uint64_t size) {
    if (c->result == 0 && size && n > (c->size - c->at) / size)
        c->result = fail(EBADMSG, PAST_THE_END, c->path);
    if (c->result == 0)
        c->at += n * size;
    return c->result == 0;
}

static void damaged(Cursor *c, const char *what) {
    if (c->result == 0)
        c->result = fail(EBADMSG, "%s is damaged: %s", c->path, what);
}

static void take(Cursor *c, void *to, size_t size) {
    uint64_t at = c->at;

    memset(to, 0, size);
    if (!skip(c, 1, size))
        return;
    if (at + size > c->window_at + c->window_size) {
        ssize_t n = c->read(c->source, c->window, sizeof(c->window), at);

        if (n < (ssize_t)size) {
            c->result = n < 0 ? fail((int)-n, "cannot read %s: %s", c->path, error_text())
                              : fail(EBADMSG, PAST_THE_END, c->path);
            return;
        }
        c->window_at = at;
        c->window_size = (uint64_t)n;
    }
    memcpy(to, c->window + (at - c->window_at), size);
}

static uint64_t take_integer(Cursor *c, size_t size) {
    uint64_t value = 0;

    take(c, &value, size);
    return le64toh(value);
}

/* A string that is too long for the buffer is cut short. */
static void take_string(Cursor *c, char *to, size_t size) {
    uint64_t length = take_integer(c, 8), kept = MIN(length, size - 1);

    take(c, to, kept);
    to[kept] = '\0';
    skip(c, length - kept, 1);
}

/* Returns GGUF_N_KEYS for a key that is not used. */
static GgufKey find_key(const char *name) {
    const char *after_architecture = strchrnul(name, '.');
    GgufKey key = 0;

    while (key < GGUF_N_KEYS &&
           strcmp(key_names[key], key_names[key][0] == '.' ? after_architecture : name) != 0)
        key++;
    return key;
}

static void take_array(Cursor *c, GgufFile *file, GgufKey key, size_t count, size_t size) {
    uint32_t *values = calloc(count, sizeof(uint32_t));

    if (!values) {
        c->result = fail_no_memory();
        return;
    }
    for (size_t i = 0; i < count; i++)
        values[i] = (uint32_t)take_integer(c, size);
    free(file->arrays[key].values);
    file->arrays[key].values = values;
    file->arrays[key].n = count;
    file->values[key] = values[0];
}

static void read_metadata_entry(Cursor *c, GgufFile *file) {
    char name[128];
    uint64_t count = 1;

    take_string(c, name, sizeof(name));

    GgufKey key = find_key(name);
    uint64_t type = take_integer(c, 4);
    bool is_array = type == VALUE_ARRAY;
    if (is_array) {
        type = take_integer(c, 4);
        count = take_integer(c, 8);
    }

    if (type >= N_VALUE_TYPES || type == VALUE_ARRAY) {
        damaged(c, "a metadata value has an unknown type");
    } else if (type == VALUE_STRING && !is_array && strcmp(name, "general.architecture") == 0) {
        take_string(c, file->architecture, sizeof(file->architecture));
    } else if (type == VALUE_STRING) {
        for (uint64_t i = 0; i < count && c->result == 0; i++)
            skip(c, take_integer(c, 8), 1);
    } else if (key == GGUF_N_KEYS || !count || count > UINT16_MAX) {
        skip(c, count, value_bytes[type]);
    } else if (is_array) {
        take_array(c, file, key, count, value_bytes[type]);
    } else {
        file->values[key] = take_integer(c, value_bytes[type]);
    }
}

static void read_tensor_entry(Cursor *c, GgufTensor *tensor) {
    take_string(c, tensor->name, sizeof(tensor->name));

    uint64_t n_dims = take_integer(c, 4), elements = 1;
    if (n_dims > GGUF_MAX_DIMS)
        damaged(c, "a tensor has more than four dimensions");
    for (size_t i = 0; i < GGUF_MAX_DIMS; i++) {
        tensor->dims[i] = i < n_dims ? take_integer(c, 8) : 1;
        /* The margin lets sizes in bytes be computed without further checks. */
        if (__builtin_mul_overflow(elements, MAX(tensor->dims[i], 1), &elements) || elements >> 56)
            damaged(c, "a tensor is impossibly large");
    }
    tensor->type = (uint32_t)take_integer(c, 4);
    tensor->offset = take_integer(c, 8);
    if (tensor->offset >> 60)
        damaged(c, "a tensor is at an impossible offset");
}

static int compare_offsets(const void *left, const void *right) {
    const GgufTensor *a = left, *b = right;

    return (a->offset > b->offset) - (a->offset < b->offset);
}

/* A type newer than the table is measured by the distance to the next tensor, which is exact whenever the
 * tensor has more rows than it can have bytes of padding. */
static uint64_t tensor_size(Cursor *c, const GgufTensor *tensor, uint64_t next_offset) {
    uint64_t rows = tensor->dims[1] * tensor->dims[2] * tensor->dims[3];
    GgufType type = gguf_type(tensor->type);

    if (!type.block_elements)
        return rows && next_offset > tensor->offset ? align_down(next_offset - tensor->offset, rows) : 0;
    if (tensor->dims[0] % type.block_elements)
        damaged(c, "a tensor's rows are not whole blocks of its type");
    return tensor->dims[0] / type.block_elements * type.block_bytes * rows;
}

static int place_tensors(Cursor *c, GgufFile *file) {
    uint64_t alignment = file->values[GGUF_ALIGNMENT] ? file->values[GGUF_ALIGNMENT] : DEFAULT_ALIGNMENT,
             end = 0;

    if (alignment > UINT32_MAX)
        damaged(c, "its alignment is impossible");
    file->whole_size = c->at;
    if (c->result < 0 || !file->n_tensors)
        return c->result;

    qsort(file->tensors, file->n_tensors, sizeof(GgufTensor), compare_offsets);
    for (size_t i = 0; i < file->n_tensors; i++)
        file->tensors[i].offset += align_up(c->at, alignment);
    for (size_t i = 0; i < file->n_tensors; i++) {
        GgufTensor *tensor = &file->tensors[i];

        tensor->size = tensor_size(c, tensor, i + 1 < file->n_tensors ? tensor[1].offset : file->size);
        if (tensor->size && tensor->offset < end)
            damaged(c, "two tensors overlap");
        end = MAX(end, tensor->offset + tensor->size);
    }
    file->whole_size = MAX(file->whole_size, end);
    return c->result;
}

static int parse(Cursor *c, GgufFile *file) {
    size_t capacity = 0;
    char magic[sizeof(MAGIC)] = "";
    ssize_t n = c->read(c->source, magic, strlen(MAGIC), 0);

    if (n < 0)
        return fail((int)-n, "cannot read %s: %s", c->path, error_text());
    if (strcmp(magic, MAGIC) != 0)
        return fail(EBADMSG, n ? "%s is not a GGUF file" : "%s is empty", c->path);
    skip(c, 1, strlen(MAGIC));

    uint32_t version = (uint32_t)take_integer(c, 4);
    if (c->result == 0 && version && !(version & 0xffffff))
        return fail(ENOTSUP, "%s is a big-endian GGUF file, which is not supported", c->path);
    if (c->result == 0 && version != 2 && version != 3)
        return fail(ENOTSUP, "%s is GGUF version %u; versions 2 and 3 are supported", c->path, version);

    uint64_t n_tensors = take_integer(c, 8), n_entries = take_integer(c, 8);
    if (n_tensors > MIB || n_entries > MIB)
        damaged(c, "its header counts are impossible");
    for (uint64_t i = 0; i < n_entries && c->result == 0; i++)
        read_metadata_entry(c, file);
    while (file->n_tensors < n_tensors && c->result == 0) {
        if (!RESERVE(file->tensors, capacity, file->n_tensors + 1))
            return fail_no_memory();
        read_tensor_entry(c, &file->tensors[file->n_tensors++]);
    }
    return place_tensors(c, file);
}

bool gguf_has_magic(int fd) {
    char magic[sizeof(MAGIC)] = "";

    return pread(fd, magic, strlen(MAGIC), 0) > 0 && strcmp(magic, MAGIC) == 0;
}

int gguf_read(GgufFile *file, int fd, const char *path) {
    struct stat status;

    *file = (GgufFile){.fd = fd, .path = strdup(path)};
    if (!file->path)
        return fail_no_memory();
    if (fstat(fd, &status) < 0)
        return fail_errno("cannot inspect %s", path);
    if (!S_ISREG(status.st_mode))
        return fail(EINVAL, "%s is %s", path, S_ISDIR(status.st_mode) ? "a directory" : "not a regular file");
    file->size = (uint64_t)status.st_size;

    int r = parse(&(Cursor){gguf_source_fd, &fd, path, .size = file->size}, file);
    if (r == 0 && file->whole_size > file->size)
        return fail(EBADMSG, "%s is truncated: it has %" PRIu64 " of %" PRIu64 " bytes", path, file->size,
                    file->whole_size);
    return r;
}

int gguf_read_header(GgufFile *file, GgufSource read, void *source, const char *path) {
    *file = (GgufFile){.fd = -1, .path = strdup(path)};
    return file->path ? parse(&(Cursor){read, source, path, .size = LARGEST_HEADER}, file) : fail_no_memory();
}

ssize_t gguf_source_fd(void *source, void *to, size_t size, uint64_t offset) {
    ssize_t n = pread(*(int *)source, to, size, (off_t)offset);
    int code = errno;

    return n < 0 ? fail(code, "%s", strerror(code)) : n;
}

uint64_t gguf_layer_value(const GgufFile *file, GgufKey key, size_t layer) {
    return layer < file->arrays[key].n ? file->arrays[key].values[layer] : file->values[key];
}

void gguf_close(GgufFile *file) {
    if (file->fd >= 0)
        close(file->fd);
    free(file->path);
    free(file->tensors);
    for (size_t key = 0; key < GGUF_N_KEYS; key++)
        free(file->arrays[key].values);
    *file = (GgufFile){.fd = -1};
}
