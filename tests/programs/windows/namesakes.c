// Two nodes of two ranks each make a segment of one name, as Open MPI 4's osc/rdma does on hosts
// that have one name.
#include "testing.h"

#include <fcntl.h>

static const char NAME[] = "/dev/shm/osc_rdma.namesakes";

int main(void) {
    start();
    gate("moved");
    int leader = rank - rank % 2, found = -1;
    if (rank == leader) {
        int file = open(NAME, O_CREAT | O_RDWR, 0600);
        CHECK(write(file, &rank, sizeof rank) == sizeof rank);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    CHECK(read(open(NAME, O_RDONLY), &found, sizeof found) == sizeof found && found == leader);
    MPI_Barrier(MPI_COMM_WORLD);
    CHECK(rank != leader || unlink(NAME) == 0);
    if (rank == 0)
        puts("apart");
    MPI_Finalize();
}
