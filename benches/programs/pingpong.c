// pingpong SIZE...: prints the one-way time of each size in microseconds, a line each.
#include "median.h"
#include "testing.h"

enum { BATCHES = 15, WARM_UP = 2, BATCH_BYTES = 32 << 20, MOST_TRIPS = 5000, LEAST_TRIPS = 2 };

static double one_way_seconds(char *outgoing, char *incoming, int size, int trips) {
    MPI_Barrier(MPI_COMM_WORLD);
    double began = MPI_Wtime();
    for (int trip = 0; trip < trips; trip++) {
        if (rank == 0)
            MPI_Send(outgoing, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        MPI_Recv(incoming, size, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank == 1)
            MPI_Send(outgoing, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
    }
    return (MPI_Wtime() - began) / trips / 2;
}

int main(int argc, char **argv) {
    start();
    CHECK(ranks == 2);
    for (int argument = 1; argument < argc; argument++) {
        int size = atoi(argv[argument]), trips = BATCH_BYTES / size;
        trips = trips > MOST_TRIPS ? MOST_TRIPS : trips < LEAST_TRIPS ? LEAST_TRIPS : trips;
        char *outgoing = memset(valloc(size), 1 + rank, size);
        char *incoming = memset(valloc(size), 0, size);
        double times[WARM_UP + BATCHES];
        for (int batch = 0; batch < WARM_UP + BATCHES; batch++)
            times[batch] = one_way_seconds(outgoing, incoming, size, trips);
        for (int index = 0; index < size; index++)
            CHECK(incoming[index] == 2 - rank);
        if (rank == 0)
            printf("%.4f\n", median(times + WARM_UP, BATCHES) * 1e6);
        free(outgoing);
        free(incoming);
    }
    MPI_Finalize();
}
