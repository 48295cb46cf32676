//! A panic cannot be caused from outside, so its containment is tested here.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use libfabric_sys::*;
use weft_settings::Settings;
use weft_transport::Buffers;

use super::shared::Caller;
use super::{CqHandle, Domain, EndpointHandle, Handle, Model};
use crate::endpoint::*;
use crate::error::{Errno, Result};
use crate::objects::address::Format;
use crate::objects::*;
use crate::worker::{DomainConfig, Worker, WorkerSpec};

/// An endpoint on shm with a queue of its own, and itself at address 0.
struct Port(EndpointHandle, CqHandle);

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
        let record = Record::new(Role::Plain, caps, WorkerSpec::default());
        let handle = EndpointHandle::new(Handle::new(domain, |state| {
            Ok(state.endpoints.open(record))
        })?);
        let (name, cq) = (handle.name()?, CqHandle::open(domain, Waker::default())?);
        handle.with(|state, id| {
            let av = state
                .objects
                .avs
                .insert(SharedAv::new(Av::new(0, Naming::Index, None).into()));
            state.objects.avs[av].lock().insert(name)?;
            for binding in [Binding::Av(av), Binding::Cq(cq.handle.key, FI_RECV)] {
                state
                    .endpoints
                    .bind(id, binding, &mut state.workers, &mut state.objects)?;
            }
            Ok(())
        })?;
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
        self.0.receive(receive)?;
        self.0.transmit(send)?;
        let mut contexts = Contexts::default();
        self.1.read(&mut contexts)?;
        Ok(contexts.0)
    }
}

fn with_two_ports(test: fn(&Domain, [Port; 2])) {
    for model in [Model::Concurrent, Model::PerCompletion, Model::Serialised] {
        let (api_version, origin) = (version(1, 17), Origin::here());
        let config = DomainConfig {
            hmem: None,
            fabric: Arc::new(Fabric {
                api_version,
                origin,
            }),
            settings: Settings::read(|name| (name == "links").then(|| "shm".into())).unwrap(),
            format: Format::Native,
            tclass: 0,
            is_automatic: true,
            key: None,
        };
        let regions = MemoryRegions::new(
            Keying::Provider,
            Addressing::Offset,
            weft_rdm::Pages::MayChange,
            b"",
        );
        // SAFETY: only this thread makes calls.
        let domain = unsafe { Domain::new(config, regions, model) }.unwrap();
        test(&domain, [(); 2].map(|()| Port::open(&domain).unwrap()));
        domain.stop();
    }
}

fn fault() {
    panic!("a fault for the test")
}

#[test]
fn a_panic_fails_the_endpoint_that_was_running_and_no_other() {
    with_two_ports(|domain, [first, second]| {
        let worker = domain.workers.get(domain.workers.ids()[0]).unwrap();
        let run = || domain.run(&worker, Caller::Owner, Worker::keep_pace, |_| fault());
        assert!(catch_unwind(AssertUnwindSafe(run)).is_err());
        assert_eq!(
            first.1.read(&mut Contexts::default()),
            Err(Errno::new(FI_EAVAIL))
        );
        assert_eq!(
            first.1.read_failure().unwrap().1.code,
            Errno::new(FI_EOTHER)
        );
        assert_eq!(first.exchange(), Err(Errno::new(FI_EOPBADSTATE)));
        assert_eq!(second.exchange(), Ok(vec![7]));
    });
}

#[test]
fn a_panic_outside_any_endpoint_fails_only_its_call() {
    with_two_ports(|domain, ports| {
        assert_eq!(ports[0].exchange(), Ok(vec![7]));
        assert!(catch_unwind(AssertUnwindSafe(|| domain.with(|_| Ok(fault())))).is_err());
        assert_eq!(
            ports.map(|port| port.exchange()),
            [Ok(vec![7]), Ok(vec![7])]
        );
    });
}
