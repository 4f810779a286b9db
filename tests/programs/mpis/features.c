// features: uses the parts of MPI that lean on a launcher, before and after the gate
// "restore". What was made before the gate is used again after it.
#include "testing.h"

#include <sys/utsname.h>

static void check_sum(MPI_Comm communicator, int expected_size) {
    int one = 1, size;
    MPI_Allreduce(&one, &size, 1, MPI_INT, MPI_SUM, communicator);
    CHECK(size == expected_size);
}

static void check_and_free(MPI_Comm communicator, int expected_size) {
    check_sum(communicator, expected_size);
    MPI_Comm_free(&communicator);
}

static void communicators(void) {
    MPI_Comm made, half, bridge;
    MPI_Group group;
    MPI_Comm_dup(MPI_COMM_WORLD, &made);
    check_and_free(made, ranks);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &made);
    check_and_free(made, getenv("SHARES_NODE") ? ranks : 1);
    MPI_Comm_group(MPI_COMM_WORLD, &group);
    MPI_Comm_create_group(MPI_COMM_WORLD, group, 5, &made);
    MPI_Group_free(&group);
    check_and_free(made, ranks);
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, 0, &half);
    MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, 1 - rank % 2, 6, &bridge);
    MPI_Intercomm_merge(bridge, rank % 2, &made);
    check_and_free(made, ranks);
    MPI_Comm_free(&bridge);
    check_and_free(half, (ranks + 1 - rank % 2) / 2);
}

static MPI_File open_file(const char *name) {
    MPI_File file;
    int mode = MPI_MODE_CREATE | MPI_MODE_RDWR;
    CHECK(MPI_File_open(MPI_COMM_WORLD, name, mode, MPI_INFO_NULL, &file) == MPI_SUCCESS);
    return file;
}

// Appends a letter for each rank, through the shared file pointer.
static void append(MPI_File file, char first) {
    char letter = first + rank;
    CHECK(MPI_File_write_ordered(file, &letter, 1, MPI_CHAR, MPI_STATUS_IGNORE) == MPI_SUCCESS);
}

static void add_through(MPI_Win window, const int *total, int expected) {
    int one = 1;
    MPI_Win_fence(0, window);
    MPI_Accumulate(&one, 1, MPI_INT, (rank + 1) % ranks, 0, 1, MPI_INT, MPI_SUM, window);
    MPI_Win_fence(0, window);
    CHECK(*total == expected);
}

static void surroundings(void) {
    char name[MPI_MAX_PROCESSOR_NAME];
    int length, *universe, found;
    struct utsname host;
    MPI_Get_processor_name(name, &length);
    CHECK(uname(&host) == 0 && length > 0 && strncmp(name, host.nodename, length) == 0);
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_UNIVERSE_SIZE, &universe, &found);
    CHECK(found && *universe == ranks);
}

// Rank 0 sends this from inside MPI_Finalize, and rank 1 needs it to get there.
static int send_last_word(MPI_Comm self, int key, void *value, void *state) {
    (void)self, (void)key, (void)value, (void)state;
    return MPI_Ssend(&rank, 1, MPI_INT, 1, 9, MPI_COMM_WORLD);
}

int main(void) {
    int provided, key, total = 0;
    MPI_T_init_thread(MPI_THREAD_SINGLE, &provided);
    start();
    MPI_Comm early;
    MPI_Win window;
    MPI_Comm_dup(MPI_COMM_WORLD, &early);
    communicators();
    MPI_File file = open_file("early.txt");
    append(file, 'a');
    MPI_Win_create(&total, sizeof total, sizeof total, MPI_INFO_NULL, early, &window);
    add_through(window, &total, 1);
    double before = MPI_Wtime();

    gate("restore");
    double elapsed = MPI_Wtime() - before;
    CHECK(elapsed >= 0 && elapsed < 3600);
    surroundings();
    communicators();
    append(file, 'A');
    MPI_File_close(&file);
    file = open_file("late.txt");
    append(file, '0');
    MPI_File_close(&file);
    add_through(window, &total, 2);
    MPI_Win_free(&window);
    MPI_Win_create(&total, sizeof total, sizeof total, MPI_INFO_NULL, early, &window);
    add_through(window, &total, 3);
    MPI_Win_free(&window);
    check_and_free(early, ranks);
    if (rank == 0) {
        MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, send_last_word, &key, NULL);
        MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
    } else if (rank == 1) {
        MPI_Recv(&total, 1, MPI_INT, 0, 9, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    MPI_T_finalize();
    MPI_Finalize();
    if (rank == 0)
        puts("intact");
}
