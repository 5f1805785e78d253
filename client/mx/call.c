#include "client/mx/call.h"

#include <errno.h>

#include "base/error.h"

int call_check(const expertd_mx_call *call, size_t hidden, size_t workspace_needed) {
    if (call->n_tokens > MOST_TOKENS)
        return fail(E2BIG, "a call may have at most %zu tokens", MOST_TOKENS);
    if (call->n_tokens && (!call->input || !call->output || !call->workspace))
        return fail(EINVAL, "the call's %s is NULL",
                    !call->input    ? "input"
                    : !call->output ? "output"
                                    : "workspace");
    if (call->row_bytes && call->row_bytes < expertd_mx_row_bytes(hidden))
        return fail(EINVAL, "the input's rows have %zu bytes, but H = %zu needs %zu", call->row_bytes, hidden,
                    expertd_mx_row_bytes(hidden));
    if ((unsigned)call->activation > EXPERTD_MX_RELU)
        return fail(EINVAL, "there is no activation %d", (int)call->activation);
    if ((unsigned)call->output_type > EXPERTD_MX_F32 || (unsigned)call->routed_type > EXPERTD_MX_F32)
        return fail(EINVAL, "the type of the output or of the routed output is unknown");
    if (call->n_tokens && call->workspace_bytes < workspace_needed)
        return fail(ENOBUFS, "the workspace has %zu bytes, but needs %zu", call->workspace_bytes,
                    workspace_needed);
    return 0;
}

Input call_input(const expertd_mx_call *call, size_t hidden) {
    return (Input){call->input, call->row_bytes ? call->row_bytes : expertd_mx_row_bytes(hidden), hidden};
}

Output call_output(const expertd_mx_call *call, size_t hidden) {
    return (Output){call->output, call->output_type, call->routed, call->routed_type, hidden};
}
