// outside_socket PORT: rank 1 is connected to the test between the gates "0" and "1".
#include "state.h"

#include <arpa/inet.h>

int main(int argc, char **argv) {
    start();
    CHECK(argc == 2);
    gate("0");
    int connection = -1;
    if (rank == 1) {
        struct sockaddr_in test = {.sin_family = AF_INET, .sin_port = htons(atoi(argv[1]))};
        test.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        connection = socket(AF_INET, SOCK_STREAM, 0);
        CHECK(connect(connection, (struct sockaddr *)&test, sizeof test) == 0);
    }
    gate("1");
    if (rank == 1)
        CHECK(write(connection, "unharmed", 8) == 8 && close(connection) == 0);
    be_restored();
    return finish();
}
