// Look-ups use caches and libraries that glibc set up in the old process.
#include "state.h"

#include <netdb.h>
#include <pwd.h>

static void look_up(void) {
    struct addrinfo *found;
    CHECK(getaddrinfo("localhost", NULL, NULL, &found) == 0);
    freeaddrinfo(found);
    struct passwd *user = getpwuid(0);
    CHECK(user && strcmp(user->pw_name, "root") == 0);
}

int main(void) {
    start();
    look_up();
    be_restored();
    look_up();
    return finish();
}
