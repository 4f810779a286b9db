// The program has moved to a directory of its own making.
#include "state.h"

#include <sys/stat.h>

int main(void) {
    start();
    CHECK(mkdir(own("inner"), 0700) == 0 && chdir(own("inner")) == 0);
    close(create_file("near", "by"));
    char *before = get_current_dir_name();
    be_restored();
    CHECK(strcmp(before, get_current_dir_name()) == 0);
    CHECK(reads(open(own("near"), O_RDONLY), "by"));
    return finish();
}
