// Rank 1 has a living child between the gates "0" and "1".
#include "state.h"

int main(void) {
    start();
    gate("0");
    pid_t child = rank == 1 ? fork() : -1;
    if (child == 0) {
        AWAIT(is_open("1"));
        _exit(7);
    }
    gate("1");
    int status;
    if (rank == 1)
        CHECK(waitpid(child, &status, 0) == child && status == 7 << 8);
    be_restored();
    return finish();
}
