# An open that fails with EMFILE neither truncates nor creates.
before() {
    echo kept >data
}
run() {
    python3 - <<'END'
import os, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (16, 16))
for number in range(3, 16):
    os.dup2(0, number)
for name, mode in [("data", "w"), ("lock", "x")]:
    try:
        open(name, mode)
    except OSError as error:
        print(error.strerror)
os.close(9)
open("made", "x").close()
END
    cat data
    ls
}
