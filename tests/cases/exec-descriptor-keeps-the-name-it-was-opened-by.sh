# A program with several names that is run through a descriptor sees the name that opened it.
before() {
    cp /bin/dash one; ln one two
}
run() {
    /usr/bin/python3 -u - <<'EOF'
import os
script = ["sh", "-c", 'basename "$(readlink /proc/$$/exe)"']
def run_each(names, flags):
    files = [os.dup(os.open(name, flags)) for name in names]
    for file in files:
        print(os.path.basename(os.readlink(f"/proc/self/fd/{file}")))
        for program in file, f"/proc/self/fd/{file}":
            os.fork() or os.execve(program, script, os.environ)
            os.wait()
for flags in os.O_RDONLY, os.O_PATH:
    run_each(["one", "two"], flags)
os.link("one", "three")
for flags in os.O_RDONLY, os.O_PATH:
    run_each(["one", "three", "two"], flags)
EOF
}
