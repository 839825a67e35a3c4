# A script's process has the script's name, and the interpreter's command line and file.
run() {
    printf '#!/bin/sh -e\ncat /proc/$$/comm\ntr "\\0" "|" </proc/$$/cmdline\nreadlink /proc/$$/exe\nls /proc/$$/fd\n' >script
    chmod +x script
    ./script one 'two words'
}
