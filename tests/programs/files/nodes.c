// Ranks share files in `out`, and each keeps some in a directory that may be its node's own.
// Usage: nodes LOCAL [NAME], where NAME gives all ranks' local files the same names.
#include "testing.h"

#include <fcntl.h>
#include <sys/stat.h>

enum { STAGES = 4, CELLS = 1000 };

static const char *named(char *path, const char *format, int first, int second) {
    sprintf(path, format, first, second);
    return path;
}

static void append(const char *path, int stage) {
    FILE *file = fopen(path, "a");
    CHECK(file && fprintf(file, "rank %d, stage %d\n", rank, stage) > 0 && fclose(file) == 0);
}

// Adds to a neighbour's cells, so that a stage that takes effect twice shows.
static void add_to_grid(int stage) {
    MPI_File grid;
    int cells[CELLS] = {0};
    MPI_Offset offset = (rank + stage) % ranks * sizeof cells;
    CHECK(!MPI_File_open(MPI_COMM_WORLD, "out/grid", MPI_MODE_RDWR | MPI_MODE_CREATE, MPI_INFO_NULL,
                         &grid));
    if (stage > 0)
        CHECK(!MPI_File_read_at(grid, offset, cells, CELLS, MPI_INT, MPI_STATUS_IGNORE));
    for (int cell = 0; cell < CELLS; cell++)
        cells[cell] += rank + cell;
    CHECK(!MPI_File_write_at_all(grid, offset, cells, CELLS, MPI_INT, MPI_STATUS_IGNORE));
    CHECK(!MPI_File_close(&grid));
}

// One rank makes a file, the next appends to it and renames it, and a third deletes it later.
static void pass_on(int stage) {
    char from[64], to[64];
    int file = open(named(from, "out/new-%d", rank, 0), O_WRONLY | O_CREAT | O_EXCL, 0644);
    CHECK(file >= 0 && close(file) == 0);
    MPI_Barrier(MPI_COMM_WORLD);
    append(named(from, "out/new-%d", (rank + 1) % ranks, 0), stage);
    CHECK(rename(from, named(to, "out/done-%d-%d", rank, stage)) == 0);
    if (stage > 0)
        CHECK(unlink(named(from, "out/done-%d-%d", (rank + 2) % ranks, stage - 1)) == 0);
}

int main(int count, char **arguments) {
    start();
    char own[256], held[300], closed[300], command[1000];
    if (count > 2)
        snprintf(own, sizeof own, "%s/%s", arguments[1], arguments[2]);
    else
        snprintf(own, sizeof own, "%s/rank-%d", arguments[1], rank);
    sprintf(held, "%s/held", own);
    sprintf(closed, "%s/closed", own);
    mkdir("out", 0755);
    CHECK(mkdir(own, 0750) == 0);
    int log = open("out/log", O_WRONLY | O_CREAT | O_APPEND, 0644);
    int local = open(held, O_WRONLY | O_CREAT | O_APPEND, 0640);
    CHECK(log >= 0 && local >= 0);

    for (int stage = 0; stage < STAGES; stage++) {
        for (int turn = 0; turn < ranks; turn++) {
            if (turn == rank)
                CHECK(dprintf(log, "rank %d, stage %d\n", rank, stage) > 0);
            MPI_Barrier(MPI_COMM_WORLD);
        }
        add_to_grid(stage);
        pass_on(stage);
        CHECK(dprintf(local, "stage %d\n", stage) > 0);
        append(closed, stage);
        MPI_Barrier(MPI_COMM_WORLD);
        numbered_gate(stage);
    }
    MPI_Finalize();
    sprintf(command, "cp -rp %s out/local-%d", own, rank);
    CHECK(system(command) == 0);
}
