# flock belongs to the open file: it outlives the process that took it, and a waiter gets it at close.
before() {
    echo data >old
}
run() {
    echo data >new
    for name in old new; do
        exec 9<$name
        flock 9
        flock -n $name true || echo "$name held"
        flock -n 9 && echo "$name ours"
        flock $name echo "$name taken after the close" 9<&- &
        sleep 0.1
        echo "$name closing"
        exec 9<&-
        wait
    done
}
