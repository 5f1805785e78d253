/* A device that holds model files, and the thread that reads from it.
 *
 * io_uring runs some reads inside io_uring_submit(), as on FUSE, and any file system may stall there. So each
 * device has a thread and a ring of its own, and the event loop only hands reads over. Where io_uring is
 * denied or O_DIRECT is refused, the workers call pread() instead.
 *
 * While the event loop is waiting, a device's thread ends its own reads, in the loop's place. That saves
 * waking the loop between a read's end and the client's hearing of it. */
#pragma once

#include "daemon/io/meter.h"
#include "daemon/io/model_file.h"
#include "daemon/io/workers.h"

typedef struct RingThread RingThread;

typedef struct Device {
    LIST_ENTRY(Device) link;
    uint64_t number; /* as in st_dev */
    size_t n_refs;
    uint64_t opened_at;
    Meter meter;
    RingThread *thread; /* NULL until the first read */
    JobList unsent;

    /* These steer reads between a file and its mirrors. */
    uint64_t asked_at, probe_at; /* its last read for a client, and when it is next owed one */
    unsigned n_overdue;          /* reads that nobody waits for any more */
    uint64_t overdue_since;
    bool is_being_compared;
} Device;

typedef LIST_HEAD(, Device) DeviceList;

typedef struct DeviceRead DeviceRead;
struct DeviceRead {
    FileRead file_read;
    void (*ended)(DeviceRead *read); /* on the event loop, or in its place */

    bool by_worker;            /* rather than by io_uring */
    uint64_t read_ns, disk_ns; /* its latency, and its share of the device's busy time */

    Device *device;
    MeterMark mark;
    Job job;
};

/* How a device's thread borrows what the event loop owns. */
typedef struct {
    bool (*try_borrow)(void *userdata); /* It never blocks. */
    void (*give_back)(void *userdata);
    void *userdata;
} LoopLoan;

/* Finds out whether io_uring can be used, and logs it if not. */
void devices_init(LoopLoan loan);
bool devices_have_io_uring(void);
const DeviceList *devices_in_use(void);

/* NULL when out of memory. */
Device *device_ref(uint64_t number);
/* The last reference must outlive the device's reads. */
void device_unref(Device *device);

/* The caller sets `file_read` and `ended`. The read may wait for devices_submit(). */
void device_start(Device *device, DeviceRead *read, uint64_t now);
void devices_submit(void);
