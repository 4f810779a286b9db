// Changes files in every usual way at each of five stages, with a gate after each.
// Later stages read what earlier ones wrote, so a file that is not rolled back shows.
#include "testing.h"

#include <fcntl.h>
#include <sys/stat.h>

enum { STAGES = 5 };

static const char *name(const char *stem, int number) {
    static char paths[2][64];
    static int turn;
    char *path = paths[turn ^= 1];
    snprintf(path, sizeof *paths, "out/%s-%d-%d", stem, rank, number);
    return path;
}

static void put(const char *path, const char *mode, long value) {
    FILE *file = fopen(path, mode);
    CHECK(file && fprintf(file, "%ld\n", value) > 0 && !fclose(file));
}

static long get(const char *path) {
    long value;
    FILE *file = fopen(path, "r");
    CHECK(file && fscanf(file, "%ld", &value) == 1 && !fclose(file));
    return value;
}

int main(void) {
    start();
    CHECK(!mkdir("out", 0700) || errno == EEXIST);
    FILE *log = fopen(name("log", 0), "w");
    int shared_log = open("out/shared-log", O_WRONLY | O_CREAT | O_APPEND, 0600);
    MPI_File grid;
    int mode = MPI_MODE_CREATE | MPI_MODE_RDWR;
    CHECK(!MPI_File_open(MPI_COMM_WORLD, "out/grid", mode, MPI_INFO_NULL, &grid));
    long cell = 0;
    MPI_Offset place = rank * sizeof cell;
    CHECK(!MPI_File_write_at(grid, place, &cell, 1, MPI_LONG, MPI_STATUS_IGNORE));
    put(name("truncated", 0), "w", 1);
    put(name("replaced", 0), "w", 1);
    put(name("dump", -1), "w", 1);

    for (int stage = 0; stage < STAGES; stage++) {
        // Some of it stays in the stream's buffer.
        for (int line = 0; line < 1000; line++)
            fprintf(log, "stage %d, line %d\n", stage, line);
        put(name("reopened", 0), "a", stage);
        put(name("truncated", 0), "w", 3 * get(name("truncated", 0)));
        put(name("temporary", 0), "wx", 5 * get(name("replaced", 0)));
        CHECK(!rename(name("temporary", 0), name("replaced", 0)));
        put(name("dump", stage), "wx", 7 * get(name("dump", stage - 1)));
        CHECK(!unlink(name("dump", stage - 1)) && !mkdir(name("directory", stage), 0700));

        CHECK(!MPI_File_read_at(grid, place, &cell, 1, MPI_LONG, MPI_STATUS_IGNORE));
        cell = 10 * cell + stage + rank;
        CHECK(!MPI_File_write_at(grid, place, &cell, 1, MPI_LONG, MPI_STATUS_IGNORE));
        for (int turn = 0; turn < ranks; turn++) {
            if (turn == rank)
                CHECK(dprintf(shared_log, "stage %d, rank %d\n", stage, rank) > 0);
            MPI_Barrier(MPI_COMM_WORLD);
        }
        printf("stage %d\n", stage);
        numbered_gate(stage);
    }
    CHECK(!fclose(log) && !MPI_File_close(&grid));
    MPI_Finalize();
}
