// Sums 128 bytes a hundred times, before a gate and again after it.
#include "testing.h"

enum { COUNT = 32 };

int main(void) {
    start();
    for (int round = 0; round < 200; round++) {
        int own[COUNT], sums[COUNT];
        for (int index = 0; index < COUNT; index++)
            own[index] = round + index;
        MPI_Allreduce(own, sums, COUNT, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        for (int index = 0; index < COUNT; index++)
            CHECK(sums[index] == ranks * own[index]);
        if (round == 99)
            gate("half");
    }
    MPI_Finalize();
}
