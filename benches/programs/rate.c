// rate SIZE...: prints the time of one message in a stream, in microseconds, a line for each size.
// As in osu_mbw_mr, rank 0 sends a window of messages and then waits for rank 1's answer.
#include "median.h"
#include "testing.h"

enum { WINDOW = 64, BATCHES = 15, WARM_UP = 2, BATCH_BYTES = 64 << 20, MOST_WINDOWS = 100 };

static double message_seconds(char *buffer, int size, int windows) {
    MPI_Request requests[WINDOW];
    MPI_Status statuses[WINDOW];
    MPI_Barrier(MPI_COMM_WORLD);
    double began = MPI_Wtime();
    for (int window = 0; window < windows; window++) {
        for (int index = 0; index < WINDOW; index++) {
            char *message = buffer + (size_t)index * size;
            if (rank == 0)
                MPI_Isend(message, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[index]);
            else
                MPI_Irecv(message, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &requests[index]);
        }
        MPI_Waitall(WINDOW, requests, statuses);
        if (rank == 0)
            MPI_Recv(NULL, 0, MPI_BYTE, 1, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        else
            MPI_Send(NULL, 0, MPI_BYTE, 0, 1, MPI_COMM_WORLD);
    }
    return (MPI_Wtime() - began) / windows / WINDOW;
}

int main(int argc, char **argv) {
    start();
    CHECK(ranks == 2);
    for (int argument = 1; argument < argc; argument++) {
        int size = atoi(argv[argument]), bytes = size * WINDOW, windows = 1 + BATCH_BYTES / bytes;
        char *buffer = memset(valloc(bytes), rank == 0, bytes);
        double times[WARM_UP + BATCHES];
        for (int batch = 0; batch < WARM_UP + BATCHES; batch++)
            times[batch] =
                message_seconds(buffer, size, windows < MOST_WINDOWS ? windows : MOST_WINDOWS);
        for (int index = 0; index < bytes; index++)
            CHECK(buffer[index] == 1);
        if (rank == 0)
            printf("%.4f\n", median(times + WARM_UP, BATCHES) * 1e6);
        free(buffer);
    }
    MPI_Finalize();
}
