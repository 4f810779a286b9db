// An id that a rank has told to another, or to a helper, still reaches that rank.
#include "state.h"

static atomic_int signals;

static void on_signal(int signal) {
    signals += signal == SIGUSR1;
}

int main(void) {
    start();
    signal(SIGUSR1, on_signal);
    int ids[2], own_id = getpid();
    MPI_Allgather(&own_id, 1, MPI_INT, ids, 1, MPI_INT, MPI_COMM_WORLD);
    be_restored();
    MPI_Barrier(MPI_COMM_WORLD);
    CHECK(kill(ids[1 - rank], SIGUSR1) == 0);
    AWAIT(signals == 1);
    char command[64];
    snprintf(command, sizeof command, "kill -USR1 %d", own_id);
    CHECK(system(command) == 0);
    AWAIT(signals == 2);
    return finish();
}
