// Java NIO: Echo serve|FILE ADDRESS PORT. The client checks an echo of FILE.
// With -Dchild=PROGRAM, each end starts that once it is connected.
import java.io.IOException;
import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import java.nio.channels.SelectionKey;
import java.nio.channels.Selector;
import java.nio.channels.ServerSocketChannel;
import java.nio.channels.SocketChannel;
import java.nio.file.Path;

public class Echo {
    static final ByteBuffer buffer = ByteBuffer.allocateDirect(1 << 18);

    static void serve(SocketChannel channel, SelectionKey key) throws IOException {
        boolean ended = false;
        while (!ended || buffer.position() > 0) {
            key.interestOps(buffer.position() > 0 ? SelectionKey.OP_WRITE : SelectionKey.OP_READ);
            key.selector().select(ready -> {});
            ended = channel.read(buffer) < 0;
            channel.write(buffer.flip());
            buffer.compact();
        }
    }

    static void check(SocketChannel channel, SelectionKey key, FileChannel file) throws IOException {
        ByteBuffer expected = file.map(FileChannel.MapMode.READ_ONLY, 0, file.size());
        long sent = 0;
        int received = 0;
        key.interestOps(SelectionKey.OP_READ | SelectionKey.OP_WRITE);
        for (int got = 0; got >= 0; got = channel.read(buffer.clear())) {
            if (got > 0 && !buffer.flip().equals(expected.slice(received, got))) {
                throw new IOException("wrong bytes");
            }
            received += got;
            if (sent < file.size()) {
                sent += file.transferTo(sent, buffer.capacity(), channel);
                if (sent == file.size()) {
                    channel.shutdownOutput();
                    key.interestOps(SelectionKey.OP_READ);
                }
            }
            key.selector().select(ready -> {});
        }
        if (received != file.size()) throw new IOException("a short echo");
    }

    public static void main(String[] arguments) throws IOException {
        var address = new InetSocketAddress(arguments[1], Integer.parseInt(arguments[2]));
        boolean serving = arguments[0].equals("serve");
        try (SocketChannel channel = serving ? ServerSocketChannel.open().bind(address).accept()
                                             : SocketChannel.open(address)) {
            String child = System.getProperty("child");
            if (child != null) new ProcessBuilder(child).start();
            SelectionKey key = channel.configureBlocking(false).register(Selector.open(), 0);
            if (serving) {
                serve(channel, key);
            } else {
                check(channel, key, FileChannel.open(Path.of(arguments[0])));
            }
        }
    }
}
