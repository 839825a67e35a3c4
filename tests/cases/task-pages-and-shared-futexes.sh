# mincore tells which pages were touched, and a waiter that is requeued between processes wakes.
before() {
    gcc -x c -o prog - <<'EOF'
#include <errno.h>
#include <linux/futex.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>
int main(void) {
    unsigned char seen[2];
    int *words = mmap(0, 2 * getpagesize(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    words[0] = 0;
    printf("%d ", mincore(words, 2 * getpagesize(), seen));
    printf("%d %d\n", seen[0] & 1, seen[1] & 1);
    fflush(stdout);
    if (fork() == 0) _exit(syscall(SYS_futex, words, FUTEX_WAIT, 0, NULL));
    printf("%d\n", syscall(SYS_futex, words, FUTEX_CMP_REQUEUE, 0, 1, words + 1, 5) < 0 && errno == EAGAIN);
    for (int tries = 0; tries < 5000 && syscall(SYS_futex, words, FUTEX_CMP_REQUEUE, 0, 1, words + 1, 0) == 0; tries++) usleep(1000);
    syscall(SYS_futex, words + 1, FUTEX_WAKE, 1);
    int end;
    wait(&end);
    printf("%d\n", end);
}
EOF
}
run() {
    ./prog
}
