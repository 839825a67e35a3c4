# A program with several names sees the one that it was run by, also through a symlink or a new exec.
before() {
    cp /bin/dash one; ln one two; ln -s two pointer
}
run() {
    ln one three
    for name in one two pointer three one; do
        ./$name -c 'cat one two three >/dev/null; basename "$(readlink /proc/$$/exe)"'
    done
    ./two -c 'exec /proc/self/exe -c "cat one >/dev/null; basename \$(readlink /proc/\$\$/exe)"'
    ./three -c 'mv three four; basename "$(readlink /proc/$$/exe)"' | grep -c '^three'  || true
    for name in one two; do basename "$(readlink /proc/self/fd/0 <$name)"; done
}
