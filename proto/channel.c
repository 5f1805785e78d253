#include "proto/channel.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/array.h"
#include "base/clock.h"
#include "base/error.h"
#include "proto/bounds.h"

#define HEADER_BYTES sizeof(uint32_t)
/* One read takes in many Steps, and an idle connection holds little. */
#define READ_BYTES (16 * KIB)
/* The kernel's SCM_MAX_FD. With less room, it would close the surplus in our thread, which can stall. */
#define FDS_PER_READ 253

static bool make_room(ByteQueue *queue, size_t bytes) {
    if (queue->start == queue->end)
        queue->start = queue->end = 0;
    if (queue->start && queue->end + bytes > queue->capacity) {
        memmove(queue->bytes, queue->bytes + queue->start, queue->end - queue->start);
        queue->end -= queue->start;
        queue->start = 0;
    }
    return RESERVE(queue->bytes, queue->capacity, queue->end + bytes);
}

static void close_at_once(Channel *channel, int fd) {
    close(fd);
}

void channel_init(Channel *channel, int fd) {
    *channel = (Channel){.fd = fd, .out_fd = -1, .close_foreign = close_at_once};
}

void channel_deinit(Channel *channel) {
    for (size_t i = 0; i < channel->n_in_fds; i++)
        channel->close_foreign(channel, channel->in_fds[i]);
    if (channel->out_fd >= 0)
        close(channel->out_fd);
    /* The socket's queue may hold more of the peer's descriptors. */
    if (channel->fd >= 0)
        channel->close_foreign(channel, channel->fd);
    free(channel->in.bytes);
    free(channel->out.bytes);
    channel_init(channel, -1);
}

int channel_queue(Channel *channel, const ProtobufCMessage *message) {
    size_t size = protobuf_c_message_get_packed_size(message);
    uint32_t header = htole32((uint32_t)size);
    ByteQueue *out = &channel->out;

    if (size > MAX_MESSAGE_BYTES)
        return fail(EMSGSIZE, "a message of %zu bytes is too large to send", size);
    if (!make_room(out, HEADER_BYTES + size))
        return fail_no_memory();
    memcpy(out->bytes + out->end, &header, HEADER_BYTES);
    protobuf_c_message_pack(message, out->bytes + out->end + HEADER_BYTES);
    out->end += HEADER_BYTES + size;
    return 0;
}

int channel_queue_copy(Channel *channel, const Channel *from) {
    if (!make_room(&channel->out, channel_unsent(from)))
        return fail_no_memory();
    memcpy(channel->out.bytes + channel->out.end, from->out.bytes + from->out.start, channel_unsent(from));
    channel->out.end += channel_unsent(from);
    return 0;
}

int channel_attach(Channel *channel, int fd) {
    if (channel->out_fd >= 0)
        return fail(EBUSY, "the peer has not read the previous descriptor");
    channel->out_fd = fcntl(fd, F_DUPFD_CLOEXEC, 3);
    return channel->out_fd < 0 ? fail_errno("cannot duplicate a descriptor") : 0;
}

static int socket_failure(void) {
    if (errno == EAGAIN || errno == EINTR)
        return -EAGAIN;
    if (errno == EPIPE || errno == ECONNRESET)
        return fail(ECONNRESET, "the connection was closed");
    return fail_errno("the connection failed");
}

int channel_flush(Channel *channel) {
    while (channel_unsent(channel)) {
        _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0};
        struct iovec data = {channel->out.bytes + channel->out.start, channel_unsent(channel)};
        struct msghdr header = {.msg_iov = &data, .msg_iovlen = 1};

        if (channel->out_fd >= 0) {
            header.msg_control = control;
            header.msg_controllen = sizeof(control);
            struct cmsghdr *rights = (struct cmsghdr *)control;
            rights->cmsg_level = SOL_SOCKET;
            rights->cmsg_type = SCM_RIGHTS;
            rights->cmsg_len = CMSG_LEN(sizeof(int));
            memcpy(CMSG_DATA(rights), &channel->out_fd, sizeof(int));
        }

        ssize_t sent = sendmsg(channel->fd, &header, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (sent < 0)
            return socket_failure();
        if (channel->out_fd >= 0)
            close(channel->out_fd);
        channel->out_fd = -1;
        channel->out.start += (size_t)sent;
    }
    return 0;
}

static int keep_fds(Channel *channel, struct msghdr *header) {
    int r = 0;

    if (header->msg_flags & MSG_CTRUNC)
        r = fail(EMFILE, "a descriptor was lost: too many open files");
    for (struct cmsghdr *c = CMSG_FIRSTHDR(header); c; c = CMSG_NXTHDR(header, c)) {
        if (c->cmsg_level != SOL_SOCKET || c->cmsg_type != SCM_RIGHTS)
            continue;
        for (size_t at = 0; CMSG_LEN(at) < c->cmsg_len; at += sizeof(int)) {
            int fd;

            memcpy(&fd, CMSG_DATA(c) + at, sizeof(fd));
            if (channel->n_in_fds < CHANNEL_MAX_FDS) {
                channel->in_fds[channel->n_in_fds++] = fd;
            } else {
                channel->close_foreign(channel, fd);
                r = fail(EPROTO, "descriptors arrived that no message announced");
            }
        }
    }
    return r;
}

int channel_fill(Channel *channel) {
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(FDS_PER_READ * sizeof(int))];
    ByteQueue *in = &channel->in;

    if (!make_room(in, READ_BYTES))
        return fail_no_memory();

    struct iovec data = {in->bytes + in->end, in->capacity - in->end};
    struct msghdr header = {
        .msg_iov = &data, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof(control)};
    ssize_t received = recvmsg(channel->fd, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (received == 0)
        errno = ECONNRESET;
    if (received <= 0)
        return socket_failure();
    in->end += (size_t)received;
    return keep_fds(channel, &header);
}

size_t channel_next_size(const Channel *channel) {
    size_t received = channel->in.end - channel->in.start;
    uint32_t size;

    if (received < HEADER_BYTES)
        return 0;
    memcpy(&size, channel->in.bytes + channel->in.start, HEADER_BYTES);
    return received - HEADER_BYTES < le32toh(size) ? 0 : le32toh(size);
}

int channel_next(Channel *channel, const ProtobufCMessageDescriptor *type, ProtobufCMessage **ret) {
    ByteQueue *in = &channel->in;
    uint32_t size;

    if (in->end - in->start < HEADER_BYTES)
        return 0;
    memcpy(&size, in->bytes + in->start, HEADER_BYTES);
    size = le32toh(size);
    if (size > MAX_MESSAGE_BYTES)
        return fail(EMSGSIZE, "a message of %u bytes is over the limit of %u", size,
                    (unsigned)MAX_MESSAGE_BYTES);
    if (in->end - in->start < HEADER_BYTES + size)
        return 0;

    *ret = protobuf_c_message_unpack(type, NULL, size, in->bytes + in->start + HEADER_BYTES);
    in->start += HEADER_BYTES + size;
    return *ret ? 1 : fail(EPROTO, "a message is malformed");
}

int channel_take_fd(Channel *channel) {
    if (!channel->n_in_fds)
        return fail(EPROTO, "a message came without its descriptor");

    int fd = channel->in_fds[0];
    memmove(channel->in_fds, channel->in_fds + 1, --channel->n_in_fds * sizeof(int));
    return fd;
}

int channel_await(Channel *channel, uint64_t deadline, const ProtobufCMessageDescriptor *type,
                  ProtobufCMessage **ret) {
    for (;;) {
        int sent = channel_flush(channel);
        /* A peer that hung up may have left its reason behind, so a reader goes on to look. */
        if (!ret && sent != -EAGAIN)
            return sent;

        int r = ret ? channel_next(channel, type, ret) : 0;
        if (r != 0)
            return MIN(r, 0);

        uint64_t now = now_ns(), left = deadline - MIN(deadline, now);
        struct pollfd polled = {channel->fd, (short)((ret ? POLLIN : 0) | (sent == -EAGAIN ? POLLOUT : 0)),
                                0};
        r = poll(&polled, 1, (int)(align_up(left, MILLISECOND) / MILLISECOND));
        if (r == 0)
            return fail(ETIMEDOUT, "the daemon does not answer");
        if (r < 0 && errno != EINTR)
            return fail_errno("cannot wait for the daemon");
        if (ret && (polled.revents & ~POLLOUT)) {
            r = channel_fill(channel);
            if (r < 0 && r != -EAGAIN)
                return r;
        }
    }
}
