# System V semaphores block, time out, are undone at exit, and wake waiters when removed.
before() {
    gcc -pthread  -x c -o prog - <<'EOF'
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/sem.h>
#include <sys/wait.h>
#include <unistd.h>
static int id;
static void show(const char *what, int result) {
    dprintf(1, "%s %s\n", what, result ? strerrorname_np(errno) : "ok");
}
static void await_waiter(void) {
    for (int i = 0; i < 5000 && semctl(id, 0, GETNCNT) == 0; i++) usleep(1000);
}
int main(void) {
    struct sembuf take = {0, -1, SEM_UNDO}, give = {0, 1, 0}, both[] = {{1, 1, 0}, {0, -1, IPC_NOWAIT}};
    id = semget(IPC_PRIVATE, 2, 0600);
    show("all or none", semop(id, both, 2));
    show("timed", semtimedop(id, &take, 1, &(struct timespec){0, 20000000}));
    if (fork() == 0) show("woken", semop(id, &take, 1)), _exit(0);
    await_waiter();
    semop(id, &give, 1);
    wait(NULL);
    dprintf(1, "values %d %d\n", semctl(id, 0, GETVAL), semctl(id, 1, GETVAL));
    semctl(id, 0, SETVAL, 0);
    if (fork() == 0) show("removed", semop(id, &take, 1)), _exit(0);
    await_waiter();
    semctl(id, 0, IPC_RMID);
    wait(NULL);
}
EOF
}
run() {
    ./prog
}
