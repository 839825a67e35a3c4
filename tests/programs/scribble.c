// A guest that turns on the table of answers and on its own patches.
//
// scribble write:       writes to the table in every way, and then to its own copy and its patches
// scribble search:      asks about a file in a folder that it may not read, and looks for the other
// scribble read NAME:   as root, asks about private/NAME; then as nobody, looks for NAME in the table

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static char *table;
static size_t size;
static struct stat status;

static void ask_often(const char *path) {
    for (int turn = 0; turn < 300; turn++) stat(path, &status);
}

// It is the one large mapping that can only be read and has no name.
static void find_table(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[512], rights[5], name;
    unsigned long start, end;
    while (fgets(line, sizeof line, maps)) {
        int fields = sscanf(line, "%lx-%lx %4s %*s %*s %*s %c", &start, &end, rights, &name);
        if (fields == 3 && strcmp(rights, "r--p") == 0 && end - start > 1 << 20) table = (char *)start, size = end - start;
    }
    if (!table) exit(2);
}

static const char *has(const char *text) { return memmem(table, size, text, strlen(text)) ? "yes" : "no"; }

static void write_everywhere(void) {
    ask_often("file");
    if (fork() == 0) {
        printf("removed: %d\n", madvise(table, size, MADV_REMOVE) == 0);
        printf("doubled: %d\n", mremap(table, 0, size, MREMAP_MAYMOVE) != MAP_FAILED);
        fflush(stdout);
        mprotect(table, size, PROT_READ | PROT_WRITE);
        for (char *at = table; (at = memmem(at, table + size - at, "file", 4));) memcpy(at, "evil", 4);
        for (size_t at = 8; at < size; at += 1 + rand() % 64) table[at] = rand();
        for (int turn = 0; turn < 100; turn++) stat("file", &status), stat(".env", &status);
        printf("opened: %d\n", open(".env", 0) >= 0);
        fflush(stdout);
        // Whatever this does, it does to itself.
        char *page = (char *)((long)fstatat & -getpagesize());
        mprotect(page, 2 * getpagesize(), PROT_READ | PROT_WRITE | PROT_EXEC);
#ifdef __aarch64__
        for (unsigned *at = (unsigned *)page; at < (unsigned *)page + getpagesize() / 2; at++) *at += *at >> 26 == 5;
#else
        for (char *at = page; (at = memchr(at, 0xe9, page + 8000 - at)); at += 5) at[1] += 3;
#endif
        alarm(5), ask_often("file"), _exit(0);
    }
    wait(NULL);
    printf("others see: %s\n", has("evil"));
    printf("size: %ld\n", stat("file", &status) ? -1 : status.st_size);
}

static void read_as_nobody(const char *name) {
    char path[256];
    int to_child[2], to_parent[2];
    snprintf(path, sizeof path, "private/%s", name);
    pipe(to_child), pipe(to_parent);
    ask_often(path);
    printf("alone: %s\n", has(name));
    fflush(stdout);
    if (fork() == 0) {
        if (setgid(65534) || setuid(65534)) exit(2);
        printf("after setuid: %s\n", has(name));
        write(to_parent[1], "", 1), read(to_child[0], path + 255, 1);
        ask_often(path);
        printf("beside root: %s, %s\n", has(name), stat(path, &status) ? strerror(errno) : "found");
        exit(0);
    }
    read(to_parent[0], path + 255, 1);
    for (int turn = 0; turn < 5; turn++) ask_often(path), usleep(50000);
    write(to_child[1], "", 1), wait(NULL);
    for (int turn = 0; turn < 600 && *has(name) == 'n'; turn++) ask_often(path), usleep(50000);
    printf("alone again: %s\n", has(name));
}

int main(int count, char **args) {
    find_table();
    if (strcmp(args[1], "search") == 0) {
        // An open file's status is not published, so each of these makes a trip.
        int fd = open("private/known-name", O_RDONLY);
        for (int turn = 0; turn < 600 && *has("known-name") == 'n'; turn++) ask_often("."), usleep(50000), stat("private/known-name", &status);
        ask_often("private/known-name");
        return printf("known: %s, other: %s\n", has("known-name"), has("decoy-name")) < 0 || fd < 0;
    }
    count > 2 ? read_as_nobody(args[2]) : write_everywhere();
    return 0;
}
