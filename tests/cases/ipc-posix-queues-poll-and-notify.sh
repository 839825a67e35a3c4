# POSIX queues order by priority, poll, time out, outlast their names and tell a subscriber.
before() {
    gcc -pthread -x c -o prog - <<'EOF'
#define _GNU_SOURCE
#include <errno.h>
#include <mqueue.h>
#include <poll.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
static mqd_t queue;
static sem_t told;
static void show(const char *what, long result) {
    struct pollfd ready = {queue, POLLIN | POLLOUT};
    const char *error = result < 0 ? strerrorname_np(errno) : "ok";
    poll(&ready, 1, 0);
    dprintf(1, "%s %s, polls %d\n", what, error, ready.revents);
}
static void take(void) {
    char text[9] = "";
    unsigned priority;
    long size = mq_receive(queue, text, 8, &priority);
    show(text, size);
}
static void post(union sigval value) { sem_post(value.sival_ptr); }
int main(void) {
    char name[32], text[8];
    sprintf(name, "/usrun-test-%d", getpid());
    struct mq_attr size = {.mq_maxmsg = 3, .mq_msgsize = 8};
    queue = mq_open(name, O_CREAT | O_EXCL | O_RDWR, 0600, &size);
    show("again", mq_open(name, O_CREAT | O_EXCL | O_RDWR, 0600, &size));
    mqd_t reader = mq_open(name, O_RDONLY | O_NONBLOCK);
    show("unlink", mq_unlink(name)), show("gone", mq_open(name, O_RDONLY));
    show("empty", mq_receive(reader, text, 8, NULL)), show("no right", mq_send(reader, "", 0, 0));
    show("send", mq_send(queue, "low", 3, 1)), show("send", mq_send(queue, "high", 4, 9));
    show("send", mq_send(queue, "later", 5, 1)), show("long", mq_send(queue, "123456789", 9, 1));
    show("full", mq_timedsend(queue, "", 0, 0, &(struct timespec){1, 0}));
    mq_setattr(reader, &(struct mq_attr){0}, &size);
    dprintf(1, "%ld %ld", size.mq_flags, size.mq_curmsgs);
    mq_getattr(reader, &size);
    dprintf(1, " %ld\n", size.mq_flags);
    take(), take(), take();
    if (fork() == 0) usleep(20000), _exit(mq_send(queue, "waited", 6, 0));
    take(), wait(NULL);

    sigset_t set;
    sigemptyset(&set), sigaddset(&set, SIGUSR1), sigprocmask(SIG_BLOCK, &set, NULL);
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1, .sigev_value.sival_int = 42};
    show("subscribe", mq_notify(queue, &event)), show("twice", mq_notify(queue, &event));
    mq_send(queue, "signal", 6, 0);
    sigset_t pending;
    sigpending(&pending);
    siginfo_t info;
    sigwaitinfo(&set, &info);
    dprintf(1, "%d %d %d %d\n", sigismember(&pending, SIGUSR1), info.si_code, info.si_int, info.si_pid == getpid());
    take();
    sem_init(&told, 0, 0);
    mq_notify(queue, &(struct sigevent){.sigev_notify = SIGEV_THREAD, .sigev_notify_function = post, .sigev_value.sival_ptr = &told});
    mq_send(queue, "thread", 6, 0), sem_wait(&told), take();
}
EOF
}
run() {
    ./prog
}
