# Root gives files away and becomes other users, who have only their own rights.
run() {
    mkdir -m 1777 shared
    cd shared
    echo secret >roots
    chmod 600 roots
    as() { user=$1; shift; setpriv --reuid=$user --regid=$user --groups=7 "$@" 2>/dev/null; }
    as 5 sh -c 'id -u; id -G; touch five; echo piped | cat /dev/stdin'
    as 5 cat roots || echo "cannot read"
    as 6 rm -f five || echo "cannot remove"
    as 5 setpriv --reuid=0 true || echo "cannot return"
    as 5 kill -0 $$ || echo "cannot signal"
    chown 5:9 roots
    as 5 cat roots
    stat -c '%n %u:%g' five roots ../case.sh
}
expected() {
    printf '%s\n' 5 '5 7' piped 'cannot read' 'cannot remove' 'cannot return' 'cannot signal' secret \
        'five 5:5' 'roots 5:9' '../case.sh 0:0'
}
