# A session leader gets the first terminal that it opens, and a closed one is gone.
run() {
    /usr/bin/python3 -u - <<'EOF'
import errno, os
master, slave = os.openpty()
name = os.ttyname(slave)
print(os.path.samestat(os.fstat(slave), os.stat(name)), os.stat(name).st_uid == os.getuid())
if os.fork() == 0:
    os.setsid()
    try:
        os.open("/dev/tty", os.O_RDWR)
    except OSError as error:
        print(errno.errorcode[error.errno])
    print(os.tcgetpgrp(os.open(name, os.O_RDWR)) == os.getpid())
    os.write(os.open("/dev/tty", os.O_WRONLY), b"mine")
    os._exit(0)
os.wait()
print(os.read(master, 16))
os.close(master)
print(os.fstat(slave).st_mode >> 12)
EOF
}
