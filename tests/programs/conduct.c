// conduct HOW [NUMBER]: ends, prints or reads in one of the ways that a supervisor must cope with.
#include "testing.h"

#include <signal.h>

static const char *how;
static volatile sig_atomic_t signalled;

static int is(const char *name) {
    return strcmp(how, name) == 0;
}

static void note_signal(int number) {
    signalled = number;
}

__attribute__((noinline)) void wait_for_the_culprit(void) {
    MPI_Barrier(MPI_COMM_WORLD);
    puts("the culprit came");
}

// Rank 1 ends the job in some way, after `number` milliseconds of work if that is a crash.
static void end_badly(int number) {
    if (rank != 1)
        wait_for_the_culprit();
    else if (is("exit"))
        exit(number);
    else if (is("abort"))
        MPI_Abort(MPI_COMM_WORLD, number);
    else {
        for (int step = 0; step < number; step++)
            usleep(1000);
        raise(SIGSEGV);
    }
}

// Rank 0 copies `number` bytes of input, waits, copies as many again, waits, and copies the rest.
static void copy_input(int number) {
    for (int stage = 0; stage < 3; stage++) {
        for (int byte, count = 0; rank == 0 && (stage == 2 || count < number); count++) {
            if ((byte = getchar()) == EOF)
                break;
            putchar(byte);
        }
        if (stage < 2)
            numbered_gate(stage);
    }
}

// Every rank prints `number` lines, each in two writes.
static void print_halves(int number) {
    for (int line = 0; line < number; line++) {
        printf("rank %d begins line %d", rank, line);
        fflush(stdout);
        printf(" and rank %d ends it\n", rank);
    }
}

// Prints a line whose length depends on which run this is.
static void print_changing_line(void) {
    gate("0");
    if (rank == 0)
        printf("took %s\nprompt> ", is_open("1") ? "much longer this time" : "1 s");
    fflush(stdout);
    gate("1");
    if (rank == 0)
        puts("done");
}

int main(int argc, char **argv) {
    start();
    CHECK(argc >= 2);
    how = argv[1];
    int number = argc > 2 ? atoi(argv[2]) : 0;
    if (is("copy")) {
        copy_input(number);
    } else if (is("halves")) {
        print_halves(number);
    } else if (is("changing")) {
        print_changing_line();
    } else if (is("flood")) {
        while (!is_open("0"))
            printf("%1000d\n", rank);
    } else if (is("signal")) {
        signal(SIGUSR1, note_signal);
        arrive("0");
        while (!signalled)
            usleep(1000);
        puts("signalled");
    } else if (is("wait")) {
        // Incompressible memory: `number` MiB of it.
        size_t words = (size_t)number << 17;
        volatile size_t *memory = malloc(words * sizeof *memory + 1);
        for (size_t index = 0; index < words; index++)
            memory[index] = index * 0x9e3779b97f4a7c15;
        gate("0");
    } else {
        end_badly(number);
    }
    MPI_Finalize();
}
