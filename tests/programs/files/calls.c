// Changes files through every function of the C library that can, and from awkward places.
// Each change has a file of its own, so that no other's record hides a missing one.
// With the argument `prepare` it only makes the files to be changed.
#include "testing.h"

#include <aio.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <utime.h>

enum { OLD_FILES = 60 };

// The name of a file that nothing has touched yet.
static const char *old(void) {
    static char names[OLD_FILES][16];
    static int used;
    CHECK(used < OLD_FILES);
    snprintf(names[used], sizeof names[used], "old-%d", used);
    return names[used++];
}

static int old_open(int flags) {
    int file = open(old(), flags);
    CHECK(file >= 0);
    return file;
}

static void prepare(void) {
    for (int index = 0; index < OLD_FILES; index++) {
        FILE *file = fopen(old(), "w");
        CHECK(file && fprintf(file, "the old content of file %d\n", index) > 0 && !fclose(file));
    }
    CHECK(!mkdir("empty-1", 0750) && !mkdir("empty-2", 0700) && !mkdir("empty-3", 0755));
    CHECK(!symlink("nowhere", "dangling") && !symlink("old-0", "alias"));
    CHECK(!mkfifo("old-pipe", 0600));
}

static void change_content(void) {
    struct iovec parts[] = {{"ab", 2}, {"cd", 2}};
    CHECK(write(old_open(O_WRONLY), "new", 3) == 3);
    CHECK(write(old_open(O_WRONLY | O_APPEND), "new", 3) == 3);
    CHECK(pwrite(old_open(O_RDWR), "new", 3, 5) == 3);
    CHECK(writev(old_open(O_WRONLY), parts, 2) == 4);
    CHECK(pwritev(old_open(O_WRONLY), parts, 2, 7) == 4);
    CHECK(pwritev2(old_open(O_WRONLY), parts, 2, -1, 0) == 4);
    CHECK(dprintf(old_open(O_WRONLY), "%d", 42) == 2);
    // `c` selects the forms that cannot be cancelled.
    for (const char **mode = (const char *[]){"w", "a", "r+", "wc", "r+c", NULL}; *mode; mode++) {
        FILE *file = fopen(old(), *mode);
        CHECK(file && fputs("stdio", file) >= 0 && !fclose(file));
    }
    CHECK(creat(old(), 0600) >= 0 && openat(AT_FDCWD, old(), O_WRONLY | O_TRUNC) >= 0);
    CHECK(!truncate(old(), 3) && !ftruncate(old_open(O_WRONLY), 100));
    CHECK(!fallocate(old_open(O_WRONLY), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 2, 5));
    CHECK(!posix_fallocate(old_open(O_WRONLY), 0, 999));
    CHECK(!posix_fallocate64(old_open(O_WRONLY), 0, 999));

    int source = old_open(O_RDONLY), ends[2];
    CHECK(copy_file_range(source, &(off_t){4}, old_open(O_WRONLY), NULL, 5, 0) == 5);
    CHECK(sendfile(old_open(O_WRONLY), source, &(off_t){4}, 5) == 5);
    CHECK(!pipe(ends) && write(ends[1], "piped", 5) == 5);
    CHECK(splice(ends[0], NULL, old_open(O_WRONLY), &(off_t){3}, 5, 0) == 5);

    char *mapped = mmap(NULL, 10, PROT_READ | PROT_WRITE, MAP_SHARED, old_open(O_RDWR), 0);
    CHECK(mapped != MAP_FAILED);
    memcpy(mapped, "mapped", 6);

    struct aiocb request = {.aio_fildes = old_open(O_WRONLY), .aio_buf = "aio", .aio_nbytes = 3};
    CHECK(!aio_write(&request) && !aio_suspend(&(const struct aiocb *){&request}, 1, NULL));

    int deleted = open("old-59", O_WRONLY);
    CHECK(!unlink("old-59") && write(deleted, "still open", 10) == 10);
}

static void change_names(void) {
    int here = open(".", O_PATH);
    CHECK(!rename(old(), "renamed") && !renameat(here, old(), here, old()));
    CHECK(!renameat2(here, old(), here, old(), RENAME_EXCHANGE));
    CHECK(!unlink(old()) && !unlinkat(here, old(), 0) && !remove(old()) && !unlink("old-pipe"));
    CHECK(!rmdir("empty-1/") && !unlinkat(here, "empty-2", AT_REMOVEDIR));
    CHECK(!mkdir("made", 0700) && !mkdirat(here, "made/inner/", 0700));
    CHECK(!link(old(), "made/link") && !linkat(here, old(), here, "link", 0));
    CHECK(!symlink("a", "symlink-1") && !symlinkat("b", here, "symlink-2"));
    CHECK(!mkfifo("pipe-1", 0600) && !mkfifoat(here, "pipe-2", 0600));
    CHECK(!mknod("node", S_IFREG | 0600, 0) && open("dangling", O_WRONLY | O_CREAT, 0600) >= 0);

    char file[] = "file-XXXXXX", directory[] = "directory-XXXXXX", unnamed[32];
    CHECK(mkstemp(file) >= 0 && !rename(file, "from-mkstemp"));
    CHECK(mkdtemp(directory) && !rename(directory, "from-mkdtemp"));
    int temporary = open(".", O_TMPFILE | O_WRONLY, 0600);
    snprintf(unnamed, sizeof unnamed, "/proc/self/fd/%d", temporary);
    CHECK(!linkat(here, unnamed, here, "from-tmpfile", AT_SYMLINK_FOLLOW));
    CHECK(write(temporary, "named", 5) == 5);
}

static void change_attributes(void) {
    struct timespec fine[] = {{1, 2}, {3, 4}};
    struct timeval coarse[] = {{5, 6}, {7, 8}};
    CHECK(!chmod(old(), 0400) && !fchmod(old_open(O_RDONLY), 0500) && !chmod("empty-3", 0500));
    CHECK(!fchmodat(AT_FDCWD, old(), 0700, 0));
    CHECK(!utimensat(AT_FDCWD, old(), fine, 0) && !futimens(old_open(O_RDONLY), fine));
    CHECK(!utime(old(), &(struct utimbuf){9, 10}) && !futimes(old_open(O_RDONLY), coarse));
    CHECK(!futimesat(AT_FDCWD, old(), coarse) && !lutimes("alias", coarse));
    struct stat status;
    const char *name = old();
    CHECK(!utimes(name, coarse) && !stat(name, &status));
    CHECK(status.st_mtim.tv_sec == 7 && status.st_mtim.tv_nsec == 8000);
}

static void keep_conventions(void) {
    CHECK(write(-1, "x", 1) == -1 && errno == EBADF);
    CHECK(open("old-58", O_CREAT | O_EXCL | O_WRONLY, 0600) == -1 && errno == EEXIST);
    CHECK(open("no/such", O_CREAT | O_WRONLY, 0600) == -1 && errno == ENOENT);
    CHECK(unlink("") == -1 && errno == ENOENT);
    CHECK(rmdir("made") == -1 && errno == ENOTEMPTY);
    CHECK(rename("made", "made/inner/self") == -1 && errno == EINVAL);
    CHECK(fchmodat(AT_FDCWD, "alias", 0600, AT_SYMLINK_NOFOLLOW) == -1 && errno == EOPNOTSUPP);
    errno = EDOM;
    CHECK(posix_fallocate(-1, 0, 1) == EBADF && creat("errno", 0600) >= 0 && errno == EDOM);
    CHECK(!close(0) && creat(old(), 0600) == 0);
}

static int handlers_file;

static void write_in_handler(int signal) {
    CHECK(write(handlers_file, &signal, 1) == 1);
}

static void *write_for_ever(void *file) {
    static char data[1 << 20];
    for (;;)
        CHECK(write(*(int *)file, data, sizeof data) > 0);
}

static void change_from_awkward_places(void) {
    // It is the process's first change, so it attaches to the journal here, above a guard page.
    enum { STACK_BYTES = 32 << 10, PAGE_BYTES = 4096 };
    char *stack = mmap(NULL, PAGE_BYTES + STACK_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
    CHECK(!mprotect(stack + PAGE_BYTES, STACK_BYTES, PROT_READ | PROT_WRITE));
    CHECK(!sigaltstack(&(stack_t){.ss_sp = stack + PAGE_BYTES, .ss_size = STACK_BYTES}, NULL));
    struct sigaction action = {.sa_handler = write_in_handler, .sa_flags = SA_ONSTACK};
    handlers_file = old_open(O_WRONLY);
    CHECK(!sigaction(SIGUSR1, &action, NULL) && !raise(SIGUSR1));

    pid_t child;
    int status, ends[2];
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, 1, old(), O_WRONLY | O_TRUNC, 0);
    CHECK(!posix_spawnp(&child, "echo", &actions, NULL, (char *[]){"echo", "hi", NULL}, environ));
    CHECK(waitpid(child, &status, 0) == child && status == 0);

    pthread_t writer;
    void *result;
    CHECK(!pipe(ends) && !pthread_create(&writer, NULL, write_for_ever, &ends[1]));
    CHECK(read(ends[0], &status, 1) == 1 && !pthread_cancel(writer));
    CHECK(!pthread_join(writer, &result) && result == PTHREAD_CANCELED);
}

int main(int count, char **arguments) {
    if (count > 1 && !strcmp(arguments[1], "prepare")) {
        prepare();
        return 0;
    }
    change_from_awkward_places();
    change_content();
    change_names();
    change_attributes();
    keep_conventions();
}
