/* Safetensors files, alone or as the shards of a folder. Nothing in them is trusted. */
#pragma once

#include <json-c/json.h>
#include <stdint.h>

#define MOST_DIMS 8

typedef struct {
    size_t n_dims;
    uint64_t dims[MOST_DIMS];
} TensorShape;

typedef struct {
    char text[24 * MOST_DIMS];
} ShapeText;

/* Formats a shape like "[2, 3]". */
ShapeText shape_text(const TensorShape *shape);

typedef struct {
    const char *name, *type;
    TensorShape shape;
    uint64_t offset, size; /* in the file */
} SafeTensor;

typedef struct {
    char *path;
    int fd;
    const uint8_t *bytes; /* the whole file, mapped but not read */
    size_t size;
    json_object *metadata;
    char *strings;       /* the tensors' names and types */
    SafeTensor *tensors; /* by name */
    size_t n_tensors;
} SafetensorsFile;

/* safetensors_close() is needed after a failure too. */
int safetensors_open(SafetensorsFile *file, const char *path);
void safetensors_close(SafetensorsFile *file);
/* The mapping stays. A library does this early, since its host may later close the descriptor. */
void safetensors_close_descriptor(SafetensorsFile *file);

/* A hash of each tensor's name, type, shape and place. The second is an expertd_layout_reader. */
uint64_t safetensors_layout(const SafetensorsFile *file);
int safetensors_read_layout(int fd, const char *path, uint64_t *ret);

/* These two give NULL for what is not there. */
const SafeTensor *safetensors_find(const SafetensorsFile *file, const char *name);
const char *safetensors_metadata(const SafetensorsFile *file, const char *key);
/* The data of a tensor that must have this type and shape. */
int safetensors_expect(const SafetensorsFile *file, const char *name, const char *type,
                       const TensorShape *shape, const void **ret);

/* Replaces `path` with a file of one tensor. */
int safetensors_write(const char *path, const SafeTensor *tensor, const void *data);

typedef struct {
    char *folder;
    SafetensorsFile *files;
    size_t n_files, capacity;
} SafetensorsShards;

/* `path` is a folder, an index, or one file. safetensors_close_shards() is needed after a failure too. */
int safetensors_open_shards(SafetensorsShards *shards, const char *path);
void safetensors_close_shards(SafetensorsShards *shards);

/* Reads a whole JSON file. The caller frees the result with json_object_put(). */
int json_read_file(const char *path, size_t limit, json_object **ret);
