// stage NAME GATES [CODE]: one step of a batch script. Before, between and after its gates, NAME0
// and so on, it rewrites the number in the file `state`, appends to `trail`, and prints a line.
#include "testing.h"

int main(int argc, char **argv) {
    start();
    const char *name = argv[1];
    int gates = atoi(argv[2]);
    FILE *state = rank == 0 ? fopen("state", "r+") : NULL;
    CHECK(state || rank > 0);
    for (int round = 0;; round++) {
        int share = rank == 0 ? round + 1 : 0, sum;
        MPI_Allreduce(&share, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        if (rank == 0) {
            char text[32] = "";
            CHECK(pread(fileno(state), text, sizeof text - 1, 0) > 0);
            long value = atol(text) * 3 + sum;
            int length = sprintf(text, "%ld\n", value);
            CHECK(pwrite(fileno(state), text, length, 0) == length);
            FILE *trail = fopen("trail", "a");
            fprintf(trail, "%s %ld\n", name, value);
            CHECK(fclose(trail) == 0);
            printf("%s %ld\n", name, value);
        }
        if (round == gates)
            break;
        char gate_name[32];
        snprintf(gate_name, sizeof gate_name, "%s%d", name, round);
        gate(gate_name);
    }
    MPI_Finalize();
    return argc > 3 && rank == 0 ? atoi(argv[3]) : 0;
}
