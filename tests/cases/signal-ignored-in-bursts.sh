# Ignored signals that arrive together neither end a wait nor lose or repeat what is written.
before() {
    gcc -x c -o prog - <<'EOF'
#include <signal.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>
enum { PARTS = 200, PART = 5000 };
static unsigned data[PARTS * PART];
int main(void) {
    int ends[2], failed = 0, epoll = epoll_create1(0);
    struct epoll_event event;
    struct iovec parts[PARTS];
    pid_t parent = getpid();
    signal(SIGUSR1, SIG_IGN);
    pid_t pest = fork();
    for (int i = 0; pest == 0 && i < 20000; i++) {
        kill(parent, SIGUSR1), kill(parent, SIGWINCH), kill(parent, SIGURG);
        usleep(1000);
    }
    if (pest == 0) return 0;
    for (int i = 0; i < 30; i++) failed += epoll_wait(epoll, &event, 1, 10) != 0;
    printf("failed waits %d\n", failed);
    fflush(stdout);

    pipe(ends);
    pid_t reader = fork();
    if (reader == 0) {
        close(ends[1]);
        FILE *input = fdopen(ends[0], "r");
        unsigned next = 0, word;
        while (fread(&word, sizeof word, 1, input) == 1 && word == next)
            if (++next % PART == 0) usleep(1000);
        printf("read in order %u\n", next);
        return 0;
    }
    close(ends[0]);
    for (int i = 0; i < PARTS * PART; i++) data[i] = i;
    for (int i = 0; i < PARTS; i++) parts[i] = (struct iovec){data + i * PART, PART * sizeof *data};
    ssize_t written = writev(ends[1], parts, PARTS);
    close(ends[1]);
    waitpid(reader, 0, 0);
    printf("written %zd\n", written);
    kill(pest, SIGKILL);
}
EOF
}
run() {
    ./prog
}
