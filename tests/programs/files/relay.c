// The ranks count through a file, with no messages, until the test opens the gate "end".
// Each line is written by the rank whose turn it is, so the file must match both their memories.
#include "testing.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/stat.h>

enum { LINE_BYTES = 10 };

int main(void) {
    start();
    int file = open("count", O_WRONLY | O_CREAT | O_APPEND, 0600);
    arrive("end");
    for (long next = rank; !is_open("end");) {
        struct stat status;
        CHECK(!fstat(file, &status));
        long lines = status.st_size / LINE_BYTES;
        CHECK(next - ranks < lines && lines <= next);
        if (lines == next) {
            CHECK(dprintf(file, "%9ld\n", next) == LINE_BYTES);
            next += ranks;
        }
        sched_yield();
    }
    MPI_Finalize();
}
