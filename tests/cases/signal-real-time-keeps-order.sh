# Real-time signals queue in order, with their values and their true sender.
before() {
    gcc -pthread  -x c -o prog - <<'EOF'
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>
static pid_t child;
static void note(int sig, siginfo_t *info, void *context) {
    dprintf(1, "RT+%d value %d, from the child %d\n", sig - SIGRTMIN, info->si_int, info->si_pid == child);
}
int main(void) {
    sigset_t all;
    sigfillset(&all);
    sigaction(SIGRTMAX, &(struct sigaction){.sa_sigaction = note, .sa_mask = all, .sa_flags = SA_SIGINFO}, NULL);
    sigprocmask(SIG_BLOCK, &all, NULL);
    if ((child = fork()) == 0) {
        for (int value = 1; value < 4; value++) sigqueue(getppid(), SIGRTMAX, (union sigval){value});
        kill(getppid(), SIGRTMAX);
        sigprocmask(SIG_UNBLOCK, &all, NULL);
        syscall(SYS_tkill, gettid(), SIGRTMIN + 1);
    }
    int status;
    waitpid(child, &status, 0);
    sigprocmask(SIG_UNBLOCK, &all, NULL);
    dprintf(1, "killed by RT+%d\n", WTERMSIG(status) - SIGRTMIN);
}
EOF
}
run() {
    ./prog
}
