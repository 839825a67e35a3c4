# Headless Chromium takes a screenshot of a page that is served inside.
echo '<body style="background: #0a0"><h1>usrun</h1>' >index.html
python3 -m http.server --bind 127.0.0.1 8000 2>requests &
until curl -s localhost:8000/ready >/dev/null; do sleep 0.1; done
chromium --headless --no-sandbox --disable-gpu --disable-quic --no-first-run \
    --disable-background-networking --disable-component-update --disable-sync \
    --user-data-dir=/tmp/profile --window-size=400,300 --screenshot=page.png http://localhost:8000/
grep '"GET / HTTP/1.1" 200' requests
# The first pixel of a PNG is stored as it is, behind its row's filter byte.
python3 - <<'EOF'
import struct, zlib
png, data = open("page.png", "rb").read()[8:], b""
while png:
    length, kind = struct.unpack(">I4s", png[:8])
    data += png[8 : 8 + length] if kind == b"IDAT" else b""
    png = png[12 + length :]
assert zlib.decompress(data)[1:4] == b"\x00\xaa\x00"
EOF
