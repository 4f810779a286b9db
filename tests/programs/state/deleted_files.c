// Files with no name live on in descriptors and mappings.
#include "state.h"

int main(void) {
    start();
    int opened = create_file("opened", "only open");
    int mapped = create_file("mapped", "only mapped");
    char *memory = map(PAGE, PROT_READ, MAP_PRIVATE, mapped);
    close(mapped);
    unlink(own("opened"));
    unlink(own("mapped"));
    lseek(opened, 5, SEEK_SET);
    FILE *temporary = tmpfile();
    fputs("never named", temporary);
    rewind(temporary);
    be_restored();
    CHECK(reads(opened, "open") && write(opened, "!", 1) == 1);
    CHECK(strcmp(memory, "only mapped") == 0);
    CHECK(reads(fileno(temporary), "never named"));
    CHECK(!exists(own("opened")) && !exists(own("mapped")));
    return finish();
}
