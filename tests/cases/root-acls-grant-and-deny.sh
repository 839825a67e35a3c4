# An ACL opens a file or a folder to one user and closes it to another, within its mask.
run() {
    mkdir folder; echo text >folder/file
    python3 -c 'import os, struct
entries = [(1, 7, -1), (2, 7, 5), (2, 0, 6), (4, 0, -1), (16, 7, -1), (32, 5, -1)]
for path in "folder", "folder/file":
    os.setxattr(path, "system.posix_acl_access", b"\2\0\0\0" + b"".join(struct.pack("<HHi", *it) for it in entries))'
    try() { setpriv --reuid=$1 --regid=$1 --clear-groups sh -c "$2" >/dev/null 2>&1 && printf y || printf n; }
    for user in 5 6 7; do try $user 'cat folder/file'; try $user 'echo >>folder/file'; try $user 'touch folder/new'; echo; done
    chmod g-w folder/file
    try 5 'cat folder/file'; try 5 'echo >>folder/file'; echo
}
expected() {
    printf '%s\n' yyy nnn ynn yn
}
