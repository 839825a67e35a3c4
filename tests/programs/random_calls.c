/* random_calls SEED ROUNDS NUMBER...: makes each syscall with seeded random arguments.
 *
 * Arguments are drawn so that many get past the first check: live descriptors of every kind, paths
 * that exist, small numbers and flags. Even if the sandbox failed, none would name another process,
 * a file outside this folder, or an address that is not loopback. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define PICK(array) (array)[random() % (sizeof(array) / sizeof *(array))]

enum { PAGE = 4096, SLOTS = 6, CALLS_A_ROUND = 400, NO_PROCESS = 1 << 23 };

static char *memory;

static const char *PATHS[] = {
    "", ".", "file", "new", "dir", "dir/", "dir/sub", "link", "loop", "fifo", "file/x", "user.name",
    "self/fd/4", "self/fd/6", "self/maps", "self/task", "self/fdinfo/5", "\xff\n",
};
static const long EDGES[] = {
    -1, -2, AT_FDCWD, 0x7fffffff, -0x7fffffff - 1, 0xffffffff, 1L << 32, 1L << 62, ~0UL >> 1, 1UL << 63,
    PAGE, 65536, 0777, O_CREAT | O_RDWR, O_TMPFILE | O_RDWR, O_PATH, AT_EMPTY_PATH, F_OFD_SETLK,
    TIOCGPTPEER, SIOCGIFCONF, SIOCGIFFLAGS, 16, 28, 110, 0x7573726e,
};

static long small_or_edge(void) {
    return random() % 3 ? random() % 16 : random() % 2 ? PICK(EDGES) : 1L << random() % 32;
}

/* A slot is followed by an unmapped page, and a pointer may lie just before it. */
static long pointer(int slot) {
    char *start = memory + 2 * PAGE * slot;
    switch (random() % 5) {
    case 0: return (long)strcpy(start, PICK(PATHS));
    case 1: return (long)memset(start, 'a', PAGE) + PAGE - random() % 300;
    case 2:
        *(struct sockaddr_in *)start = (struct sockaddr_in){AF_INET, htons(9), {htonl(INADDR_LOOPBACK)}};
        return (long)start;
    }
    for (long *word = (long *)start; word < (long *)start + 32; word++) {
        *word = random() % 4 ? small_or_edge() : (long)memory + 2 * PAGE * (random() % SLOTS);
        if ((short)*word == AF_INET || (short)*word == AF_INET6) *word = AF_UNIX;
    }
    return (long)start;
}

static long own_or_no_process(void) { return random() % 2 ? getpid() : NO_PROCESS + random() % 9; }

static void call(long number) {
    long args[SLOTS];
    for (int i = 0; i < SLOTS; i++) args[i] = random() % 5 < 2 ? pointer(i) : small_or_edge();
    switch (number) {
#ifdef SYS_fork
    case SYS_fork: case SYS_vfork:
#endif
    case SYS_clone: return;
    case SYS_setpriority: case SYS_ioprio_set:
        args[0] = number == SYS_ioprio_set;
        args[1] = own_or_no_process();
        break;
    case SYS_fallocate:
        args[3] %= 65536; /* More could fill the disk that other tests are using. */
        break;
    case SYS_fcntl:
        if (args[1] == F_SETOWN) args[2] = own_or_no_process();
        break;
    case SYS_kill: case SYS_tkill: case SYS_tgkill: case SYS_rt_sigqueueinfo: case SYS_rt_tgsigqueueinfo:
    case SYS_prlimit64: case SYS_sched_setaffinity: case SYS_sched_setscheduler: case SYS_sched_setparam:
    case SYS_sched_setattr:
        args[0] = own_or_no_process();
    }
    syscall(number, args[0], args[1], args[2], args[3], args[4], args[5]);
}

static void ignore(int sig) {}

static void open_one_of_each(void) {
    int ends[2];
    mkdir("dir", 0755), mkfifo("fifo", 0644), symlink("file", "link"), symlink("loop", "loop");
    symlink("/proc/self", "self");
    close_range(0, ~0U, 0);
    open("file", O_CREAT | O_RDWR, 0644), open("file", O_PATH), open("dir", O_RDONLY);
    open("random_calls.c", O_RDONLY), pipe(ends), memfd_create("memory", 0), posix_openpt(O_RDWR);
    socket(AF_INET, SOCK_STREAM, 0), socket(AF_INET6, SOCK_DGRAM, 0), socket(AF_UNIX, SOCK_DGRAM, 0);
    socketpair(AF_UNIX, SOCK_STREAM, 0, ends), socket(AF_NETLINK, SOCK_RAW, 0);
    syscall(SYS_inotify_init1, 0), listen(socket(AF_INET, SOCK_STREAM, 0), 1);
}

/* A round may wreck or kill its process, so each has its own. A timer ends calls that block. */
int main(int argc, char **argv) {
    int rounds = atoi(argv[2]), whole = 0;
    memory = mmap(NULL, 2 * PAGE * SLOTS, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int slot = 0; slot < SLOTS; slot++) mprotect(memory + (2 * slot + 1) * PAGE, PAGE, PROT_NONE);
    for (int round = 0; round < rounds; round++) {
        int status;
        pid_t child = fork();
        if (child == 0) {
            char folder[32];
            sprintf(folder, "round%d", round);
            mkdir(folder, 0755), chdir(folder), symlink("../random_calls.c", "random_calls.c");
            srandom(atoi(argv[1]) * rounds + round);
            open_one_of_each();
            sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL);
            setitimer(ITIMER_REAL, &(struct itimerval){{0, 5000}, {0, 5000}}, NULL);
            for (int i = 0; i < CALLS_A_ROUND; i++) call(atol(argv[3 + random() % (argc - 3)]));
            _exit(0);
        }
        while (waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status)) kill(child, SIGCONT);
        whole += status == 0;
    }
    printf("%d\n", whole);
}
