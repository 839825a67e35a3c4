# Whatever is changed later is never older, also between files, folders and symlinks.
run() {
    python3 - <<'END'
import os
times = []
for n in range(200):
    with open(f"file{n}", "w", buffering=1) as file:
        times.append(os.stat(file.name).st_mtime_ns)
        file.write("x\n")
    times.append(os.stat(file.name).st_mtime_ns)
    os.mkdir(f"folder{n}")
    times.append(os.stat(f"folder{n}").st_mtime_ns)
    os.symlink("x", f"link{n}")
    times.append(os.lstat(f"link{n}").st_mtime_ns)
print(times == sorted(times))
END
}
