// Changes files in every way, from threads and processes, while others ask about them. After each
// change, what libc says must be what the sentry says. It prints a digest of all that it saw.
//
// stale SEED ROUNDS [rewinds]: with the last, it now and then prints "rewind" and reads a line.

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

static const char *const PATHS[] = {
    "a", "b", "f", "g", "a/f", "a/g", "a/b", "b/f", "b/a", "a/b/f", "b/a/../f", "g/", "a/./f",
};
enum { PATH_COUNT = sizeof PATHS / sizeof *PATHS, HELD = 3, ANSWER = 1024 };
static int held[HELD] = {-1, -1, -1}, top;
static char *mapped;

// The jump keeps this site from being patched, so each call reaches the sentry.
static long trip(long number, long a, long b, long c, long d, long e) {
#ifdef __aarch64__
    register long x8 asm("x8") = number, x0 asm("x0") = a, x1 asm("x1") = b, x2 asm("x2") = c, x3 asm("x3") = d, x4 asm("x4") = e;
    asm volatile("b 1f\n1: svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4) : "memory");
    return x0;
#else
    register long r10 asm("r10") = d, r8 asm("r8") = e;
    asm volatile("jmp 1f\n1: syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8)
                 : "rcx", "r11", "memory");
    return number;
#endif
}

// Makes a call by its older spelling, where there is one.
#ifdef SYS_open
#define SPELLED(old, new, path, second, third) call(SYS_##old, path, second, third, 0, 0)
#else
#define SPELLED(old, new, path, second, third) call(SYS_##new, AT_FDCWD, path, second, third, 0)
#endif

static long patched(long number, long a, long b, long c, long d, long e) {
    long result = syscall(number, a, b, c, d, e);
    return result < 0 ? -errno : result;
}

typedef long (*Route)(long, long, long, long, long, long);
enum { STAT, LSTAT, STATX, FROM_HELD, OF_HELD, ACCESS, READLINK, OPEN, LIST, QUESTIONS };

// `digest` gets what two runs must agree on.
static long ask(Route call, int question, int which, char *out, unsigned long *digest) {
    long path = (long)PATHS[which], to = (long)out, fd = held[which % HELD], result;
    struct stat *status = (struct stat *)out;
    struct statx *extended = (struct statx *)out;
    memset(out, 0, ANSWER);
    switch (question) {
    case STAT: result = SPELLED(stat, newfstatat, path, to, 0); break;
    case LSTAT: result = call(SYS_newfstatat, top, path, to, AT_SYMLINK_NOFOLLOW, 0); break;
    case STATX: result = call(SYS_statx, AT_FDCWD, path, 0, STATX_ALL, to); break;
    case FROM_HELD: result = call(SYS_newfstatat, fd, path, to, 0, 0); break;
    case OF_HELD: result = call(SYS_fstat, fd, to, 0, 0, 0); break;
    case ACCESS: result = SPELLED(access, faccessat, path, 1 << which % 4 >> 1, 0); break;
    case READLINK: result = SPELLED(readlink, readlinkat, path, to, ANSWER); break;
    default:
        result = fd = SPELLED(open, openat, path, question == LIST ? O_DIRECTORY : O_PATH, 0);
        if (fd >= 0) {
            result = question == LIST ? call(SYS_getdents64, fd, to, ANSWER, 0, 0) : 0;
            close(fd);
        }
    }
    *digest = *digest * 31 + result;
    // The host sets access times and allocates blocks when it likes.
    if (question == STATX) {
        extended->stx_atime = (struct statx_timestamp){0}, extended->stx_blocks = 0;
    } else if (question <= OF_HELD) {
        status->st_atim = (struct timespec){0}, status->st_blocks = 0;
        *digest += status->st_mode + status->st_nlink + status->st_size;
    }
    return result;
}

static void *keep_asking(void *unused) {
    char out[ANSWER];
    for (unsigned long digest = 0, turn = 0;; turn++) {
        // Opening would take descriptor numbers, and listing the host's folders changes their times.
        ask(patched, turn % OPEN, turn / OPEN % PATH_COUNT, out, &digest);
        if (turn % 16 == 0) usleep(100);
    }
    return unused;
}

static void *change(void *choices) {
    const unsigned *choice = choices;
    const char *path = PATHS[choice[1] % PATH_COUNT], *other = PATHS[choice[2] % PATH_COUNT];
    int fd = held[choice[1] % HELD], mode = choice[2] % 4 ? 0755 : choice[2] >> 8 & 0777;
    struct timespec times[2] = {{choice[2], 0}, {choice[2], 1}};
    switch (choice[0] % 18) {
    case 0: case 1: mkdir(path, 0755); break;
    case 2: case 3: fd = open(path, O_WRONLY | O_CREAT | O_APPEND, 0644), write(fd, "x", 1), close(fd); break;
    case 4: close(open(path, O_WRONLY | O_TRUNC)); break;
    case 5: remove(path); break;
    case 6: rename(path, other); break;
    case 7: renameat2(AT_FDCWD, path, AT_FDCWD, other, RENAME_EXCHANGE); break;
    case 8: link(path, other); break;
    case 9: symlink(path, other); break;
    case 10: chmod(path, mode); break;
    case 11: truncate(path, choice[2] % 5000); break;
    case 12: utimensat(AT_FDCWD, path, times, 0); break;
    case 13: write(fd, "held", 4); break;
    case 14: fchmod(fd, mode); break;
    case 15: setxattr(path, "user.n", "v", 1, 0); break;
    // By a call, since a store would be fatal once the file has been cut short.
    case 16: if (mapped) getentropy(mapped, 1); break;
    case 17: if (choice[2] % 2 || chdir(choice[2] % 4 ? "a" : "b")) fchdir(top); break;
    }
    return NULL;
}

static void hold(const unsigned *choice) {
    int *fd = &held[choice[1] % HELD], fresh = open(PATHS[choice[2] % PATH_COUNT], O_RDWR);
    if (fresh >= 0 && choice[3] % 3 == 0) {
        if (mapped) munmap(mapped, 1);
        mapped = mmap(NULL, 1, PROT_WRITE, MAP_SHARED, fresh, 0);
        close(fresh);
        return;
    }
    if (fresh < 0 || choice[3] % 2) close(fresh), fresh = open(PATHS[choice[2] % PATH_COUNT], 0);
    close(*fd);
    *fd = fresh;
}

int main(int count, char **args) {
    unsigned seed = atoi(args[1]);
    unsigned long digest = 0, ignored = 0;
    top = open(".", O_DIRECTORY);
    // The sandbox gives a shortcut to directories that are opened once it has one.
    for (int turn = 0; turn < 200; turn++) patched(SYS_faccessat, AT_FDCWD, (long)".", 0, 0, 0);
    top = open(".", O_DIRECTORY);
    pid_t asker = fork();
    pthread_t thread;
    if (asker == 0) keep_asking(NULL);
    pthread_create(&thread, NULL, keep_asking, NULL);

    for (int round = 0; round < atoi(args[2]); round++) {
        unsigned choice[] = {rand_r(&seed), rand_r(&seed), rand_r(&seed), rand_r(&seed)};
        int how = rand_r(&seed) % 8;
        if (count > 3 && round % 15 == 14) {
            fchdir(top), puts("rewind"), fflush(stdout), getchar();
        } else if (how == 0) {
            hold(choice);
        } else if (how == 1) {
            pthread_create(&thread, NULL, change, choice), pthread_join(thread, NULL);
        } else if (how == 2) {
            pid_t child = fork();
            if (child == 0) change(choice), _exit(0);
            waitpid(child, NULL, 0);
        } else {
            change(choice);
        }

        // All of libc's first, since a trip brings the table up to date.
        static char quick[QUESTIONS * PATH_COUNT][ANSWER], slow[ANSWER];
        long results[QUESTIONS * PATH_COUNT];
        for (int turn = 0; turn < QUESTIONS * PATH_COUNT; turn++)
            results[turn] = ask(patched, turn % QUESTIONS, turn / QUESTIONS, quick[turn], &digest);
        for (int turn = 0; turn < QUESTIONS * PATH_COUNT; turn++) {
            long result = ask(trip, turn % QUESTIONS, turn / QUESTIONS, slow, &ignored);
            if (result != results[turn] || memcmp(quick[turn], slow, ANSWER)) {
                printf("round %d, change %u: question %d of %s gives %ld, not %ld, or other bytes\n", round,
                       choice[0] % 18, turn % QUESTIONS, PATHS[turn / QUESTIONS], results[turn], result);
                return kill(asker, SIGKILL), 1;
            }
        }
    }
    printf("digest %lx\n", digest);
    return kill(asker, SIGKILL);
}
