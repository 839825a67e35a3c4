# psutil walks every process to the top, and reads the interfaces, counters and connections.
/usr/bin/python3 - <<'EOF'
import os, psutil, socket
server = socket.create_server(("127.0.0.1", 0))
socket.create_connection(server.getsockname()).sendall(bytes(100))
server.accept()[0].recv(100, socket.MSG_WAITALL)
own = psutil.Process()
assert own.parents()[0].pid == os.getppid() and own.parents()[-1].parent() is None
assert all(process.as_dict() for process in psutil.process_iter())
assert own.memory_maps() and own.memory_full_info().uss > 0 and own.open_files() is not None
assert psutil.net_if_stats()["lo"].isup and "lo" in psutil.net_if_addrs()
assert psutil.net_io_counters(pernic=True)["lo"].bytes_recv >= 100
assert [it.pid for it in psutil.net_connections("all") if it.status == "LISTEN"] == [own.pid]
EOF
