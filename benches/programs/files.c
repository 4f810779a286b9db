// Rank 0 prints the microseconds that each kind of change to a file takes.
// The files `log` and `grid` exist already.
#include "testing.h"

#include <fcntl.h>

enum { MEBIBYTE = 1 << 20, GRID_MEBIBYTES = 32 };

static char data[MEBIBYTE];
static int log_file, grid;

static void append_line(int number) {
    (void)number;
    CHECK(write(log_file, data, 100) == 100);
}

static void append_block(int number) {
    (void)number;
    CHECK(write(log_file, data, 64 << 10) == 64 << 10);
}

static void reopen(int number) {
    (void)number;
    int file = open("log", O_WRONLY | O_CREAT | O_APPEND, 0600);
    CHECK(write(file, data, 100) == 100 && !close(file));
}

static void create(int number) {
    char name[32];
    snprintf(name, sizeof name, "new-%d", number);
    CHECK(!close(creat(name, 0600)));
}

static void rewrite(int number) {
    CHECK(pwrite(grid, data, MEBIBYTE, number * MEBIBYTE) == MEBIBYTE);
}

static void measure(void (*change)(int), int count) {
    double began = MPI_Wtime();
    for (int number = 0; number < count; number++)
        change(number);
    printf("%f\n", (MPI_Wtime() - began) * 1e6 / count);
}

int main(void) {
    start();
    if (rank == 0) {
        log_file = open("log", O_WRONLY | O_APPEND);
        grid = open("grid", O_WRONLY);
        append_line(0);
        measure(append_line, 50000);
        measure(append_block, 500);
        measure(reopen, 5000);
        measure(create, 100);
        measure(rewrite, GRID_MEBIBYTES);
        measure(rewrite, GRID_MEBIBYTES);
    }
    MPI_Finalize();
}
