# Redis serves, saves from a forked child, and has the data after a restart.
start() {
    redis-server --daemonize yes --dir "$PWD" --pidfile "$PWD/pid"
    until redis-cli ping 2>/dev/null | grep -q PONG; do sleep 0.1; done
}
start
redis-benchmark -q -n 2000 -t incr
redis-cli bgsave
until [ -e dump.rdb ]; do sleep 0.1; done
redis-cli shutdown nosave
while [ -e pid ]; do sleep 0.1; done
start
test "$(redis-cli get 'counter:__rand_int__')" = 2000
