# dpkg-buildpackage builds a package under fakeroot, with root as its files' owner.
mkdir -p hello/debian && cd hello
echo 'int main(void) { return 0; }' >hello.c
printf 'hello:\ninstall:\n\tinstall -D -o root -g games hello $(DESTDIR)/usr/bin/hello\n' >Makefile
printf '#!/usr/bin/make -f\n%%:\n\tdh $@\n' >debian/rules
chmod +x debian/rules
printf '%s\n' 'hello (1.0) unstable; urgency=low' '' '  * First.' '' \
    ' -- Test <test@example.org>  Wed, 01 Jan 2020 00:00:00 +0000' >debian/changelog
printf '%s\n' 'Source: hello' 'Maintainer: Test <test@example.org>' 'Rules-Requires-Root: binary-targets' \
    'Build-Depends: debhelper-compat (= 13)' '' 'Package: hello' 'Architecture: any' 'Description: test' >debian/control
dpkg-buildpackage -b -us -uc -rfakeroot
dpkg-deb -c ../hello_1.0_*.deb | grep 'root/root .*usr/bin/hello$'
