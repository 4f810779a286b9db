// Waits at gate "0" for a batch system's signals, of which it must notice none. Rank 0 has a
// handler for SIGTERM. Then it checks that the same signals from anyone else have their usual
// effects.
#include <signal.h>
#include <sys/wait.h>

#include "testing.h"

static volatile sig_atomic_t handled;

static void count(int signal) {
    handled += signal == SIGTERM;
}

static void check_fatal(int signal) {
    int status;
    pid_t child = fork();
    if (child == 0) {
        raise(signal);
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && WIFSIGNALED(status) && WTERMSIG(status) == signal);
}

int main(void) {
    start();
    struct sigaction once = {.sa_handler = count, .sa_flags = SA_RESETHAND}, found;
    CHECK(signal(SIGUSR1, SIG_DFL) != SIG_ERR);
    if (rank == 0)
        CHECK(sigaction(SIGTERM, &once, &found) == 0 && found.sa_handler == SIG_DFL);
    arrive("0");
    while (!is_open("0"))
        CHECK(usleep(20000) == 0);
    CHECK(handled == 0);

    if (rank == 0) {
        CHECK(sigaction(SIGTERM, NULL, &found) == 0 && found.sa_handler == count);
        CHECK(!(found.sa_flags & SA_SIGINFO));
        CHECK(kill(getpid(), SIGTERM) == 0);
        while (!handled)
            usleep(1000);
    }
    check_fatal(SIGTERM);
    check_fatal(SIGUSR1);
    CHECK(signal(SIGTERM, SIG_IGN) == SIG_DFL && raise(SIGTERM) == 0);
    MPI_Finalize();
}
