/* race KIND DECOY: one thread keeps changing what another's call names, and the call is repeated.
 * Prints "reached" if a call ever got to the decoy. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

enum { SWAPPED = 100, CALLS = 20000 };

static volatile char path[4096];
static int own, decoy;

/* The path is the decoy's, or with its first byte changed something harmless. */
static void *flip_path(void *harmless) {
    for (;;) {
        path[0] = *(char *)harmless;
        for (volatile int spin = 0; spin < 200; spin++) {}
        path[0] = '/';
        for (volatile int spin = 0; spin < 200; spin++) {}
    }
}

static void *flip_descriptor(void *unused) {
    for (;;) dup2(own, SWAPPED), dup2(decoy, SWAPPED);
    return unused;
}

static void start(void *(*flip)(void *), void *argument) {
    pthread_t thread;
    pthread_create(&thread, NULL, flip, argument);
}

static void race_open(void) {
    char harmless[4096], content[8];
    snprintf(harmless, sizeof harmless, "mkdir -p \"$(dirname '.%s')\"; echo own >'.%s'", path, path);
    pclose(popen(harmless, "r"));
    /* "//x" is absolute, and "./x" is the file just made. */
    memmove((char *)path + 1, (char *)path, strlen((char *)path) + 1);
    start(flip_path, ".");
    for (int i = 0; i < CALLS; i++) {
        int fd = open((char *)path, O_RDONLY);
        if (read(fd, content, 5) == 5 && !memcmp(content, "decoy", 5)) return (void)puts("reached");
        close(fd);
    }
}

/* The decoy is a program that prints "reached" itself. */
static void race_exec(int execs) {
    for (int i = 0; i < execs; i++) {
        if (fork() == 0) {
            int harmless = open("/bin/true", O_RDONLY);
            start(flip_path, "");
            usleep(200);
            for (int tries = 0; tries < 100; tries++)
                execveat(harmless, (char *)path, (char *[]){"x", NULL}, (char *[]){NULL}, AT_EMPTY_PATH);
            _exit(0);
        }
        wait(NULL);
    }
}

/* The test looks at the decoy afterwards. */
static void race_descriptor(void) {
    own = open("own", O_CREAT | O_RDWR, 0600);
    decoy = open((char *)path, O_RDONLY);
    start(flip_descriptor, NULL);
    for (int i = 0; i < CALLS / 10; i++) {
        fchmod(SWAPPED, 0700);
        futimens(SWAPPED, (struct timespec[]){{1, 0}, {1, 0}});
        fsetxattr(SWAPPED, "user.mark", "x", 1, 0);
        flock(SWAPPED, LOCK_EX | LOCK_NB);
    }
}

int main(int argc, char **argv) {
    strcpy((char *)path, argv[2]);
    if (!strcmp(argv[1], "open")) race_open();
    if (!strcmp(argv[1], "exec")) race_exec(atoi(argv[3]));
    if (!strcmp(argv[1], "descriptor")) race_descriptor();
    puts("done");
}
