# javac compiles a program whose threads talk over sockets.
cat >Echo.java <<'EOF'
import java.net.*;
import java.util.concurrent.*;

public class Echo {
    public static void main(String[] args) throws Exception {
        var pool = Executors.newCachedThreadPool();
        var server = new ServerSocket(0);
        int total = 0;
        for (int i = 1; i <= 20; i++) {
            pool.submit(() -> {
                try (var peer = server.accept()) {
                    peer.getOutputStream().write(peer.getInputStream().read() * 2);
                }
                return null;
            });
            try (var client = new Socket("localhost", server.getLocalPort())) {
                client.getOutputStream().write(i);
                total += client.getInputStream().read();
            }
        }
        pool.shutdown();
        System.out.println(total);
    }
}
EOF
javac Echo.java
test "$(java Echo)" = 420
