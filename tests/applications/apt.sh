# With --root, apt installs a local package whose script adds a user and gives it a folder.
mkdir -p package/{DEBIAN,usr/bin}
printf '%s\n' 'Package: greeter' 'Version: 1' 'Architecture: all' 'Maintainer: Test <test@example.org>' \
    'Description: greets' >package/DEBIAN/control
printf '#!/bin/sh -e\nuseradd --system greeter\ninstall -d -o greeter /var/lib/greeter\n' >package/DEBIAN/postinst
printf '#!/bin/sh\necho greetings\n' >package/usr/bin/greeter
chmod 755 package/DEBIAN/postinst package/usr/bin/greeter
dpkg-deb --build package greeter.deb
PATH=$PATH:/usr/sbin:/sbin apt-get install -y ./greeter.deb
test "$(greeter) $(stat -c %U /var/lib/greeter)" = 'greetings greeter'
dpkg -s greeter | grep 'install ok installed'
