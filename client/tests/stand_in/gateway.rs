// An expression for documentation examples: starts a stand-in for a gateway, which acknowledges
// one device's readings and stores nothing, and gives its address.
{
    use dormouse_client::wire::{Frame, FrameWriter, Hello, MAX_REPLY_BYTES, Readings, Reply, Ticket};
    use std::io::{BufRead, BufReader, Write};

    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        let (stream, _) = listener.accept().unwrap();
        let ticket = Ticket([7; 24]);
        for mut bytes in BufReader::new(&stream).split(0).map_while(Result::ok) {
            let Some(frame) = Frame::open(&mut bytes) else { continue };
            let mut buffer = [0; MAX_REPLY_BYTES];
            let mut out = FrameWriter::new(&mut buffer);
            if Hello::parse(&frame).is_some() {
                Reply::Welcome { ticket, stored: 0 }.write(&mut out, frame.crc);
            } else if let Some(readings) = Readings::parse(&frame, ticket.salt(), 0) {
                Reply::Ack { stored: readings.number + readings.count() as u32 }.write(&mut out, ticket.salt());
            }
            (&stream).write_all(out.into_bytes()).unwrap();
        }
    });
    address
}
