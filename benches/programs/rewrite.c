// rewrite MIB passes|gaps: rewrites MIB mebibytes of incompressible memory for ever.
//   passes: prints the time of day at the end of each pass over the memory.
//   gaps:   after each interruption, appends the time of day to the file "awake-RANK".
// With -DRANK=N it uses no MPI, for a checkpointer that cannot image one.
#include "testing.h"

#include <stdint.h>
#include <time.h>

enum { WORDS_A_MIB = (1 << 20) / sizeof(uint64_t) };
static const double SHORTEST_GAP_S = 0.05;

static double time_of_day(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static uint64_t noise(uint64_t position) {
    uint64_t word = (position + 1) * 0x9e3779b97f4a7c15u;
    word = (word ^ word >> 31) * 0xd6e8feb86659fd93u;
    return word ^ word >> 29;
}

// A rank computes again only once it has also heard from the others.
static void note_gap(void) {
    static double last;
#ifndef RANK
    MPI_Barrier(MPI_COMM_WORLD);
#endif
    double now = time_of_day();
    if (now - last > SHORTEST_GAP_S) {
        char name[32];
        snprintf(name, sizeof name, "awake-%d", rank);
        FILE *file = fopen(name, "a");
        CHECK(file && fprintf(file, "%.6f\n", now) > 0 && fclose(file) == 0);
    }
    last = now;
}

int main(int argc, char **argv) {
#ifdef RANK
    rank = RANK;
#else
    start();
#endif
    CHECK(argc == 3);
    size_t words = atol(argv[1]) * WORDS_A_MIB;
    int gaps = strcmp(argv[2], "gaps") == 0;
    uint64_t *memory = malloc(words * sizeof *memory);
    CHECK(memory);
    for (size_t index = 0; index < words; index++)
        memory[index] = noise(index);

    for (uint64_t pass = 1;; pass++) {
        for (size_t first = 0; first < words; first += WORDS_A_MIB) {
            for (size_t index = 0; index < WORDS_A_MIB; index++)
                memory[first + index]++;
            CHECK(memory[first] == noise(first) + pass);
            if (gaps)
                note_gap();
        }
        if (!gaps) {
            printf("%.6f\n", time_of_day());
            fflush(stdout);
        }
    }
}
