// ending HOW: after the gate "restore", rank 1 ends the job while the others wait for it.
#include "testing.h"

int main(int argc, char **argv) {
    CHECK(argc == 2);
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
    MPI_Session session;
    if (strcmp(argv[1], "session") == 0)
        MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
#endif
    start();
    gate("restore");
    if (rank == 1) {
        MPI_Comm children;
        printf("last words");
        if (strcmp(argv[1], "abort") == 0)
            MPI_Abort(MPI_COMM_SELF, 7);
        if (strcmp(argv[1], "error") == 0)
            MPI_Send(&rank, 1, MPI_INT, ranks, 0, MPI_COMM_WORLD);
        if (strcmp(argv[1], "spawn") == 0)
            MPI_Comm_spawn("true", MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, MPI_COMM_SELF, &children,
                           MPI_ERRCODES_IGNORE);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
}
