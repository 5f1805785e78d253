/* Framing on a Unix stream socket: each message is a 32-bit little-endian length, then protobuf bytes.
 * A descriptor travels with the bytes of the message that announces it, or earlier.
 *
 * Nothing here blocks except channel_await(). Messages are queued without a system call. */
#pragma once

#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>
#include <stdint.h>

#define CHANNEL_MAX_FDS 4

typedef struct {
    uint8_t *bytes;
    size_t start, end, capacity;
} ByteQueue;

typedef struct Channel Channel;
struct Channel {
    int fd;
    ByteQueue in, out;
    int in_fds[CHANNEL_MAX_FDS]; /* received and not yet taken, oldest first */
    size_t n_in_fds;
    int out_fd; /* goes with the next bytes sent; -1 if none */
    /* This closes descriptors that came from the peer, which can stall. */
    void (*close_foreign)(Channel *channel, int fd);
};

/* The channel owns `fd`. */
void channel_init(Channel *channel, int fd);
void channel_deinit(Channel *channel);

int channel_queue(Channel *channel, const ProtobufCMessage *message);
/* Queues a copy of what `from` has queued, so that a message can be packed once or on another thread. */
int channel_queue_copy(Channel *channel, const Channel *from);
/* Sends a duplicate of `fd` with the next bytes. -EBUSY while the previous one has not left. */
int channel_attach(Channel *channel, int fd);
/* 0 when everything has left, -EAGAIN when the socket is full. */
int channel_flush(Channel *channel);

static inline size_t channel_unsent(const Channel *channel) {
    return channel->out.end - channel->out.start;
}

/* One read from the socket. -EAGAIN if it was empty, -ECONNRESET if the peer hung up. */
int channel_fill(Channel *channel);
/* The length of the next message, or 0 if it is not complete. */
size_t channel_next_size(const Channel *channel);
/* 1 and a message for protobuf_c_message_free_unpacked(), or 0 if none is complete. */
int channel_next(Channel *channel, const ProtobufCMessageDescriptor *type, ProtobufCMessage **ret);
/* The oldest descriptor received, now the caller's. */
int channel_take_fd(Channel *channel);

/* Sends what is queued and, unless `ret` is NULL, receives a message. -ETIMEDOUT at `deadline` (now_ns()). */
int channel_await(Channel *channel, uint64_t deadline, const ProtobufCMessageDescriptor *type,
                  ProtobufCMessage **ret);
