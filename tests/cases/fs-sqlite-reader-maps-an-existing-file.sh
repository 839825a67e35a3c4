# A reader that maps an existing database sees what another process commits.
before() {
    /usr/bin/python3 -c 'import sqlite3; sqlite3.connect("db").executescript("create table t(n); insert into t values (1)")'
}
run() {
    /usr/bin/python3 -u - <<'EOF'
import sqlite3, subprocess, sys
reader = sqlite3.connect("file:db?mode=ro", uri=True)
reader.execute("pragma mmap_size=1000000")
for value in 2, 3:
    print(reader.execute("select n from t").fetchall())
    write = f"import sqlite3; sqlite3.connect('db').executescript('update t set n = {value}')"
    subprocess.run([sys.executable, "-c", write], check=True)
print(reader.execute("select n from t").fetchall())
EOF
}
