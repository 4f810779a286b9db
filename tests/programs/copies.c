// Sends messages of each class to a waiting receive; the long ones between all kinds of memory, at
// odd addresses and of odd lengths.

#include <fcntl.h>
#include <sys/mman.h>

#include "testing.h"

enum { LONG_BYTES = 300000, ROOM = LONG_BYTES + 8192, PLACES = 4 };

static unsigned char in_static[ROOM];

static unsigned char byte_of(int index, int length) {
    return index * 7 + index / 251 + length;
}

static void pass(unsigned char *bytes, int length) {
    for (int index = -1; index <= length; index++)
        bytes[index] = rank == 0 ? byte_of(index, length) : 0;
    MPI_Request request;
    if (rank == 1)
        MPI_Irecv(bytes, length, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &request);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        MPI_Send(bytes, length, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        return;
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int index = 0; index < length; index++)
        CHECK(bytes[index] == byte_of(index, length));
    CHECK(bytes[-1] == 0 && bytes[length] == 0);
}

int main(void) {
    start();
    unsigned char on_stack[ROOM];
    int file = open(site_path("mapped-", rank ? "1" : "0"), O_RDWR | O_CREAT, 0600);
    CHECK(ftruncate(file, ROOM) == 0);
    unsigned char *in_file = mmap(NULL, ROOM, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);
    unsigned char *places[PLACES] = {malloc(ROOM), on_stack, in_static, in_file};
    const int offsets[] = {1, 8, 63, 64, 4095, 4096};
    for (int round = 0; round < PLACES * PLACES; round++) {
        int place = rank == 0 ? round % PLACES : round / PLACES;
        pass(places[place] + offsets[round * (1 + rank * 4) % 6], LONG_BYTES + round * 37);
    }
    for (int round = 0; round < 8; round++) {
        pass(in_static + 1, 1000);
        pass(in_static + 1, 100000);
    }
    MPI_Finalize();
}
