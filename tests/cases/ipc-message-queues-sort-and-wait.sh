# System V queues pick messages by type, fill up, and end a wait at a signal or their removal.
before() {
    gcc -x c -o prog - <<'EOF'
#define _GNU_SOURCE
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/msg.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>
static int id;
static struct { long kind; char text[8192]; } message;
static void put(long kind, size_t size, int flags) {
    message.kind = kind;
    if (msgsnd(id, &message, size, flags)) dprintf(1, "send %s\n", strerrorname_np(errno));
}
static void get(long kind, size_t room, int flags) {
    long size = msgrcv(id, &message, room, kind, flags);
    size < 0 ? dprintf(1, "%s\n", strerrorname_np(errno)) : dprintf(1, "%ld: %ld\n", message.kind, size);
}
static void nothing(int signal) {}
int main(void) {
    id = msgget(IPC_PRIVATE, 0600);
    put(3, 1, 0), put(2, 2, 0), put(1, 3, 0), put(2, 4, 0), put(0, 1, 0), put(1, 8193, 0);
    struct msqid_ds status;
    msgctl(id, IPC_STAT, &status);
    dprintf(1, "%lu %lu %d\n", status.msg_qnum, status.msg_cbytes, status.msg_lspid == getpid());
    get(-2, 9, 0), get(3, 9, MSG_EXCEPT), get(2, 1, 0), get(2, 1, MSG_NOERROR), get(0, 9, 0), get(0, 9, IPC_NOWAIT);
    put(1, 8192, 0), put(1, 8192, 0), put(1, 1, IPC_NOWAIT);
    if (fork() == 0) put(7, 5, 0), _exit(0);
    get(1, 8192, 0), get(7, 9, 0), wait(NULL);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = nothing, .sa_flags = SA_RESTART}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 50000}, {0, 50000}}, NULL);
    get(9, 9, 0);
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    if (fork() == 0) _exit(msgrcv(id, &message, 9, 9, 0) < 0 && (errno == EIDRM || errno == EINVAL));
    usleep(50000);
    msgctl(id, IPC_RMID, NULL);
    int end;
    wait(&end);
    dprintf(1, "removed %d\n", WEXITSTATUS(end));
}
EOF
}
run() {
    ./prog
}
