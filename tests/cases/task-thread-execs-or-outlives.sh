# A thread may outlive the first one, keep using files, and then exec under the process's id.
before() {
    gcc -pthread  -x c -o prog - <<'EOF'
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>
static void *idle(void *unused) { return pause(), unused; }
static void *work(void *first) {
    char script[64];
    pthread_join(*(pthread_t *)first, NULL);
    mkdir("dir", 0755);
    int dir = open("dir", O_RDONLY);
    for (int i = 0; i < 2000; i++) closedir(opendir("."));
    dprintf(1, "fchdir %d\n", fchdir(dir));
    sprintf(script, "test $$ = %d && basename $(pwd -P)", getpid());
    execl("/bin/sh", "sh", "-c", script, NULL);
    return NULL;
}
int main(void) {
    static pthread_t first, other;
    first = pthread_self();
    pthread_create(&other, NULL, idle, NULL);
    pthread_create(&other, NULL, work, &first);
    pthread_exit(NULL);
}
EOF
}
run() {
    ./prog
}
