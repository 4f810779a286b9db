// Each program here sets up one kind of state, waits to be killed and restored, and checks it.
#pragma once

#include "testing.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>

enum { PAGE = 4096, MIB = 1 << 20 };

// When this returns, the process is a restored one.
static inline void be_restored(void) {
    gate("restore");
}

// The same, for a program that keeps working meanwhile.
#define UNTIL_RESTORED for (arrive("restore"); !is_open("restore");)

static inline int finish(void) {
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0)
        puts("intact");
    return MPI_Finalize();
}

// A file name that no other rank uses.
static inline const char *own(const char *name) {
    static char path[256];
    snprintf(path, sizeof path, "%s.%d", name, rank);
    return path;
}

static inline int create_file(const char *name, const char *contents) {
    int file = open(own(name), O_RDWR | O_CREAT | O_EXCL, 0600);
    CHECK(write(file, contents, strlen(contents)) == (ssize_t)strlen(contents));
    return file;
}

// Whether one read gives exactly this text.
static inline int reads(int descriptor, const char *text) {
    char buffer[256] = {0};
    return read(descriptor, buffer, sizeof buffer - 1) >= 0 && strcmp(buffer, text) == 0;
}

static inline char *map(size_t bytes, int protection, int flags, int file) {
    char *memory = mmap(NULL, bytes, protection, flags | (file < 0 ? MAP_ANONYMOUS : 0), file, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static inline double seconds(clockid_t clock) {
    struct timespec now;
    CHECK(clock_gettime(clock, &now) == 0);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static inline pthread_t spawn(void *(*body)(void *), void *argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, body, argument) == 0);
    return thread;
}

static inline void *join(pthread_t thread) {
    void *result;
    CHECK(pthread_join(thread, &result) == 0);
    return result;
}

// Waits for another thread or a signal handler to make the condition true.
#define AWAIT(condition)                                                                           \
    while (!(condition))                                                                           \
    usleep(1000)

static inline sigset_t only(int signal) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, signal);
    return set;
}
