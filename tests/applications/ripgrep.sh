# ripgrep searches a tree with several threads, and minds .ignore.
for n in $(seq 30); do mkdir d$n; seq 100 >d$n/numbers; done
echo d7 >.ignore
test "$(rg -j4 -l '^42$' . | wc -l)" = 29
rg -q 'EISDIR' /usr/include/asm-generic
