#!/bin/bash
# usrun's main job, as the current user and with the usrun on PATH: run, join, review, commit, undo.
# Arguments are options of the run. It needs only bash and coreutils, inside and outside.
set -euo pipefail
expect() { [ "$1" = "$2" ] || { printf 'expected: %s\n     got: %s\n' "$2" "$1" >&2; exit 1; }; }

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export HOME=$scratch/home USRUN_HOME=$scratch/state SOME_TOKEN=dummy
mkdir -p "$HOME/.ssh" "$scratch/project"
cd "$scratch/project"
echo dummy >"$HOME/.ssh/id"
echo old >edited
echo old >removed

# The run lasts until its input is closed.
coproc run {
    # shellcheck disable=SC2016
    usrun --name job --quiet "$@" -- bash -ec '
        echo new >edited; rm removed; cp /bin/echo /tmp/copied; /tmp/copied made >added
        echo "key: $(cat ~/.ssh/id 2>/dev/null)${SOME_TOKEN-}"
        cat'
}
pid=$! input=${run[1]}
read -r -t 60 seen <&"${run[0]}"
expect "$seen" "key:"
expect "$(usrun exec job -- cat added edited)" $'made\nnew'
exec {input}>&-
wait "$pid"

expect "$(cat -- *)" $'old\nold'
expect "$(usrun status job)" $'A\tadded\nM\tedited\nD\tremoved'
expect "$(usrun diff job -- edited | tail -n 2)" $'-old\n+new'
usrun commit job
expect "$(cat -- *)" $'made\nnew'
usrun undo
expect "$(cat -- *)" $'old\nold'
echo "ok: $(usrun --version) as uid $(id -u), $(grep CapEff /proc/self/status)"
