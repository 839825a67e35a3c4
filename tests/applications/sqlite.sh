# Four processes write to one database in WAL mode at once.
sqlite3 db 'pragma journal_mode=wal; create table t(n)'
for writer in 1 2 3 4; do
    { echo '.timeout 60000'; seq -f 'insert into t values (%g);' 200; } | sqlite3 db &
done
wait
test "$(sqlite3 db 'select count(*), sum(n) from t; pragma integrity_check' | xargs)" = '800|80400 ok'
