# A fixed-address program's heap follows its data and grows far, and its arguments stay readable.
before() {
    gcc -no-pie -x c -o prog - <<'EOF'
#include <stdio.h>
#include <unistd.h>
extern char end;
static void show(const char *path) {
    FILE *file = fopen(path, "r");
    for (int byte; (byte = getc(file)) != EOF;) putchar(byte ? byte : '|');
    puts("");
}
int main(void) {
    char *heap = sbrk(0);
    printf("%d %d\n", heap >= &end, heap - &end < 1l << 31);
    printf("%d\n", sbrk(1l << 30) == heap);
    show("/proc/self/cmdline");
    show("/proc/self/environ");
}
EOF
}
run() {
    env -i ./prog one; env -i A=b ./prog
}
