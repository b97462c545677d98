//! What stands between a program and its receiver: a TCP balancer, or a proxy that tunnels.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

pub struct Relay {
    pub url: String,
    /// The head of each connection's CONNECT request, which is empty for a balancer.
    pub connections: Arc<Mutex<Vec<String>>>,
}

impl Relay {
    /// After `bytes` from the program, it passes nothing more on its first connection, and does not
    /// close it either.
    pub fn forgetting_a_flow(receiver: String, bytes: u64) -> Self {
        Self::start(receiver, false, bytes)
    }

    /// Whatever host it is asked for, it connects to `receiver`.
    pub fn tunnelling(receiver: String) -> Self {
        Self::start(receiver, true, u64::MAX)
    }

    fn start(receiver: String, is_proxy: bool, mut bytes: u64) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let connections = Arc::<Mutex<Vec<String>>>::default();
        let heads = connections.clone();
        thread::spawn(move || {
            for mut near in listener.incoming().flatten() {
                let (mut from_program, mut head) =
                    (BufReader::new(near.try_clone().unwrap()), String::new());
                if is_proxy {
                    while from_program.read_line(&mut head).unwrap() > 2 {}
                    near.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
                }
                heads.lock().unwrap().push(head);
                let mut far = TcpStream::connect(&receiver).unwrap();
                let (mut from_receiver, limit) =
                    (far.try_clone().unwrap(), std::mem::replace(&mut bytes, u64::MAX));
                thread::spawn(move || std::io::copy(&mut from_receiver, &mut near));
                thread::spawn(move || {
                    _ = std::io::copy(&mut from_program.by_ref().take(limit), &mut far);
                    _ = std::io::copy(&mut from_program, &mut std::io::sink());
                    far.shutdown(Shutdown::Both)
                });
            }
        });
        Self { url, connections }
    }
}
