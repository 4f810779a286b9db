// Shares memory between two ranks as Open MPI does, with gates where a checkpoint seldom falls.
#include "testing.h"

#include <fcntl.h>
#include <sys/mman.h>

static const char NAME[] = "/dev/shm/osc_sm.halfway";

static int *map(int file) {
    int *memory = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    CHECK(memory != MAP_FAILED && close(file) == 0);
    return memory;
}

int main(void) {
    start();
    int file = -1, value = 41;
    if (rank == 0) {
        file = open(NAME, O_CREAT | O_RDWR, 0600);
        CHECK(write(file, &value, sizeof value) == sizeof value && !exists(NAME));
    }
    gate("named");
    if (rank == 1) {
        CHECK(open(NAME, O_CREAT | O_EXCL | O_RDWR, 0600) < 0 && errno == EEXIST);
        file = open(NAME, O_RDWR);
        CHECK(unlink(NAME) == 0 && open(NAME, O_RDWR) < 0 && errno == ENOENT);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    int *memory = map(file);
    if (rank == 0)
        ++*memory;
    MPI_Finalize();
    if (rank == 1) {
        gate("outlived");
        printf("%d\n", *memory);
    }
}
