// Descriptors keep their numbers, offsets and flags; duplicates still share an offset.
#include "state.h"

#include <dirent.h>

int main(void) {
    start();
    int file = create_file("data", "0123456789");
    int duplicate = dup2(file, 500);
    int separate = open(own("data"), O_RDONLY | O_CLOEXEC);
    int appending = open(own("data"), O_WRONLY | O_APPEND);
    int zeros = open("/dev/zero", O_RDONLY), output = dup(STDOUT_FILENO);
    DIR *directory = opendir(".");
    lseek(file, 4, SEEK_SET);
    lseek(separate, 4, SEEK_SET);
    be_restored();
    CHECK(reads(file, "456789") && reads(duplicate, "") && reads(separate, "456789"));
    CHECK(fcntl(separate, F_GETFD) == FD_CLOEXEC && fcntl(file, F_GETFD) == 0);
    CHECK(write(separate, "x", 1) == -1 && errno == EBADF);
    CHECK(write(appending, "end", 3) == 3 && reads(separate, "end"));
    CHECK(reads(zeros, "") && write(output, "", 0) == 0);
    CHECK(faccessat(dirfd(directory), own("data"), R_OK, 0) == 0 && readdir(directory));
    return finish();
}
