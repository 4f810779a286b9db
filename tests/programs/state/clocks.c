// No clock runs backwards or leaps ahead, though a new process has used no processor time.
#include "state.h"

#include <sys/resource.h>
#include <sys/times.h>

#define STEADY(reading)                                                                            \
    do {                                                                                           \
        static double last;                                                                        \
        double now = (reading);                                                                    \
        CHECK(now >= last && #reading);                                                            \
        last = now;                                                                                \
    } while (0)

static double used_seconds(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_utime.tv_sec + usage.ru_utime.tv_usec * 1e-6;
}

static double used_ticks(void) {
    struct tms usage;
    times(&usage);
    return usage.tms_utime;
}

static void read_clocks(void) {
    STEADY(seconds(CLOCK_MONOTONIC));
    STEADY(seconds(CLOCK_MONOTONIC_RAW));
    STEADY(seconds(CLOCK_BOOTTIME));
    STEADY(seconds(CLOCK_PROCESS_CPUTIME_ID));
    STEADY(seconds(CLOCK_THREAD_CPUTIME_ID));
    STEADY(clock());
    STEADY(used_seconds());
    STEADY(used_ticks());
    STEADY(MPI_Wtime());
}

int main(void) {
    start();
    while (used_seconds() < 0.3)
        for (volatile int spin = 0; spin < 100000; spin++) {
        }
    double began = MPI_Wtime();
    UNTIL_RESTORED {
        read_clocks();
        usleep(1000);
    }
    read_clocks();
    CHECK(MPI_Wtime() - began < 24 * 3600);
    // An absolute deadline must mean the same to the kernel as to the program.
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    CHECK(clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &now, NULL) == 0);
    return finish();
}
