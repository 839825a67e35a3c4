# A System V segment is shared across fork, counts its users, and goes with the last.
before() {
    gcc -pthread  -x c -o prog - <<'EOF'
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/shm.h>
#include <sys/wait.h>
#include <unistd.h>
static void report(int id) {
    struct shmid_ds ds;
    if (shmctl(id, IPC_STAT, &ds)) dprintf(1, "%s\n", strerrorname_np(errno));
    else dprintf(1, "size %zu, attached %lu, mode %o\n", ds.shm_segsz, ds.shm_nattch, ds.shm_perm.mode);
}
int main(void) {
    int id = shmget(IPC_PRIVATE, 5000, 0640);
    char *first = shmat(id, NULL, 0);
    report(id);
    if (fork() == 0) {
        strcpy(shmat(id, NULL, 0), "from the child");
        report(id);
        _exit(0);
    }
    wait(NULL);
    shmctl(id, IPC_RMID, NULL);
    report(id);
    dprintf(1, "%s, %d\n", first, shmdt(first + 4096));
    dprintf(1, "%d\n", shmdt(first));
    report(id);
}
EOF
}
run() {
    ./prog
}
