//! A panic cannot be caused from outside, so its containment is tested here.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use libfabric_sys::*;
use weft_settings::Settings;
use weft_transport::Buffers;

use super::{Domain, Handle, State};
use crate::endpoint::*;
use crate::error::{Errno, Result};
use crate::lock::Threading;
use crate::objects::address::Format;
use crate::objects::*;
use crate::worker::{DomainConfig, WorkerSpec};

/// An endpoint on shm with a queue of its own, and itself at address 0.
struct Port(Handle<EndpointId>, CqId);

#[derive(Default)]
struct Contexts(Vec<u64>);

impl EntryArray for &mut Contexts {
    fn filled(&self) -> usize {
        self.0.len()
    }

    fn capacity(&self) -> usize {
        usize::MAX
    }

    fn push(&mut self, entry: &Entry) -> bool {
        self.0.push(entry.context);
        true
    }
}

impl Port {
    fn open(domain: &Arc<Domain>) -> Result<Port> {
        let caps = FI_MSG | FI_SEND | FI_RECV;
        let endpoint = Endpoint::new(Role::Plain, caps, WorkerSpec::default());
        let handle = Handle::new(domain, |state| Ok(state.endpoints.open(endpoint)))?;
        let name = handle.name()?;
        let cq = handle.with(
            |State {
                 endpoints,
                 workers,
                 objects,
                 ..
             },
             id| {
                let av = objects.avs.insert(Av::new(0, None));
                let cq = objects.outputs.open_cq(Waker::default())?;
                objects.avs[av].insert(name)?;
                endpoints.bind(id, Binding::Av(av), workers, objects)?;
                endpoints.bind(id, Binding::Cq(cq, FI_RECV), workers, objects)?;
                Ok(cq)
            },
        )?;
        handle.enable()?;
        Ok(Port(handle, cq))
    }

    /// Sends the endpoint a message from itself, and returns the contexts that its queue then has.
    fn exchange(&self) -> Result<Vec<u64>> {
        let (info, address) = (OpInfo::new(Context(7), 0), 0);
        let receive = RxOp {
            info,
            address,
            pattern: None,
            buffers: Buffers::EMPTY,
        };
        let send = TxOp {
            info,
            address,
            request: Tag(None),
            buffers: Buffers::EMPTY,
            data: None,
        };
        self.0
            .post(|endpoint, workers, objects| endpoint.receive(receive, workers, objects))?;
        self.0
            .post(|endpoint, workers, objects| endpoint.transmit(send, workers, objects))?;
        let mut contexts = Contexts::default();
        self.0.map(|_| self.1).read(&mut contexts)?;
        Ok(contexts.0)
    }
}

fn with_two_ports(test: fn(&Domain, [Port; 2])) {
    for threading in [Threading::Concurrent, Threading::Serialised] {
        let (api_version, origin) = (version(1, 17), Origin::here());
        let config = DomainConfig {
            fabric: Arc::new(Fabric {
                api_version,
                origin,
            }),
            settings: Settings::read(|name| (name == "links").then(|| "shm".into())).unwrap(),
            format: Format::Native,
            tclass: 0,
            key: None,
        };
        let regions = MemoryRegions::new(Keying::Provider, Addressing::Offset);
        // SAFETY: only this thread makes calls.
        let domain = unsafe { Domain::new(config, regions, threading) }.unwrap();
        test(&domain, [(); 2].map(|()| Port::open(&domain).unwrap()));
        domain.stop();
    }
}

fn panic_after(domain: &Domain, first: impl FnOnce(&mut State)) {
    let call = |state: &mut State| -> Result {
        first(state);
        panic!("a fault for the test")
    };
    assert!(catch_unwind(AssertUnwindSafe(|| domain.with(call))).is_err());
}

#[test]
fn a_panic_fails_the_endpoint_that_was_running_and_no_other() {
    with_two_ports(|domain, [first, second]| {
        panic_after(domain, |state| state.poll(OutputId::Cq(first.1)));
        let failure = domain.with(|state| Ok(state.objects.outputs.cq(first.1).read_failure()));
        assert_eq!(failure.unwrap().unwrap().1.code, Errno::new(FI_EOTHER));
        assert_eq!(first.exchange(), Err(Errno::new(FI_EOPBADSTATE)));
        assert_eq!(second.exchange(), Ok(vec![7]));
    });
}

#[test]
fn a_panic_outside_any_endpoint_fails_only_its_call() {
    with_two_ports(|domain, ports| {
        assert_eq!(ports[0].exchange(), Ok(vec![7]));
        panic_after(domain, |_| {});
        assert_eq!(
            ports.map(|port| port.exchange()),
            [Ok(vec![7]), Ok(vec![7])]
        );
    });
}
