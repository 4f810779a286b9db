// large_memory MIB: rank 0 keeps rewriting one mapping of that size, so a torn copy shows.
#include "state.h"

int main(int argc, char **argv) {
    start();
    CHECK(argc == 2);
    size_t words = (rank == 0 ? atol(argv[1]) : 1) * MIB / sizeof(size_t), pass = 0;
    size_t *memory = (size_t *)map(words * sizeof(size_t), PROT_READ | PROT_WRITE, MAP_PRIVATE, -1);
    for (size_t index = 0; index < words; index++)
        memory[index] = index;
    UNTIL_RESTORED {
        for (size_t index = 0; index < words; index++)
            CHECK(memory[index]++ == index + pass);
        pass++;
        usleep(1000);
    }
    for (size_t index = 0; index < words; index++)
        CHECK(memory[index] == index + pass);
    return finish();
}
