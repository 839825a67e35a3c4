# A handler learns the sender's process and user, also of a signal to a group whose founder is gone.
before() {
    gcc -x c -o prog - <<'EOF'
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>
static volatile pid_t sender, user;
static void note(int sig, siginfo_t *info, void *context) { sender = info->si_pid, user = info->si_uid; }
int main(void) {
    sigset_t all, none;
    sigfillset(&all), sigemptyset(&none), sigprocmask(SIG_BLOCK, &all, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_sigaction = note, .sa_flags = SA_SIGINFO}, NULL);
    pid_t founder = fork(), member;
    if (founder == 0) pause();
    setpgid(founder, founder);
    if ((member = fork()) == 0) {
        sigsuspend(&none);
        return printf("from the parent %d, uid %d\n", sender == getppid(), user) < 0;
    }
    setpgid(member, founder), kill(founder, SIGKILL), waitpid(founder, NULL, 0);
    setresuid(7, 0, 0), kill(-founder, SIGUSR1), waitpid(member, NULL, 0);
    sigaction(SIGCHLD, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
    sigaction(SIGCHLD, &(struct sigaction){.sa_sigaction = note, .sa_flags = SA_SIGINFO}, NULL);
    if (fork() == 0) _exit(setuid(1234));
    sigsuspend(&none);
    printf("child's uid %d\n", user);
    printf("nobody left %d\n", kill(-founder, SIGUSR1));
}
EOF
}
run() {
    ./prog
}
expected() {
    printf 'from the parent 1, uid 7\nchild\047s uid 1234\nnobody left -1\n'
}
