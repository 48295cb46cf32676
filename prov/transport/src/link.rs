//! Links, the routes that they offer, and the keys of their connections.

/// What can carry a stream, as settings and statistics call it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(u8)]
pub enum Link {
    Shm,
    Verbs,
    Tcp,
    Datagram,
    /// An endpoint's messages to itself.
    Loop,
}

impl Link {
    /// Those that are transports, with connections.
    pub const CONNECTED: [Link; 3] = [Link::Shm, Link::Verbs, Link::Tcp];
    pub const ALL: [Link; 5] = [
        Link::Shm,
        Link::Verbs,
        Link::Tcp,
        Link::Datagram,
        Link::Loop,
    ];

    pub fn label(self) -> &'static str {
        ["shm", "verbs", "tcp", "datagram", "self"][self as usize]
    }
}

bitflags::bitflags! {
    /// What the engine must know about a transport.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Capabilities: u16 {
        /// Its connections count against the cap, and cross a network on which a peer may fall
        /// silent. Without this, the transport itself reports a peer's end.
        const CAPPED = 1;
        /// The peer reads the ring in place, so it pays to publish each piece of a long message.
        const SHARED_RING = 2;
        /// It reads and writes a peer's regions by rkey, without the peer's CPU.
        const RKEYS = 4;
        /// Datagrams may reach the peer while it has no connection.
        const DATAGRAMS = 8;
        /// It tells a host's addresses apart, and may pass a port forward, NAT or a firewall.
        const FORWARDED = 16;
        /// It is the last resort, so the faster routes get another try when its connection ends.
        const FALLBACK = 32;
        /// A connection shows the end of the peer's process only when it is next used.
        const MUTE = 64;
        /// It has only datagrams and probes.
        const CONNECTIONLESS = 128;
        /// Its datagrams overtake each other as a matter of course, so that is no sign of a loss.
        const UNORDERED = 256;
        /// Its probes hold no queue pair, and so need no slot.
        const LIGHT_PROBES = 512;
        /// It reaches a peer's regions by rkey, at a cost that only a long transfer repays.
        const LONG_RMA = 1024;
    }
}

/// One way to connect to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub link: Link,
    /// Tells a link's own routes apart.
    pub rail: u8,
    pub capabilities: Capabilities,
}

impl Route {
    #[inline]
    pub fn has(self, capability: Capabilities) -> bool {
        self.capabilities.contains(capability)
    }

    #[inline]
    pub fn is_capped(self) -> bool {
        self.has(Capabilities::CAPPED)
    }
}

/// A connection. The engine picks small indexes, which all links share, and reuses one only after
/// [`Connect::close`](crate::Connect::close).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnId {
    index: u32,
    link: Link,
}

impl ConnId {
    #[inline]
    pub const fn new(link: Link, index: usize) -> ConnId {
        ConnId {
            index: index as u32,
            link,
        }
    }

    #[inline]
    pub fn index(self) -> usize {
        self.index as usize
    }

    #[inline]
    pub fn link(self) -> Link {
        self.link
    }
}
