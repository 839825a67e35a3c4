// What a program may do at and around a patched syscall site. Each part prints what it does natively.
//
// patched PART [yes]: with the last, it fails unless its own site has been patched.

#define _GNU_SOURCE
#include <dirent.h>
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
#include <sys/time.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>
#include <unwind.h>

#define CHECK(condition) ((condition) ? 0 : (printf("line %d: %s\n", __LINE__, #condition), exit(1), 0))
// Without this, arm64's linker gives the local symbols of the assembly one entry in the GOT.
#define LOCAL extern __attribute__((visibility("hidden")))
// Any kernel's page size divides PAGE.
enum { PAGE = 65536, ENOUGH = 300, SIGNALS = 400 };

// long stat_on(path, out, stack): stat on that stack, with every other register, the flags and the
// red zone set to known values. Returns 1 if any of them has changed.
LOCAL long stat_on(const char *path, struct stat *out, char *stack);
LOCAL const unsigned char stat_site[];

// As in Go, this site has only short instructions and padding behind its function, or on arm64 takes
// its number from the stack.
LOCAL long short_stat(const char *path, struct stat *out, long number);
LOCAL const unsigned char short_site[], short_end[];

#ifdef __x86_64__
asm("stat_on:\n"
    ".irp r, rbx, rbp, r12, r13, r14, r15\n push %\\r\n .endr\n"
    "xchg %rdx, %rsp\n push %rdx\n push %rdi\n push %rsi\n"
    ".irp r, rbx, rbp, rdx, r8, r9, r10, r12, r13, r14, r15\n mov %rdi, %\\r\n .endr\n"
    ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n movq %rdi, %xmm\\n\n mov %rdi, -8-8*\\n(%rsp)\n .endr\n"
    "stc\n"
    "stat_site: mov $4, %eax\n syscall\n"
    "jnc 2f\n cmp (%rsp), %rsi\n jne 2f\n"
    ".irp r, rdi, rbx, rbp, rdx, r8, r9, r10, r12, r13, r14, r15\n cmp 8(%rsp), %\\r\n jne 2f\n .endr\n"
    ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n movq %xmm\\n, %rcx\n cmp %rcx, %rdi\n jne 2f\n"
    " cmp -8-8*\\n(%rsp), %rdi\n jne 2f\n .endr\n"
    "1: mov 16(%rsp), %rsp\n"
    ".irp r, r15, r14, r13, r12, rbp, rbx\n pop %\\r\n .endr\n ret\n"
    "2: mov $1, %eax\n jmp 1b");
asm(".balign 256, 0x90\n .fill 200, 1, 0x90\n"
    "short_stat: short_site: mov %rdx, %rax\n syscall\n ret\n short_end: .fill 8, 1, 0xcc");
static const unsigned char STAT_CODE[] = {0xb8, 4, 0, 0, 0, 0x0f, 0x05, 0xc3};
#define STAT_NUMBER SYS_stat
#define PLACE(context) ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP]
#define IS_JUMP(site) (site[0] == 0xe9 || site[0] == 0xeb)
#define SET_STEPPING(is_on) asm volatile("pushfq; andq $~0x100, (%%rsp); orq %0, (%%rsp); popfq" :: "i"(is_on << 8))
#else
#define KEPT "4,5,6,7,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30"
#define VECTORS "0,1,2,3,4,5,6,7,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31"
#define CALLERS(op) ".irp n, 19,20,21,22,23,24,25,26,27,28,29,30\n" op " x\\n, [sp, 8 * (\\n - 19)]\n .endr\n"
#define SET_UP_CALL "mov x2, x1\n mov x1, x0\n mov x0, -100\n mov x3, 0\n"
asm(".balign 4\n stat_on: sub sp, sp, 96\n" CALLERS("str")
    "mov x9, sp\n mov sp, x2\n stp x9, x1, [sp, -16]!\n stur x0, [sp, -8]\n"
    ".irp n, " KEPT "\n mov x\\n, x0\n .endr\n"
    ".irp n, " VECTORS "\n dup v\\n\\().2d, x0\n .endr\n"
    SET_UP_CALL "cmp x3, 1\n"
    "stat_site: mov x8, 79\n svc 0\n"
    "b.pl 2f\n cbnz x3, 2f\n cmp x8, 79\n b.ne 2f\n ldr x3, [sp, 8]\n cmp x2, x3\n b.ne 2f\n"
    "ldur x3, [sp, -8]\n .irp n, 3," KEPT "\n cmp x\\n, x1\n b.ne 2f\n .endr\n"
    ".irp n, " VECTORS "\n mov x3, v\\n\\().d[1]\n cmp x3, x1\n b.ne 2f\n .endr\n"
    "1: ldr x9, [sp]\n mov sp, x9\n" CALLERS("ldr") "add sp, sp, 96\n ret\n"
    "2: mov x0, 1\n b 1b\n"
    "short_stat: str x2, [sp, -16]!\n" SET_UP_CALL
    "short_site: ldr x8, [sp]\n svc 0\n add sp, sp, 16\n ret\n short_end: nop");
static const unsigned STAT_CODE[] = {0xaa0103e2, 0xaa0003e1, 0x92800c60, 0xd2800003, 0xd28009e8, 0xd4000001, 0xd65f03c0};
#define STAT_NUMBER SYS_newfstatat
#define PLACE(context) ((ucontext_t *)context)->uc_mcontext.pc
#define IS_JUMP(site) (site[3] >> 2 == 5)
// A program cannot step through itself.
#define SET_STEPPING(is_on)
#endif

static char roomy[1 << 16] __attribute__((aligned(16)));
static struct stat status;
static volatile int signals, strays;

static long own_stat(const char *path, struct stat *out) { return stat_on(path, out, roomy + sizeof roomy); }

static void (*volatile storm_handler)(int, siginfo_t *, void *);

static void set_alarm(void) { setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {0, 500}}, NULL); }

// With a periodic timer, a slow machine would run nothing but handlers.
static void on_alarm(int signal, siginfo_t *info, void *context) {
    if (storm_handler) storm_handler(signal, info, context);
    set_alarm();
}

// The handler sees no signal that arrives inside the C library's setitimer.
static void storm(void (*handler)(int, siginfo_t *, void *), int flags) {
    sigaction(SIGALRM, &(struct sigaction){.sa_sigaction = on_alarm, .sa_flags = SA_SIGINFO | flags}, NULL);
    set_alarm();
    storm_handler = handler;
}

static void note_place(int signal, siginfo_t *info, void *context) {
    extern const char __executable_start[], etext[];
    const char *at = (const char *)PLACE(context);
    strays += ++signals < SIGNALS && (at < __executable_start || at >= etext);
}

// As in Go: handlers have a stack of their own, and the thread's has a few hundred bytes left.
static void registers(void) {
    static char for_handlers[1 << 16], small[PAGE] __attribute__((aligned(16)));
    sigaltstack(&(stack_t){for_handlers, 0, sizeof for_handlers}, NULL);
    storm(note_place, SA_ONSTACK);
    while (signals < SIGNALS) {
        status.st_size = 0;
        CHECK(stat_on("file", &status, small + PAGE) == 0 && status.st_size == 5);
        CHECK(stat_on("missing", &status, small + PAGE) == -ENOENT);
    }
    for (int at = 0; at < PAGE - 320; at++) CHECK(small[at] == 0);
    CHECK(strays == 0);
}

static void faults(void) {
    char *pages = mmap(NULL, 3 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *cut = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, memfd_create("empty", 0), 0);
    mprotect(pages + PAGE, PAGE, PROT_NONE), mprotect(pages + 2 * PAGE, PAGE, PROT_READ);
    char *endless = memcpy(pages + PAGE - 4, "file", 4);
    const char *paths[] = {NULL, endless, cut, (char *)(1L << 62)};
    char *outs[] = {NULL, pages + PAGE - 64, pages + 2 * PAGE, cut};
    for (int turn = 0; turn < 100; turn++) {
        CHECK(own_stat("file", &status) == 0);
        CHECK(own_stat(paths[turn % 4], &status) == -EFAULT);
        CHECK(own_stat("file", (struct stat *)outs[turn % 4]) == -EFAULT);
        memcpy(endless, "file", 4);
        // The path is read before anything is written.
        CHECK(own_stat(strcpy(pages + 8, "file"), (struct stat *)pages) == 0);
    }
    // A null pointer makes no fault, which would unblock the signal.
    sigset_t blocked;
    sigfillset(&blocked), sigprocmask(SIG_BLOCK, &blocked, NULL);
    CHECK(own_stat((char *)8, &status) == -EFAULT && own_stat("file", (void *)8) == -EFAULT);
    sigprocmask(SIG_UNBLOCK, &blocked, &blocked);
    CHECK(sigismember(&blocked, SIGSEGV));
    // With no room on the stack at all.
    CHECK(stat_on("file", &status, pages + 32 + 128) == 0);
}

static void unwinding(void);

static _Unwind_Reason_Code find_caller(struct _Unwind_Context *context, void *found) {
    *(int *)found |= _Unwind_GetRegionStart(context) == (_Unwind_Ptr)unwinding;
    return _URC_NO_REASON;
}

static void trace_back(int signal, siginfo_t *info, void *context) {
    int found = 0;
    _Unwind_Backtrace(find_caller, &found);
    strays += signals++ < SIGNALS && !found;
}

static __attribute__((noinline)) void unwinding(void) {
    storm(trace_back, 0);
    while (signals < SIGNALS) CHECK(stat("file", &status) == 0 && open("missing", 0) < 0);
    CHECK(strays == 0);
}

static void clean_up(int *unused) { signals++; }

static void *open_for_ever(void *started) {
    // With -fexceptions, only an unwinder that gets through every frame runs this.
    int guard __attribute__((cleanup(clean_up))) = 0;
    for (;; ++*(volatile int *)started) open("missing", 0);
}

static void cancellation(void) {
    for (int turn = 0; turn < 50; turn++) {
        volatile int calls = 0;
        pthread_t thread;
        pthread_create(&thread, NULL, open_for_ever, (void *)&calls);
        while (calls < ENOUGH) usleep(50);
        pthread_cancel(thread), pthread_join(thread, NULL);
        CHECK(signals == turn + 1);
    }
}

static void shared_memory(void) {
    for (int turn = 0; turn < 20; turn++) {
        volatile long inside = 1, outside = 1;
        if (vfork() == 0) {
            chdir("folder");
            for (int again = 0; again < 3; again++) inside = own_stat("1", &status), outside = own_stat("file", &status);
            _exit(0);
        }
        wait(NULL);
        CHECK(inside == 0 && outside == -ENOENT);
        CHECK(own_stat("file", &status) == 0 && own_stat("1", &status) == -ENOENT);
    }
}

// Code that a program has made is its own to read, move and rewrite.
static void generated_code(void) {
    for (int is_file = 0; is_file < 2; is_file++) {
        int fd = memfd_create("code", 0);
        unsigned char expected[PAGE];
        memcpy(memset(expected, 0x90, PAGE) + 200, STAT_CODE, sizeof STAT_CODE);
        write(fd, expected, PAGE);
        unsigned char *code = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | (is_file ? 0 : MAP_ANONYMOUS), fd, 0);
        memcpy(code, expected, PAGE), mprotect(code, PAGE, PROT_READ | PROT_EXEC);
        for (int turn = 0; turn < ENOUGH; turn++) CHECK(((long (*)(char *, void *))(code + 200))("file", &status) == 0);
        CHECK(memcmp(code, expected, PAGE) == 0);
    }
}

static void *count_bytes(void *fd) {
    char entries[8192];
    long total = 0;
    for (long length; (length = getdents64((long)fd, entries, sizeof entries)) > 0;) total += length;
    return (void *)total;
}

static void count(int signal, siginfo_t *info, void *context) { signals++; }

// Each entry comes once, under signals, to two readers, and after a seek.
static void listings(void) {
    long fd = open("folder", O_DIRECTORY), whole = (long)count_bytes((void *)fd);
    close(fd);
    storm(count, SA_RESTART);
    for (int turn = 0; turn < ENOUGH; turn++) {
        pthread_t thread;
        void *others = 0;
        fd = open("folder", O_DIRECTORY);
        CHECK(lseek(fd, 0, SEEK_CUR) == 0 && fcntl(fd, F_GETSIG) == 0);
        if (turn % 4 == 0) pthread_create(&thread, NULL, count_bytes, (void *)fd);
        long own = (long)count_bytes((void *)fd);
        if (turn % 4 == 0) pthread_join(thread, &others);
        CHECK(own + (long)others == whole);
        for (int again = 0; again < 20; again++) CHECK(lseek(fd, 0, SEEK_SET) == 0 && (long)count_bytes((void *)fd) == whole);
        close(fd);
    }
    DIR *folder = opendir("folder");
    readdir(folder), readdir(folder);
    long place = telldir(folder);
    char *next = strdup(readdir(folder)->d_name);
    seekdir(folder, place);
    CHECK(strcmp(readdir(folder)->d_name, next) == 0);

    // A signal number is the program's to set, and makes no directory of a pipe.
    int ends[2];
    pipe(ends);
    CHECK(fcntl(dirfd(folder), F_SETSIG, 7) == 0 && fcntl(dirfd(folder), F_GETSIG) == 7);
    for (int signal = 1; signal <= 64; signal++) {
        CHECK(fcntl(ends[0], F_SETSIG, signal) == 0 && fcntl(ends[0], F_GETSIG) == signal);
        CHECK(fstatat(dirfd(folder), "1", &status, 0) == 0 && fstatat(ends[0], "1", &status, 0) < 0);
    }
}

static void note_padding(int signal, siginfo_t *info, void *context) {
    note_place(signal, info, context);
    strays += PLACE(context) == (long)short_end;
}

static void two_jumps(void) {
    for (int turn = 0; turn < ENOUGH; turn++) CHECK(short_stat("file", &status, STAT_NUMBER) == 0);
    CHECK(IS_JUMP(short_site) == IS_JUMP(stat_site));
    storm(note_padding, 0);
    while (signals < SIGNALS) CHECK(short_stat("missing", &status, STAT_NUMBER) == -ENOENT);
    CHECK(strays == 0);

    // A program that steps through itself gets past it too.
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = count, .sa_flags = SA_SIGINFO}, NULL);
    SET_STEPPING(1);
    long result = short_stat("file", &status, STAT_NUMBER);
    SET_STEPPING(0);
    CHECK(result == 0);
}

int main(int count, char **args) {
    const struct { const char *name; void (*run)(void); } parts[] = {
        {"registers", registers}, {"faults", faults}, {"unwinding", unwinding},
        {"cancellation", cancellation}, {"vfork", shared_memory}, {"jit", generated_code},
        {"listings", listings}, {"jumps", two_jumps},
    };
    for (int turn = 0; turn < ENOUGH; turn++) {
        CHECK(own_stat("file", &status) == 0 && stat("file", &status) == 0 && open("missing", 0) < 0);
    }
    CHECK(IS_JUMP(stat_site) == (count > 2));
    for (int part = 0; part < sizeof parts / sizeof *parts; part++) {
        if (strcmp(parts[part].name, args[1]) == 0) return parts[part].run(), puts("holds") < 0;
    }
    return 1;
}
