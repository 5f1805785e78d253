#include "client/formats/safetensors.h"

#include <endian.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/array.h"
#include "base/error.h"
#include "base/file.h"
#include "base/replacement.h"
#include "base/text.h"
#include "client/files/descriptor.h"
#include "proto/bounds.h"

/* The format sets about this limit on a header. */
#define LARGEST_JSON (100 * MIB)
#define INDEX "model.safetensors.index.json"
#define ONLY_SHARD "model.safetensors"

ShapeText shape_text(const TensorShape *shape) {
    ShapeText result = {"["};
    size_t length = 1;

    for (size_t i = 0; i < shape->n_dims; i++)
        length += (size_t)sprintf(result.text + length, "%s%" PRIu64, i ? ", " : "", shape->dims[i]);
    result.text[length] = ']';
    return result;
}

/* NULL unless the text is one object. */
static json_object *parse_object(const char *text, size_t size) {
    json_tokener *tokener = json_tokener_new();
    json_object *object = tokener ? json_tokener_parse_ex(tokener, text, (int)size) : NULL;

    if (tokener)
        json_tokener_free(tokener);
    if (json_object_is_type(object, json_type_object))
        return object;
    json_object_put(object);
    return NULL;
}

static bool starts_like_object(char *start) {
    return start[strspn(start, " \t\r\n")] == '{';
}

int json_read_file(const char *path, size_t limit, json_object **ret) {
    char *text = NULL;
    size_t size = 0;
    int fd = file_open_regular(path, &size),
        r = fd < 0 ? fd : fd_read_text(fd, path, limit, starts_like_object, &text);

    if (r == 0 && !(*ret = parse_object(text, strlen(text))))
        r = fail(EBADMSG, "%s is damaged: it is not a JSON object", path);
    if (fd >= 0)
        close(fd);
    free(text);
    return r;
}

static bool read_numbers(json_object *array, uint64_t *numbers, size_t most, size_t *ret_count) {
    if (!json_object_is_type(array, json_type_array) || (*ret_count = json_object_array_length(array)) > most)
        return false;
    for (size_t i = 0; i < *ret_count; i++) {
        json_object *number = json_object_array_get_idx(array, i);

        if (!json_object_is_type(number, json_type_int) || json_object_get_int64(number) < 0)
            return false;
        numbers[i] = (uint64_t)json_object_get_int64(number);
    }
    return true;
}

/* Types are named like F32, BF16 or F8_E4M3. Any other name gives 0. */
static uint64_t type_bits(const char *type) {
    return strcmp(type, "BOOL") == 0 ? 8 : strtoul(type + strcspn(type, "0123456789"), NULL, 10);
}

static int read_tensor(const SafetensorsFile *file, uint64_t data_start, json_object *entry,
                       SafeTensor *tensor) {
    json_object *type = json_object_object_get(entry, "dtype");
    uint64_t offsets[2];
    size_t n_offsets = 0;

    if (!json_object_is_type(type, json_type_string) ||
        !read_numbers(json_object_object_get(entry, "shape"), tensor->shape.dims, MOST_DIMS,
                      &tensor->shape.n_dims) ||
        !read_numbers(json_object_object_get(entry, "data_offsets"), offsets, 2, &n_offsets) ||
        n_offsets != 2 || offsets[0] > offsets[1])
        return fail(EBADMSG, "%s is damaged: %s has no valid dtype, shape or data_offsets", file->path,
                    tensor->name);
    if (offsets[1] > file->size - data_start)
        return fail(EBADMSG, "%s is truncated: %s ends at byte %" PRIu64 " of %zu", file->path, tensor->name,
                    data_start + offsets[1], file->size);
    tensor->type = json_object_get_string(type);
    tensor->offset = data_start + offsets[0];
    tensor->size = offsets[1] - offsets[0];

    uint64_t bits = type_bits(tensor->type);
    bool known = bits, overflows = false;
    for (size_t i = 0; i < tensor->shape.n_dims; i++)
        overflows |= __builtin_mul_overflow(bits, tensor->shape.dims[i], &bits);
    if (known && (overflows || bits / 8 != tensor->size))
        return fail(EBADMSG, "%s is damaged: %s has %" PRIu64 " bytes, which is not the size of %s %s",
                    file->path, tensor->name, tensor->size, tensor->type, shape_text(&tensor->shape).text);
    return 0;
}

static int compare_names(const void *left, const void *right) {
    return strcmp(((const SafeTensor *)left)->name, ((const SafeTensor *)right)->name);
}

static int compare_offsets(const void *left, const void *right) {
    const SafeTensor *a = left, *b = right;

    return a->offset != b->offset ? (a->offset < b->offset ? -1 : 1)
                                  : (a->size > b->size) - (a->size < b->size);
}

/* Parsed JSON takes over a kilobyte for each tensor, and a checkpoint can have a hundred thousand. */
static int copy_strings(SafetensorsFile *file) {
    size_t size = 1;

    for (const SafeTensor *t = file->tensors; t < file->tensors + file->n_tensors; t++)
        size += strlen(t->name) + strlen(t->type) + 2;

    char *next = file->strings = malloc(size);
    if (!next)
        return fail_no_memory();
    for (SafeTensor *t = file->tensors; t < file->tensors + file->n_tensors; t++) {
        char *name = next, *type = stpcpy(name, t->name) + 1;

        next = stpcpy(type, t->type) + 1;
        t->name = name;
        t->type = type;
    }
    return 0;
}

static int read_tensors(SafetensorsFile *file, json_object *header, uint64_t data_start) {
    struct json_object_iterator at = json_object_iter_begin(header), end = json_object_iter_end(header);

    file->tensors = calloc((size_t)json_object_object_length(header) + 1, sizeof(SafeTensor));
    if (!file->tensors)
        return fail_no_memory();
    for (; !json_object_iter_equal(&at, &end); json_object_iter_next(&at)) {
        SafeTensor *tensor = &file->tensors[file->n_tensors];

        tensor->name = json_object_iter_peek_name(&at);
        if (strcmp(tensor->name, "__metadata__") == 0)
            continue;
        if (read_tensor(file, data_start, json_object_iter_peek_value(&at), tensor) < 0)
            return -EBADMSG;
        file->n_tensors++;
    }
    qsort(file->tensors, file->n_tensors, sizeof(SafeTensor), compare_offsets);
    for (const SafeTensor *t = file->tensors; t + 1 < file->tensors + file->n_tensors; t++)
        if (t->offset + t->size > t[1].offset)
            return fail(EBADMSG, "%s is damaged: %s overlaps %s", file->path, t->name, t[1].name);
    qsort(file->tensors, file->n_tensors, sizeof(SafeTensor), compare_names);
    file->metadata = json_object_get(json_object_object_get(header, "__metadata__"));
    return copy_strings(file);
}

static int read_header(SafetensorsFile *file, int fd) {
    const char *path = file->path;
    uint64_t length = 0;
    char first = '{';

    if (pread(fd, &length, sizeof(length), 0) != sizeof(length) ||
        (length = le64toh(length)) > LARGEST_JSON || pread(fd, &first, 1, sizeof(length)) < 0)
        return fail(EBADMSG, "%s is not a safetensors file, or its header's length is damaged", path);
    if (sizeof(length) + length > file->size)
        return fail(EBADMSG, "%s is truncated or damaged: its header runs past the end", path);

    char *text = first == '{' ? malloc(length + 1) : NULL;
    json_object *header = text && pread(fd, text, length, sizeof(length)) == (ssize_t)length
                              ? parse_object(text, length)
                              : NULL;
    int r = header ? read_tensors(file, header, sizeof(length) + length)
                   : fail(EBADMSG, "%s is damaged: its header is not a JSON object", path);

    json_object_put(header);
    free(text);
    return r;
}

int safetensors_open(SafetensorsFile *file, const char *path) {
    *file = (SafetensorsFile){.path = strdup(path)};
    file->fd = file->path ? file_open_regular(path, &file->size) : fail_no_memory();

    int r = file->fd < 0 ? file->fd : read_header(file, file->fd);
    if (r < 0)
        return r;

    void *bytes = mmap(NULL, file->size, PROT_READ, MAP_PRIVATE, file->fd, 0);
    if (bytes == MAP_FAILED)
        return fail_errno("cannot map %s", path);
    file->bytes = bytes;
    return 0;
}

uint64_t safetensors_layout(const SafetensorsFile *file) {
    uint64_t hash = 0;

    for (const SafeTensor *t = file->tensors; t < file->tensors + file->n_tensors; t++) {
        hash = XXH64(t->name, strlen(t->name), hash);
        hash = XXH64(t->type, strlen(t->type), hash);
        hash = XXH64(&t->shape, sizeof(t->shape), hash);
        hash = XXH64(&t->offset, sizeof(t->offset), hash);
    }
    return hash;
}

int safetensors_read_layout(int fd, const char *path, uint64_t *ret) {
    SafetensorsFile file = {.path = strdup(path), .fd = -1, .size = (size_t)MAX(lseek(fd, 0, SEEK_END), 0)};
    int r = file.path ? read_header(&file, fd) : fail_no_memory();

    *ret = safetensors_layout(&file);
    safetensors_close(&file);
    return r;
}

void safetensors_close_descriptor(SafetensorsFile *file) {
    if (file->fd >= 0)
        close(file->fd);
    file->fd = -1;
}

void safetensors_close(SafetensorsFile *file) {
    if (file->bytes)
        munmap((void *)file->bytes, file->size);
    safetensors_close_descriptor(file);
    json_object_put(file->metadata);
    free(file->strings);
    free(file->tensors);
    free(file->path);
}

const SafeTensor *safetensors_find(const SafetensorsFile *file, const char *name) {
    return bsearch(&(SafeTensor){name}, file->tensors, file->n_tensors, sizeof(SafeTensor), compare_names);
}

const char *safetensors_metadata(const SafetensorsFile *file, const char *key) {
    return json_object_get_string(json_object_object_get(file->metadata, key));
}

int safetensors_expect(const SafetensorsFile *file, const char *name, const char *type,
                       const TensorShape *shape, const void **ret) {
    const SafeTensor *tensor = safetensors_find(file, name);

    if (!tensor)
        return fail(ENOENT, "%s has no tensor %s", file->path, name);
    if (strcmp(tensor->type, type) != 0)
        return fail(EINVAL, "%s: %s has the type %s, not %s", file->path, name, tensor->type, type);
    if (memcmp(&tensor->shape, shape, sizeof(*shape)) != 0)
        return fail(EINVAL, "%s: %s has the shape %s, not %s", file->path, name,
                    shape_text(&tensor->shape).text, shape_text(shape).text);
    *ret = file->bytes + tensor->offset;
    return 0;
}

static json_object *json_numbers(const uint64_t *numbers, size_t n) {
    json_object *array = json_object_new_array();

    for (size_t i = 0; array && i < n; i++)
        json_object_array_add(array, json_object_new_uint64(numbers[i]));
    return array;
}

int safetensors_write(const char *path, const SafeTensor *tensor, const void *data) {
    json_object *header = json_object_new_object(), *entry = json_object_new_object();
    size_t length = 0;

    if (!header || !entry)
        return fail_no_memory();
    json_object_object_add(entry, "dtype", json_object_new_string(tensor->type));
    json_object_object_add(entry, "shape", json_numbers(tensor->shape.dims, tensor->shape.n_dims));
    json_object_object_add(entry, "data_offsets", json_numbers((uint64_t[]){0, tensor->size}, 2));
    json_object_object_add(header, tensor->name, entry);

    const char *text = json_object_to_json_string_length(header, JSON_C_TO_STRING_PLAIN, &length);
    uint64_t padded = align_up(length, 8), prefix = htole64(padded);
    struct iovec buffers[] = {{&prefix, sizeof(prefix)},
                              {(char *)text, length},
                              {"       ", padded - length},
                              {(void *)data, tensor->size}};
    int r = text ? file_replace(path, buffers, N_ELEMENTS(buffers)) : fail_no_memory();

    json_object_put(header);
    return r;
}

/* The shard of that name, opened if need be. NULL on failure. */
static const SafetensorsFile *shard_named(SafetensorsShards *shards, const char *name) {
    char path[PATH_MAX];

    snprintf(path, sizeof(path), "%s/%s", shards->folder, name);
    for (size_t i = shards->n_files; i-- > 0;)
        if (strcmp(shards->files[i].path, path) == 0)
            return &shards->files[i];
    if (shards->n_files == MAX_FILES) {
        error_describe("the checkpoint has more than %d files, the most that expertd takes", MAX_FILES);
        return NULL;
    }
    if (descriptors_make_room(shards->n_files + 2) < 0)
        return NULL;
    if (!RESERVE(shards->files, shards->capacity, shards->n_files + 1)) {
        error_describe("out of memory");
        return NULL;
    }

    SafetensorsFile *file = &shards->files[shards->n_files++];
    return safetensors_open(file, path) < 0 ? NULL : file;
}

static int follow_index(SafetensorsShards *shards, json_object *map, const char *path) {
    if (!json_object_is_type(map, json_type_object))
        return fail(EBADMSG, "%s has no weight_map", path);

    struct json_object_iterator at = json_object_iter_begin(map), end = json_object_iter_end(map);
    for (; !json_object_iter_equal(&at, &end); json_object_iter_next(&at)) {
        const char *tensor = json_object_iter_peek_name(&at),
                   *name = json_object_get_string(json_object_iter_peek_value(&at));

        if (!name || strchr(name, '/'))
            return fail(EBADMSG, "%s: the shard of %s is not a file's name", path, tensor);

        const SafetensorsFile *shard = shard_named(shards, name);
        if (!shard)
            return fail(EBADMSG, "the shard of %s is unusable: %s", tensor, error_text());
        if (!safetensors_find(shard, tensor))
            return fail(EBADMSG, "%s has no tensor %s, though the index says so", shard->path, tensor);
    }
    return 0;
}

int safetensors_open_shards(SafetensorsShards *shards, const char *path) {
    char entry[PATH_MAX];
    struct stat status;
    json_object *index = NULL;
    bool is_folder = stat(path, &status) == 0 && S_ISDIR(status.st_mode);
    const char *name = is_folder ? INDEX : path_last_component(path);

    *shards = (SafetensorsShards){.folder = is_folder     ? strdup(path)
                                            : name > path ? strndup(path, (size_t)(name - path - 1))
                                                          : strdup(".")};
    if (!shards->folder)
        return fail_no_memory();
    snprintf(entry, sizeof(entry), "%s/%s", shards->folder, name);
    if (is_folder && access(entry, F_OK) < 0) {
        snprintf(entry, sizeof(entry), "%s/%s", shards->folder, name = ONLY_SHARD);
        if (access(entry, F_OK) < 0)
            return fail(ENOENT, "%s is a directory with no " INDEX " or " ONLY_SHARD, path);
    }
    if (!text_ends_with(name, ".json"))
        return shard_named(shards, name) ? 0 : -EBADMSG;

    int r = json_read_file(entry, LARGEST_JSON, &index);
    if (r == 0)
        r = follow_index(shards, json_object_object_get(index, "weight_map"), entry);
    json_object_put(index);
    return r;
}

void safetensors_close_shards(SafetensorsShards *shards) {
    for (size_t i = 0; i < shards->n_files; i++)
        safetensors_close(&shards->files[i]);
    free(shards->files);
    free(shards->folder);
}
