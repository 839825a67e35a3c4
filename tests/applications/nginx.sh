# nginx's workers serve a file with sendfile, before and after a reload.
mkdir /tmp/site
cd /tmp/site
head -c 3000000 /dev/urandom >file
cat >nginx.conf <<'EOF'
worker_processes 2;
pid pid;
events {}
http {
    access_log access.log;
    client_body_temp_path body;
    fastcgi_temp_path fastcgi;
    proxy_temp_path proxy;
    scgi_temp_path scgi;
    uwsgi_temp_path uwsgi;
    sendfile on;
    server { listen 8080; root /tmp/site; }
}
EOF
nginx=(/usr/sbin/nginx -p "$PWD" -c nginx.conf -e error.log)
"${nginx[@]}"
curl -sS localhost:8080/file | cmp - file
"${nginx[@]}" -s reload
curl -sS localhost:8080/file | cmp - file
test -z "$(grep -E 'alert|emerg|crit' error.log)"
