# A directory descriptor works for as long as it is held, however it moves, and closed ones take no room.
before() {
    mkdir -p dir/inner
}
run() {
    /usr/bin/python3 -u - <<'EOF'
import errno, fcntl, os, resource, threading, time
folder = os.open("dir", os.O_RDONLY | os.O_DIRECTORY | os.O_NONBLOCK)
handle = os.open("case.sh", os.O_PATH)
print(fcntl.fcntl(folder, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_DIRECTORY | os.O_NONBLOCK))
def churn():
    for number in range(3000):
        os.close(os.open(f"dir/inner/{number}", os.O_CREAT)); os.close(os.open("dir", os.O_RDONLY))
other = threading.Thread(target=churn)
other.start()
while other.is_alive():
    for number in 900, 20:
        folder, old = os.dup2(folder, number), folder; os.close(old)
        handle, old = os.dup2(handle, number + 1), handle; os.close(old)
print(os.listdir(folder), os.fstat(handle).st_size == os.stat("case.sh").st_size)
try:
    os.read(folder, 1)
except OSError as error:
    print(errno.errorcode[error.errno])
EOF
}
