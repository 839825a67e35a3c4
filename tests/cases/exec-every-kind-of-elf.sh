# Static and dynamic programs, PIE or not, start with a true auxiliary vector and zeroed memory.
before() {
    cat >prog.c <<'EOF'
#include <elf.h>
#include <stdio.h>
#include <sys/auxv.h>
#include <unistd.h>
extern char _start[];
extern const Elf64_Ehdr __ehdr_start;
char set = 1, zeros[1 << 20];
int main(void) {
    Elf64_auxv_t entry;
    int nonzero = 0, agrees = 0;
    for (size_t i = 0; i < sizeof zeros; i++) nonzero += zeros[i] != 0;
    for (FILE *auxv = fopen("/proc/self/auxv", "r"); fread(&entry, sizeof entry, 1, auxv);)
        agrees += entry.a_type == AT_ENTRY && entry.a_un.a_val == (unsigned long)_start;
    printf("%s %d %d ", (char *)getauxval(AT_EXECFN), nonzero, agrees);
    printf("%d ", getauxval(AT_PHDR) == (unsigned long)&__ehdr_start + __ehdr_start.e_phoff);
    printf("%d %d\n", getauxval(AT_BASE) != 0, getauxval(AT_EUID) == geteuid());
}
EOF
}
run() {
    for kind in -pie -no-pie -static -static-pie -Wl,-z,max-page-size=0x200000 -Wl,-z,execstack; do
        gcc $kind -o prog prog.c
        ./prog
    done
}
