# A #! line that a NUL or the file's end closes keeps its last blanks, and may name nothing.
run() {
    printf '#!/bin/sh\nprintf "[%%s]" "$@"\n' >print
    chmod +x print
    python3 - <<'PY'
import os, subprocess
lines = [b'./print ', b'./print a  ', b'./print a \0b\n', b'./print\0 a\n', b'', b'  ', b'\0./print\n']
lines += [b' ' * count + rest for count in (245, 246, 247, 252, 253, 254) for rest in (b'', b'./print ')]
for line in lines:
    with open('script', 'wb') as script:
        script.write(b'#!' + line)
    os.chmod('script', 0o755)
    try:
        print(subprocess.check_output(['./script', 'last']))
    except OSError as error:
        print(error.strerror)
PY
}
