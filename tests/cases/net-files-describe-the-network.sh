# The network's files in /proc and /sys parse, agree with the sockets, and count what is sent.
run() {
    /usr/bin/python3 -u - <<'EOF'
import array, errno, fcntl, os, socket, struct
def read(path):
    return open(path).read().strip()
def counters(name):
    rows = [line.split() for line in open(f"/proc/net/{name}")]
    pairs = zip(rows[::2], rows[1::2], strict=True)
    return {names[0] + key: value for names, values in pairs for key, value in zip(names, values, strict=True)}
def carried():
    by_line = next(line.split(":")[1].split()[0] for line in open("/proc/net/dev") if " lo:" in line)
    return int(by_line), int(read("/sys/class/net/lo/statistics/tx_bytes")), int(counters("snmp")["Tcp:ActiveOpens"])

before = carried()
server = socket.create_server(("127.0.0.1", 0))
socket.create_connection(server.getsockname()).sendall(bytes(5000))
server.accept()[0].recv(5000, socket.MSG_WAITALL)
print([now - then >= least for now, then, least in zip(carried(), before, [5000, 5000, 1])])
print("IpExt:InOctets" in counters("netstat"), read("/proc/net/sockstat").split()[:2], read("/proc/net/raw").split()[:2])
low, high = map(int, read("/proc/sys/net/ipv4/ip_local_port_range").split())
print(low <= server.getsockname()[1] <= high, read("/proc/sys/net/ipv6/conf/lo/disable_ipv6") in "01")
print([read(f"/sys/class/net/lo/{name}") for name in ("ifindex", "mtu", "flags", "type", "address", "operstate")])
print(sorted(os.listdir("/sys/class/net")) == sorted(name for _, name in socket.if_nameindex()))
request = array.array("I", [1] + [0] * 15)
for name in b"lo", b"missing":
    try:
        fcntl.ioctl(server, 0x8946, struct.pack("16sP16x", name, request.buffer_info()[0]))
    except OSError as error:
        print(errno.errorcode[error.errno])
EOF
}
