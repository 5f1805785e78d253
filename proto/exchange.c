#include "proto/exchange.h"

#include <errno.h>

#include "base/error.h"
#include "proto/address.h"
#include "proto/bounds.h"

int exchange_begin(Channel *channel, const char *socket_path, PeerRole role) {
    Wire__Hello hello = WIRE__HELLO__INIT;
    int fd = address_connect(socket_path);

    channel_init(channel, MAX(fd, -1));
    if (fd < 0)
        return fd;
    hello.version = PROTOCOL_VERSION;
    hello.program = program_invocation_short_name;
    hello.observer = role == ROLE_OBSERVER;
    hello.passive = role == ROLE_PASSIVE;
    return channel_queue(channel, &TO_DAEMON(HELLO, hello, &hello)->base);
}

int exchange_check_version(const Wire__Welcome *welcome) {
    if (welcome->version == PROTOCOL_VERSION)
        return 0;
    return fail(EPROTONOSUPPORT, "the daemon is of an older release, so restart it (%s)",
                welcome->automatic ? "`expertctl stop` ends it" : "`sudo systemctl restart expertd`");
}

int exchange_failure(uint32_t code, const char *cause) {
    int error = code > 0 && code < 4096 ? (int)code : EPROTO;

    return fail(error, "%s", cause);
}

int exchange_receive(Channel *channel, uint64_t deadline, Wire__ToClient__BodyCase kind,
                     Wire__ToClient **ret) {
    ProtobufCMessage *received = NULL;
    int r = channel_await(channel, deadline, &wire__to_client__descriptor, &received);

    if (r < 0)
        return r;

    Wire__ToClient *answer = (Wire__ToClient *)received;
    if (answer->body_case == kind) {
        *ret = answer;
        return 0;
    }
    if (answer->body_case == WIRE__TO_CLIENT__BODY_REFUSAL)
        r = exchange_failure(answer->refusal->code, answer->refusal->cause);
    else
        r = fail(EPROTO, "the daemon's answer does not fit the question");
    wire__to_client__free_unpacked(answer, NULL);
    return r;
}
