// Data whose type is one block that starts after its buffer's address, moved in every way.
#include "testing.h"

static const int numbers[] = {10, 11, 12, 13, 14, 15};
static int got[4];

static void check_arrival(void) {
    CHECK(rank == 0 || memcmp(got, numbers + 2, sizeof got) == 0);
    memset(got, 0, sizeof got);
}

int main(void) {
    start();
    MPI_Datatype pair;
    MPI_Type_create_hindexed_block(1, 2, (MPI_Aint[]){2 * sizeof(int)}, MPI_INT, &pair);
    MPI_Type_commit(&pair);
    static char room[4096];
    MPI_Buffer_attach(room, sizeof room);

    __typeof__(&MPI_Isend) sends[] = {MPI_Send_init, MPI_Ssend_init, MPI_Bsend_init, MPI_Isend,
                                      MPI_Ibsend};
    for (int way = 0; way < 5; way++) {
        MPI_Request request;
        if (rank == 0)
            sends[way](numbers, 2, pair, 1, 0, MPI_COMM_WORLD, &request);
        else
            MPI_Irecv(got, 4, MPI_INT, 0, 0, MPI_COMM_WORLD, &request);
        if (way == 0)
            gate("prepared");
        if (rank == 0 && way < 3)
            MPI_Start(&request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        if (request != MPI_REQUEST_NULL)
            MPI_Request_free(&request);
        check_arrival();
    }

    int exposed[6];
    memcpy(exposed, numbers, sizeof exposed);
    MPI_Win window;
    MPI_Win_create(exposed, sizeof exposed, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_fence(0, window);
    if (rank == 1)
        MPI_Get(got, 4, MPI_INT, 0, 0, 2, pair, window);
    MPI_Win_fence(0, window);
    check_arrival();
    MPI_Win_free(&window);

    // This one must not be copied as plain bytes: it is big-endian.
    unsigned char packed[16];
    MPI_Aint position = 0;
    MPI_Pack_external("external32", numbers, 2, pair, packed, sizeof packed, &position);
    CHECK(packed[0] == 0 && packed[3] == 12);
    MPI_Type_free(&pair);
    MPI_Finalize();
}
