// flood MESSAGES BYTES blocking|nonblocking: every rank floods the first, which takes it all in
// before it posts a receive, and then receives from the last message to the first.

#include <sys/mman.h>

#include "testing.h"

static long status_bytes(const char *name) {
    char line[256];
    long kibibytes = -1;
    FILE *file = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, file))
        if (!strncmp(line, name, strlen(name)))
            kibibytes = atol(line + strlen(name));
    fclose(file);
    return kibibytes << 10;
}

// The resident part of the first rank's segment, which is the first of its node's.
static long buffer_bytes(void) {
    char line[512];
    unsigned long start = 0, end = 0;
    FILE *file = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, file))
        if (strstr(line, "belay-fabric"))
            sscanf(line, "%lx-%lx", &start, &end);
    fclose(file);
    size_t pages = (end - start) / ranks / 4096;
    unsigned char *is_resident = calloc(pages, 1);
    CHECK(pages > 0 && mincore((void *)start, pages * 4096, is_resident) == 0);
    long bytes = 0;
    for (size_t page = 0; page < pages; page++)
        bytes += (is_resident[page] & 1) * 4096;
    return bytes;
}

static unsigned char byte_of(int sender, int index) {
    return sender * 31 + index * 7 + index / 256;
}

int main(int argc, char **argv) {
    CHECK(argc == 4);
    int messages = atoi(argv[1]), bytes = atoi(argv[2]), blocks = argv[3][0] == 'b';
    start();
    // Message `tag` is the stretch that starts at byte `tag`.
    unsigned char *buffer = malloc(bytes + messages);
    for (int index = 0; index < bytes + messages; index++)
        buffer[index] = byte_of(rank, index);
    MPI_Request *requests = malloc(messages * sizeof *requests);
    MPI_Barrier(MPI_COMM_WORLD);
    long before = status_bytes("RssAnon:");

    for (int tag = 0; rank > 0 && tag < messages; tag++)
        if (blocks)
            MPI_Send(buffer + tag, bytes, MPI_BYTE, 0, tag, MPI_COMM_WORLD);
        else
            MPI_Isend(buffer + tag, bytes, MPI_BYTE, 0, tag, MPI_COMM_WORLD, &requests[tag]);
    for (int sender = 1; sender < ranks; sender++)
        if (rank == 0)
            MPI_Recv(NULL, 0, MPI_BYTE, sender, messages, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        else if (rank == sender)
            MPI_Send(NULL, 0, MPI_BYTE, 0, messages, MPI_COMM_WORLD);

    if (rank == 0) {
        fprintf(stderr, "held %ld buffers %ld\n", status_bytes("RssAnon:") - before,
                buffer_bytes());
        gate("flooded");
        for (int tag = messages - 1; tag >= 0; tag--)
            for (int sender = ranks - 1; sender > 0; sender--) {
                MPI_Recv(buffer, bytes, MPI_BYTE, sender, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
                for (int index = 0; index < bytes; index += 1 + index / 8)
                    CHECK(buffer[index] == byte_of(sender, tag + index));
            }
        puts("all delivered");
        fclose(fopen(site_path("gate-", "received"), "w"));
    } else if (blocks) {
        // What was sent must arrive while its sender is outside MPI.
        gate("received");
    } else {
        for (int tag = 0; tag < messages; tag++)
            MPI_Wait(&requests[tag], MPI_STATUS_IGNORE);
    }
    MPI_Finalize();
}
