//! Reporting the completions that an engine has queued.

use libfabric_sys::{FI_ADDR_NOTAVAIL, FI_MULTI_RECV};
use weft_rdm::{Cause, Completion, CompletionSink, RxQueue};

use super::instance::Worker;
use super::verdicts::explain;
use crate::error::Errno;
use crate::objects::{
    Change, Class, CntrId, CompletionRoute, Entry, Failure, NoArray, Reader, RouteFlags, Side, Sink,
};

/// Those of collectives' steps go to the worker's `steps`.
#[inline(never)]
pub fn flush_completions(worker: &mut Worker) {
    while let Some(completion) = worker.engine.completions_mut().pop_front() {
        let array = &mut NoArray;
        let mut sink = Sink::new(&mut worker.outputs, Reader::none(array));
        let is_plain = completion.cause == Cause::Own && completion.error.is_none();
        if !(is_plain && sink.accept(&completion, || None)) {
            report(worker, completion);
        }
    }
}

#[inline(never)]
fn report(worker: &mut Worker, mut completion: Completion) {
    let route = CompletionRoute::of(completion.op);
    let is_remote = !matches!(completion.cause, Cause::Own | Cause::Last | Cause::Released);
    if route.has(RouteFlags::DROPPED) {
        return;
    }
    // The program may end at the sight of the entry, so the reason comes first.
    if let Some(error) = completion.error
        && (error.is_about_peer() || route == CompletionRoute::NONE)
    {
        explain(&worker.engine, completion.source, error);
    }
    let route = match completion.cause {
        Cause::Own if route.has(RouteFlags::STEP) => return worker.steps.push(completion),
        // A silent write or atomic has failed at the target, which knows no route.
        Cause::Own if route == CompletionRoute::NONE => {
            let sender = worker.contexts(Side::Transmit).iter().flatten().next();
            sender.map_or(route, |routes| routes.get(Class::Write))
        }
        Cause::Own => route,
        Cause::Last => route.with(RouteFlags::REPORT),
        Cause::Released => CompletionRoute::new(0, route.cq()).with(RouteFlags::REPORT),
        _ => remote_route(worker, &completion),
    };
    if is_remote {
        completion.op.context = 0;
    }
    let mut entry = Entry::new(route, &completion);
    if matches!(completion.cause, Cause::Last | Cause::Released) {
        entry.flags |= FI_MULTI_RECV;
    }
    let mut stranger = None;
    if route.has(RouteFlags::SOURCE)
        && let Some((&name, index)) = worker.engine.identity(completion.source)
    {
        let index = index.or_else(|| worker.find_and_hold(&name));
        entry.source = index.map_or(FI_ADDR_NOTAVAIL, |index| worker.outputs.source(index));
        stranger = (index.is_none() && route.has(RouteFlags::SOURCE_ERR)).then_some(name);
    }
    let unknown = stranger.map(|_| Errno::new(libc::EADDRNOTAVAIL));
    let code = completion.error.map(Errno::from).or(unknown);
    let failure = code.map(|code| Failure {
        code,
        cause: completion.error,
        overflow: completion.overflow,
        stranger,
    });
    worker.outputs.complete(route, entry, failure);
}

/// Counts a peer's access on its region, and returns the route for the endpoint's part in reporting it.
fn remote_route(worker: &mut Worker, completion: &Completion) -> CompletionRoute {
    let class = match completion.cause {
        Cause::Written => Class::RemoteWrite,
        Cause::Updated => Class::RemoteAtomic,
        Cause::Fetched => Class::RemoteFetch,
        _ => Class::RemoteRead,
    };
    if class != Class::RemoteRead
        && let Some(cntr) = CntrId::from_number(RxQueue::counter_of_remote(completion.op))
    {
        worker.outputs.count(cntr, Change::Add(1));
    }
    let context = RxQueue::of_remote(completion.op).context();
    match worker.contexts(Side::Receive).get(context) {
        Some(Some(routes)) if completion.data.is_some() => {
            routes.get(class).with(RouteFlags::REPORT)
        }
        Some(Some(routes)) => routes.get(class),
        _ => CompletionRoute::NONE,
    }
}
