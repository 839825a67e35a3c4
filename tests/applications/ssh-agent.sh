# ssh-agent holds a key and signs with it.
eval "$(ssh-agent -s)"
ssh-keygen -q -t ed25519 -N '' -C dummy -f key
ssh-add key
rm key
ssh-add -T key.pub
ssh-add -l | grep dummy
ssh-agent -k
