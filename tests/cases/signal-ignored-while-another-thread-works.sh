# After an ignored signal, a write and a wait still go on while another thread asks about files.
before() {
    gcc -pthread -x c -o prog - <<'EOF'
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/stat.h>
#include <unistd.h>
static char data[1 << 20];
static int ends[2], done[2];
static void *writer(void *unused) {
    long written = write(ends[1], data, sizeof data);
    close(ends[1]);
    return (void *)written;
}
static void *waiter(void *unused) {
    struct epoll_event event = {EPOLLIN};
    int epoll = epoll_create1(0);
    epoll_ctl(epoll, EPOLL_CTL_ADD, done[0], &event);
    return (void *)(long)epoll_wait(epoll, &event, 1, 100000);
}
int main(void) {
    pthread_t threads[2];
    struct stat status;
    void *result;
    pipe(ends), pipe(done);
    pthread_create(&threads[0], NULL, writer, NULL);
    pthread_create(&threads[1], NULL, waiter, NULL);
    usleep(100000);
    for (int i = 0; i < 2; i++) pthread_kill(threads[i], SIGWINCH);
    usleep(100000);
    for (int i = 0; i < 300; i++) stat("prog", &status);
    while (read(ends[0], data, 65536) > 0) {}
    close(done[1]);
    for (int i = 0; i < 2; i++) pthread_join(threads[i], &result), printf("%ld\n", (long)result);
}
EOF
}
run() {
    ./prog
}
