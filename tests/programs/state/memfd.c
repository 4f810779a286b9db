// A memfd and two views of it stay one piece of memory.
#include "state.h"

int main(void) {
    start();
    int file = memfd_create("the program's own", 0);
    CHECK(ftruncate(file, 2 * PAGE) == 0 && pwrite(file, "unmapped", 8, PAGE) == 8);
    char *writer = map(PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file);
    char *reader = map(PAGE, PROT_READ, MAP_SHARED, file);
    strcpy(writer, "before");
    be_restored();
    CHECK(strcmp(reader, "before") == 0);
    strcpy(writer, "after");
    CHECK(strcmp(reader, "after") == 0 && reads(file, "after"));
    CHECK(lseek(file, PAGE, SEEK_SET) == PAGE && reads(file, "unmapped"));
    return finish();
}
