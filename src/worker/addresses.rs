//! Finding the peer of an address, and following changes of the address vector.

use libfabric_sys::fi_addr_t;
use weft_rdm::PeerId;
use weft_transport::Name;

use super::instance::Worker;
use crate::error::Result;
use crate::limits::MAX_CONTEXTS;
use crate::objects::{Av, SharedAv};

impl Worker {
    pub fn av(&self) -> Result<&SharedAv> {
        let av = self.peer_map.av.as_ref();
        av.ok_or_else(|| fault!(FI_ENOAV, "bind an address vector first"))
    }

    pub fn bind_av(&mut self, av: &SharedAv) {
        self.peer_map.context_bits = av.lock().context_bits();
        self.peer_map.av = Some(av.clone());
    }

    /// The peer and the receive context of a destination. Only the first shard is given one of context 0.
    #[inline(always)]
    pub fn peer(&mut self, address: fi_addr_t) -> Result<(PeerId, u8)> {
        match self.peer_map.usual(address) {
            Some(peer) => Ok((peer, 0)),
            None => self.look_up(address, None),
        }
    }

    /// The peer whose messages a receive context gets from an address.
    #[inline(always)]
    pub fn source(&mut self, address: fi_addr_t, context: u8) -> Result<PeerId> {
        match self.peer_map.usual(address) {
            Some(peer) if context == self.peer_map.usual_context => Ok(peer),
            _ => Ok(self.look_up(address, Some(context))?.0),
        }
    }

    /// `context` takes the place of the one in the address.
    #[cold]
    #[inline(never)]
    fn look_up(&mut self, address: fi_addr_t, context: Option<u8>) -> Result<(PeerId, u8)> {
        let map = &self.peer_map;
        let (index, named) = Av::split(address, map.context_bits);
        let context = context.unwrap_or(named as u8);
        if named >= MAX_CONTEXTS as u64 || index > u32::MAX.into() {
            return Err(Av::lacks(address));
        }
        let known = match context == map.usual_context {
            true => map.usual(index),
            false => map.others.get(&(index as u32, context)).copied(),
        };
        if let Some(peer) = known {
            return Ok((peer, context));
        }
        let mut av = self.av()?.lock();
        let (name, source) = (av.look_up(index), av.source(index as u32));
        drop(av);
        let name = name.ok_or_else(|| Av::lacks(address))?;
        self.outputs.set_source(index as u32, source);
        let peer = self.engine.hold(&name.of_context(context), index as u32);
        let map = &mut self.peer_map;
        if context == map.usual_context {
            map.peers
                .resize(map.peers.len().max(index as usize + 1), PeerId::ANY);
            map.peers[index as usize] = peer;
        } else {
            map.others.insert((index as u32, context), peer);
        }
        Ok((peer, context))
    }

    /// A sender's index in the address vector, which the engine knows from then on.
    pub(super) fn find_and_hold(&mut self, name: &Name) -> Option<u32> {
        let index = self.peer_map.av.as_ref()?.lock().find(name)?;
        _ = self.look_up(index.into(), Some((name.id() - name.endpoint_id()) as u8));
        Some(index)
    }

    /// An entry of the address vector `av` has got a user id.
    pub fn rename(&mut self, av: &SharedAv, index: u32, user_id: fi_addr_t) {
        if self.peer_map.is_of(av) {
            self.outputs.set_source(index, user_id);
        }
    }

    /// An entry has left the address vector `av`.
    pub fn release(&mut self, av: &SharedAv, index: u64) {
        let map = &mut self.peer_map;
        if !map.is_of(av) {
            return;
        }
        let usual = map.peers.get_mut(index as usize);
        let usual = usual.map(|peer| std::mem::replace(peer, PeerId::ANY));
        let contexts = if map.others.is_empty() {
            0
        } else {
            MAX_CONTEXTS as u8
        };
        let others =
            (0..contexts).filter_map(|context| map.others.remove(&(index as u32, context)));
        for peer in others.chain(usual).filter(|peer| *peer != PeerId::ANY) {
            self.engine.release(peer, index as u32);
        }
    }
}
