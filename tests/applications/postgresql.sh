# PostgreSQL makes a cluster, starts, and answers over its unix socket and over TCP.
PATH=$(ls -d /usr/lib/postgresql/*/bin | tail -n 1):$PATH
as=()
mkdir /tmp/pg
if [ "$(id -u)" = 0 ]; then
    chown postgres /tmp/pg
    as=(setpriv --reuid=postgres --regid=postgres --init-groups)
fi
cd /tmp/pg
"${as[@]}" initdb -D data -U tester
"${as[@]}" pg_ctl -D data -o '-k /tmp/pg' -l log -w -t 100 start
psql -h /tmp/pg -U tester postgres -c 'create table t as select generate_series(1, 100000) n'
test "$(psql -h localhost -U tester postgres -Atc 'select sum(n) from t')" = 5000050000
"${as[@]}" pg_ctl -D data -w stop
