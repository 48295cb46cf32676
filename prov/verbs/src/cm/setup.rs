//! What both ways of connecting work with.

use std::collections::VecDeque;
use std::sync::Arc;

use weft_transport::*;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

use crate::connections::Connections;
use crate::cq::CompletionQueue;
use crate::devices::Devices;
use crate::paths::Paths;
use crate::rail::RailId;
use crate::wr_id::{WorkQueue, WrId};

/// Set in a route's rail, and in a request's id, if it goes through rdma_cm.
pub const BY_RDMA_CM: u8 = 0x80;
/// Starts the data of a lane's request, where the engine's has its version.
const LANE: u8 = 0xff;

/// The data of a request for a lane. It is admitted by quoting the cookie that only the connection's peer has seen.
pub fn lane_request(cookie: U64) -> RequestData {
    let mut data = RequestData::default();
    data[0] = LANE;
    data[8..16].copy_from_slice(cookie.as_bytes());
    data
}

/// The cookie, if the request is for a lane.
pub fn lane_cookie(data: &[u8]) -> Option<U64> {
    let (cookie, _) = U64::read_from_prefix(data.get(8..)?).ok()?;
    (data[0] == LANE).then_some(cookie)
}

pub struct Setup {
    pub conns: Connections,
    /// One for each rail.
    pub cqs: Vec<Arc<CompletionQueue>>,
    pub devices: &'static Devices,
    pub paths: Paths,
    pub chores: Vec<Chore>,
    pub events: VecDeque<CmEvent>,
    /// Requests and keep-alives that may have no answer because their peer has ended.
    pub doubts: Vec<(ConnId, Name)>,
    /// That of the latest connection.
    pub generation: u16,
}

impl Setup {
    #[inline]
    pub fn route(&self, rail: u8) -> Route {
        let common = Capabilities::CAPPED | Capabilities::DATAGRAMS | Capabilities::LIGHT_PROBES;
        let capabilities = match self.devices.rails()[0].fabric {
            _ if rail & BY_RDMA_CM != 0 => Capabilities::CAPPED | Capabilities::RKEYS,
            Fabric::Ud => common | Capabilities::CONNECTIONLESS,
            Fabric::Srd => common | Capabilities::CONNECTIONLESS | Capabilities::UNORDERED,
            _ => common | Capabilities::RKEYS | Capabilities::MUTE,
        };
        Route {
            link: Link::Verbs,
            rail,
            capabilities,
        }
    }

    pub fn take_owner(&mut self, conn: ConnId) -> Result<WrId, Failure> {
        self.generation = self.generation.wrapping_add(1);
        WrId::first(conn, self.generation).ok_or(Failure::Exhausted)
    }

    /// The owner of a lane that a peer asks for on a rail, if the cookie is that of a connection.
    pub fn lane_owner(&mut self, cookie: U64, rail: RailId) -> Option<WrId> {
        let conn = self.conns.find(cookie)?;
        Some(conn.qp().wr_id().on(WorkQueue::peers_lane(rail.0), 0))
    }

    /// A connection's set-up has failed, or a lane's, which may then be tried again later.
    pub fn fail(&mut self, owner: WrId, failure: Failure) {
        if owner.queue == WorkQueue::SEND {
            self.events
                .push_back(CmEvent::Failed(owner.conn(), failure));
        } else {
            self.conns.drop_lane(owner);
        }
    }

    /// Nothing is reported about a closed connection.
    pub fn forget(&mut self, conn: ConnId) {
        self.events.retain(|event| event.conn() != Some(conn));
        self.doubts.retain(|(other, _)| *other != conn);
    }
}
