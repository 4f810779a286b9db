// What the test programs share: checks, and gates at which they wait for the test.
#pragma once

#include <errno.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int rank, ranks;

// Exits with an error, which ends the job. A crash would be rolled back and tried again.
#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: rank %d: failed: %s (errno: %s)\n", __FILE__, __LINE__, rank,  \
                    #condition, strerror(errno));                                                  \
            _exit(3);                                                                              \
        }                                                                                          \
    } while (0)

static inline int exists(const char *path) {
    return access(path, F_OK) == 0;
}

// A path in the directory where the job started, wherever the program has gone since.
static inline const char *site_path(const char *prefix, const char *name) {
    static _Thread_local char path[4096];
    snprintf(path, sizeof path, "%s/work/%s%s", getenv("BELAY_TEST_SITE"), prefix, name);
    return path;
}

// Starts MPI at the given thread level.
static inline void start_threaded(int required) {
    int provided;
    MPI_Init_thread(NULL, NULL, required, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    CHECK(provided >= required);
    CHECK(!exists(site_path("", "no-fresh-start")));
    setvbuf(stdout, NULL, _IOLBF, 0);
}

static inline void start(void) {
    start_threaded(MPI_THREAD_SINGLE);
}

// Tells `Job::wait_at` that this rank has arrived.
static inline void arrive(const char *name) {
    fprintf(stderr, "rank %d waits at gate %s\n", rank, name);
}

static inline int is_open(const char *name) {
    return exists(site_path("gate-", name));
}

// Waits until the test calls `Job::open`.
static inline void gate(const char *name) {
    arrive(name);
    while (!is_open(name))
        usleep(2000);
}

static inline void numbered_gate(int number) {
    char name[16];
    snprintf(name, sizeof name, "%d", number);
    gate(name);
}
