//! The input drives connection set-up in datagrams. Each byte is a peer's message or a call, for one of four tokens.
//! Whatever happens, the owner hears only what fits its exchanges, and closing them all leaves nothing.
#![no_main]

use weft_transport::{Instant, WIRE_VERSION};
use weft_verbs::handshake::{Handshakes, Kind, MAGIC, Message, News, Token};

fn message(kind: u8, token: u8) -> Message {
    let mut bytes = [0; size_of::<Message>()];
    bytes[..4].copy_from_slice(&[MAGIC, WIRE_VERSION, kind, token]);
    Message::parse(&bytes).unwrap()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (mut handshakes, mut now, mut is_held) = (Handshakes::default(), Instant::ZERO, [false; 4]);
    if let Some(any) = Message::parse(bytes) {
        handshakes.on_message((), &any);
        handshakes.close(any.token(), now);
    }
    for byte in bytes {
        let (action, index) = (byte >> 2 & 15, byte & 3);
        let (token, is_held) = (Token(index.into()), &mut is_held[usize::from(index)]);
        let message = message(action, index);
        match action {
            0..=8 => {
                if let Some(news) = handshakes.on_message((), &message) {
                    assert_eq!(*is_held, news != News::Requested);
                    *is_held = matches!(news, News::Requested | News::Accepted);
                }
            }
            9 if !std::mem::replace(is_held, true) => {
                handshakes.request(token, (), &message.body, now)
            }
            10 => handshakes.answer(token, Kind::Accept, None),
            11 if handshakes.is_deciding(token) => {
                handshakes.answer(token, Kind::Reject, None);
                *is_held = false;
            }
            12 => {
                handshakes.close(token, now);
                *is_held = false;
            }
            13 if handshakes.deadline() != Instant::NEVER => {
                now = handshakes.deadline();
                handshakes.on_timer(now);
            }
            _ => handshakes.send_with(|(), _| byte & 64 != 0),
        }
    }
    for token in 0..4 {
        handshakes.close(Token(token), now);
    }
    while handshakes.deadline() != Instant::NEVER {
        handshakes.on_timer(handshakes.deadline());
    }
    handshakes.send_with(|(), _| true);
    assert!(handshakes.is_idle());
});
