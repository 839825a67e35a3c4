# lsof names a process's files and its listening socket.
echo data >held
python3 -m http.server --bind 127.0.0.1 8000 3<held &
until curl -s localhost:8000/ >/dev/null; do sleep 0.1; done
lsof -p $! >open
grep "3r .* $PWD/held" open
grep "cwd .* $PWD" open
test "$(lsof -t -i :8000)" = $!
