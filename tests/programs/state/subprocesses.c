// A restored process can fork, run commands and wait for them.
#include "state.h"

int main(void) {
    start();
    CHECK(system("exit 4") == 4 << 8);
    be_restored();
    CHECK(system("exit 5") == 5 << 8);
    FILE *command = popen("echo hello", "r");
    CHECK(reads(fileno(command), "hello\n") && pclose(command) == 0);
    pid_t parent = getpid(), child = fork();
    if (child == 0)
        _exit(getpid() != parent && raise(0) == 0 ? 6 : 1);
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 6 << 8);
    return finish();
}
