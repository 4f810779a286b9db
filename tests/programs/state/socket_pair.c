// Socket pairs keep what is queued each way, and datagrams keep their boundaries.
#include "state.h"

#include <sys/socket.h>

int main(void) {
    start();
    int stream[2], datagram[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, stream) == 0);
    CHECK(socketpair(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0, datagram) == 0);
    CHECK(write(stream[0], "there", 5) == 5 && write(stream[1], "back", 4) == 4);
    CHECK(write(datagram[0], "one", 3) == 3 && write(datagram[0], "two", 3) == 3);
    be_restored();
    CHECK(reads(stream[1], "there") && reads(stream[0], "back"));
    CHECK(reads(datagram[1], "one") && reads(datagram[1], "two"));
    CHECK(write(stream[0], "again", 5) == 5 && reads(stream[1], "again"));
    return finish();
}
