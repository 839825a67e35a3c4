# Under a storm of signals, calls that look alike are each made once, no descriptor is left over,
# and every real-time signal arrives in its turn with its value.
before() {
    gcc -pthread -x c -o prog - <<'EOF'
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>
#define MUST(call) if (!(call)) printf("%s: %s\n", #call, strerrorname_np(errno)), fflush(stdout), _exit(1)
enum { SIGNALS = 600 };
static volatile sig_atomic_t next, disorder;
static pid_t parent;
static void counted(int sig, siginfo_t *info, void *context) {
    disorder += info->si_int != next++ || info->si_pid != parent;
}
static void nothing(int sig) {}
static void *work(void *name) {
    for (int round = 0; next < SIGNALS; round++) {
        int fds[4], status;
        sigset_t pending;
        for (int i = 0; i < 2; i++) MUST((mkdir(name, 0755) == 0) == (i == 0));
        for (int i = 0; i < 2; i++) MUST((fds[i] = open(name, O_RDONLY)) >= 0);
        MUST(fds[0] != fds[1] && socketpair(AF_UNIX, SOCK_STREAM, 0, fds + 2) == 0);
        for (int i = 0; i < 4; i++) MUST(close(fds[i]) == 0);
        MUST(rmdir(name) == 0 && (fds[0] = open(name, O_WRONLY | O_CREAT | O_EXCL, 0644)) >= 0);
        MUST(close(fds[0]) == 0 && unlink(name) == 0);
        MUST(sigpending(&pending) == 0 && sigisemptyset(&pending));
        if (round % 8) continue;
        pid_t child;
        MUST(posix_spawn(&child, "/bin/true", NULL, NULL, (char *[]){"true", NULL}, NULL) == 0);
        while (waitpid(child, &status, 0) < 0) MUST(errno == EINTR);
        MUST(status == 0);
    }
    return NULL;
}
int main(void) {
    pthread_t thread;
    pid_t target = parent = getpid();
    sigaction(SIGRTMAX, &(struct sigaction){.sa_sigaction = counted, .sa_flags = SA_SIGINFO}, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = nothing}, NULL);
    pid_t pest = fork();
    for (int i = 0; pest == 0 && i < SIGNALS; i++) {
        siginfo_t info = {.si_code = SI_QUEUE};
        info.si_pid = parent, info.si_int = i;
        syscall(SYS_rt_tgsigqueueinfo, target, target, SIGRTMAX, &info);
        if (i % 3) continue;
        kill(target, SIGUSR1), kill(target, SIGWINCH);
        usleep(2000);
    }
    if (pest == 0) return 0;
    pthread_create(&thread, NULL, work, "other");
    work("main");
    pthread_join(thread, NULL);
    int left = 0;
    for (int fd = 3; fd < 64; fd++) left += fcntl(fd, F_GETFD) >= 0;
    printf("signals %d, out of turn %d, descriptors left %d\n", next, disorder, left);
}
EOF
}
run() {
    ./prog
}
