# ps, pgrep, top, df and free describe the caller's processes, with the guest's paths.
run() {
    cp /bin/sleep nap$$
    ./nap$$ 20 3<case.sh &
    until [ "$(cat /proc/$!/comm)" = nap$$ ] && grep -q libc /proc/$!/maps; do :; done
    ps -o args= -p $! | sed "s/$$//"
    test "$(ps -o ppid=,uid= -p $! | xargs)" = "$$ $(id -u)" && echo "parent and user"
    test "$(pgrep -x nap$$)" = $! && echo pgrep
    top -b -n 1 -p $! | grep -c nap$$
    grep -q " $PWD/nap$$\$" /proc/$!/maps && echo maps
    for link in exe cwd fd/3 root; do readlink /proc/$!/$link | sed "s|$PWD|.|; s/$$//"; done
    grep -E '^(TracerPid|Umask|Threads)' /proc/$!/status
    head -n 2 /proc/$!/fdinfo/3
    kill $!
    df -P . | wc -l
    free | cut -c 1-5
}
