# A signal to a group whose founder is gone misses no child that is born meanwhile.
before() {
    gcc -x c -o prog - <<'EOF'
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>
int main(void) {
    for (int round = 0; round < 4; round++) {
        int alive[2];
        pipe(alive);
        pid_t founder = fork();
        if (founder == 0) {
            setpgid(0, 0);
            if (fork() == 0)
                for (int i = 0; i < 300 && fork() != 0; i++) usleep(500);
            else _exit(0);
            alarm(60), pause();
        }
        close(alive[1]), waitpid(founder, NULL, 0), usleep(30000);
        kill(-founder, round % 2 ? SIGTERM : SIGKILL);
        printf("all gone %d\n", poll(&(struct pollfd){alive[0]}, 1, 20000));
    }
}
EOF
}
run() {
    ./prog
}
