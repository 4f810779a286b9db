// Checks that MPI_Wtime is the monotonic clock, before and after the gate "restore".
#include "testing.h"

#include <time.h>

static double monotonic(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void check_between_two_readings(double (*timer)(void)) {
    double before = monotonic(), time = timer(), after = monotonic();
    CHECK(before - 1e-6 <= time && time <= after + 1e-6);
}

int main(void) {
    start();
    check_between_two_readings(MPI_Wtime);
    gate("restore");
    check_between_two_readings(MPI_Wtime);
    check_between_two_readings(PMPI_Wtime);
    MPI_Finalize();
}
