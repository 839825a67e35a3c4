# A segment size, on a message or on the socket, cuts a UDP send into datagrams.
run() {
    /usr/bin/python3 -u - <<'EOF'
import errno, socket, struct
UDP_SEGMENT = 103
server, client = socket.socket(type=socket.SOCK_DGRAM), socket.socket(type=socket.SOCK_DGRAM)
server.bind(("127.0.0.1", 0))
client.connect(server.getsockname())
def send(length, size):
    try:
        return client.sendmsg([bytes(length)], [(socket.SOL_UDP, UDP_SEGMENT, struct.pack("H", size))])
    except OSError as error:
        return errno.errorcode[error.errno]
print(send(2500, 1000), send(2500, 1))
client.setsockopt(socket.SOL_UDP, UDP_SEGMENT, 300)
print(client.getsockopt(socket.SOL_UDP, UDP_SEGMENT), client.send(bytes(600)), send(700, 0))
print([len(server.recv(9999)) for _ in range(6)])
EOF
}
