#pragma once

#include "client/lib/connection.h"
#include "client/lib/request.h"

#define N_COUNTERS (EXPERTD_PREFILL_OPS + 1)

struct expertd_model {
    expertd_client *client;
    LIST_ENTRY(expertd_model) in_list;
    expertd_catalog *catalog;
    Registration registration;
    unsigned refused_on; /* the serial of the connection on which the daemon refused it */
};

struct expertd_client {
    Connection connection;
    bool optional;
    LIST_HEAD(, expertd_model) models;
    ActiveRequest request;

    uint64_t counters[N_COUNTERS], reported[N_COUNTERS];

    void (*notice_handler)(const char *text, void *userdata);
    void *notice_userdata;
    bool warned;
};

/* Reconnects and registers as needed. Whether the daemon can be asked for the model's slices now. */
bool model_prepare(expertd_model *model);

/* Says why slices are being read privately, unless it has been said. */
void client_warn(expertd_client *client, const char *cause);
