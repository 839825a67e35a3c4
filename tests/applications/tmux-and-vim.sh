# tmux starts its server and a pane, in which vim edits and saves a file.
shows() {
    until tmux capture-pane -p | grep -q "$1"; do sleep 0.1; done
}
echo first >notes
SHELL=/bin/sh tmux -f /dev/null new-session -d -x 80 -y 20 sh
tmux send-keys 'vim -u NONE notes; echo "vim ended with $?"' Enter
shows '^first'
tmux send-keys o second Escape
shows '^second'
tmux send-keys :wq Enter
shows 'vim ended with 0'
tmux kill-server
test "$(xargs <notes)" = 'first second'
