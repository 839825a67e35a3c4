# An ignored signal neither ends epoll_wait nor cuts a blocking write short.
before() {
    gcc -pthread  -x c -o prog - <<'EOF'
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>
static char data[1 << 20];
int main(void) {
    int ends[2];
    struct epoll_event event;
    pid_t parent = getpid();
    signal(SIGUSR1, SIG_IGN);
    pipe(ends);
    pid_t pest = fork();
    for (int i = 0; pest == 0 && i < 2000; i++) {
        kill(parent, i % 2 ? SIGUSR1 : SIGWINCH);
        usleep(5000);
    }
    if (pest == 0) return 0;
    printf("epoll_wait %d\n", epoll_wait(epoll_create1(0), &event, 1, 100));
    if (fork() == 0) {
        close(ends[1]);
        while (read(ends[0], data, 65536) > 0) usleep(3000);
        _exit(0);
    }
    printf("write %zd\n", write(ends[1], data, sizeof data));
    struct iovec parts[] = {{data, 300000}, {data, 0}, {data, 400000}};
    printf("writev %zd\n", writev(ends[1], parts, 3));
    kill(pest, SIGKILL);
}
EOF
}
run() {
    ./prog
}
