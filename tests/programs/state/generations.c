// generations COUNT: restored at each of COUNT gates, gaining neither mappings nor descriptors.
#include "state.h"

#include <glob.h>

static atomic_long beats;

static void *beat(void *unused) {
    for (;; usleep(1000))
        beats++;
    return unused;
}

static size_t count_resources(void) {
    glob_t descriptors;
    CHECK(glob("/proc/self/fd/*", 0, NULL, &descriptors) == 0);
    size_t count = descriptors.gl_pathc;
    globfree(&descriptors);
    FILE *maps = fopen("/proc/self/maps", "r");
    for (int letter; (letter = getc(maps)) != EOF;)
        count += letter == '\n';
    fclose(maps);
    return count;
}

int main(int argc, char **argv) {
    start_threaded(MPI_THREAD_FUNNELED);
    CHECK(argc == 2);
    int generations = atoi(argv[1]);
    spawn(beat, NULL);
    size_t early = 0;
    for (int generation = 0; generation < generations; generation++) {
        numbered_gate(generation);
        int sum;
        MPI_Allreduce(&generation, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        CHECK(sum == generation * ranks && seconds(CLOCK_MONOTONIC) > 0);
        long before = beats;
        AWAIT(beats > before);
        if (generation == 1)
            early = count_resources();
    }
    CHECK(count_resources() < early + generations / 2);
    return finish();
}
