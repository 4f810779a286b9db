// asleep: starts MPI and then does nothing, so that all that its node does is Belay's.
#include "testing.h"

int main(void) {
    start();
    MPI_Barrier(MPI_COMM_WORLD);
    for (;;)
        pause();
}
