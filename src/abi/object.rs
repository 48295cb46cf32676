//! Objects as C holds them: making one, recognising one, and freeing one.

use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

use libfabric_sys::*;

use super::entry::{Parameter, missing};
use super::memory::Out;
use crate::domain::{Domain, Handle, State};
use crate::error::Result;
use crate::objects::{Context, Fabric};

/// libfabric's structure `F`, which starts with a `fid`, and then our `T`.
#[repr(C)]
pub struct Object<F, T> {
    pub fid: F,
    inner: T,
}

/// The two that others are opened from.
pub type FabricFid = Object<fid_fabric, Arc<Fabric>>;
pub type DomainFid = Object<fid_domain, Arc<Domain>>;

impl<F, T> Deref for Object<F, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<F, T> Object<F, T> {
    /// Gives a new object to the caller.
    pub fn publish(self: Box<Self>, out: Out<*mut F>) -> Result {
        out.put(Box::into_raw(self).cast());
        Ok(())
    }
}

/// For the first argument of a call: libfabric found the call in that object's own table.
impl<P, F, T> Parameter<*mut P> for &Object<F, T> {
    #[inline(always)]
    unsafe fn from_raw(this: *mut P) -> Result<Self> {
        // SAFETY: the caller's promise.
        Ok(unsafe { &*this.cast() })
    }
}

/// The argument of `close`. Unless it is freed, the object stays open.
pub struct Closing<O>(*mut O);

impl<O> Parameter<*mut fid> for Closing<O> {
    unsafe fn from_raw(this: *mut fid) -> Result<Self> {
        Ok(Closing(this.cast()))
    }
}

impl<O> Deref for Closing<O> {
    type Target = O;

    fn deref(&self) -> &O {
        // SAFETY: the object lives until `free`, which takes this.
        unsafe { &*self.0 }
    }
}

impl<O> Closing<O> {
    pub fn free(self) -> Result {
        // SAFETY: `publish` unboxed it, and a closed object is not used again.
        drop(unsafe { Box::from_raw(self.0) });
        Ok(())
    }

    /// Frees an object of a domain if `remove` agrees. A forked child only says so: the state is
    /// the parent's.
    pub fn close<K: Copy>(
        self,
        handle: Handle<K>,
        remove: impl FnOnce(&mut State, K) -> Result,
    ) -> Result {
        if handle.domain.is_inherited() {
            return Ok(());
        }
        handle.with(remove)?;
        self.free()
    }
}

impl<F, T> Closing<Object<F, T>> {
    /// As `free`, but libfabric's structure stays for good. `disarm` must point it to calls that use nothing else.
    pub fn leave_shell(self, disarm: impl FnOnce(&mut F)) -> Result {
        // SAFETY: `publish` unboxed it, and after `disarm` nothing reaches what is dropped here.
        unsafe {
            disarm(&mut (*self.0).fid);
            (&raw mut (*self.0).inner).drop_in_place();
        }
        Ok(())
    }
}

/// Any object of any provider, or none.
#[derive(Clone, Copy)]
pub struct Fid<'a>(*const fid, PhantomData<&'a fid>);

impl Fid<'_> {
    /// # Safety
    /// The pointer must be null, or to a libfabric object that stays open while the result lives.
    pub unsafe fn new<P>(pointer: *const P) -> Self {
        Fid(pointer.cast(), PhantomData)
    }

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    fn header(&self) -> Option<&fid> {
        // SAFETY: what `new` was promised.
        unsafe { self.0.as_ref() }
    }

    pub fn context(self) -> Context {
        self.header()
            .map_or(Context::NONE, |fid| fid.context.into())
    }
}

impl<P> Parameter<*mut P> for Fid<'_> {
    unsafe fn from_raw(raw: *mut P) -> Result<Self> {
        // SAFETY: the caller's promise.
        Ok(unsafe { Fid::new(raw) })
    }
}

impl<P> Parameter<*const P> for Fid<'_> {
    unsafe fn from_raw(raw: *const P) -> Result<Self> {
        // SAFETY: the caller's promise.
        Ok(unsafe { Fid::new(raw) })
    }
}

/// The generic calls of an object that has none, to which each adds its own.
pub const NO_CALLS: fi_ops = fi_ops {
    size: size_of::<fi_ops>(),
    close: missing(),
    bind: missing(),
    control: missing(),
    ops_open: missing(),
    tostr: missing(),
    ops_set: missing(),
};

/// The generic calls of the objects `O`. Its address tells them from all others.
pub struct Kind<O>(fi_ops, PhantomData<fn() -> O>);

impl<F, T> Kind<Object<F, T>> {
    pub const fn new(calls: fi_ops) -> Self {
        Kind(calls, PhantomData)
    }

    /// `wrap` puts the header in libfabric's structure.
    pub fn create(
        &'static self,
        class: u32,
        context: Context,
        inner: T,
        wrap: impl FnOnce(fid) -> F,
    ) -> Box<Object<F, T>> {
        let fid = wrap(fid {
            fclass: class as usize,
            context: context.0 as _,
            ops: table(&self.0),
        });
        Box::new(Object { fid, inner })
    }

    /// The object behind `other`, if it is of this kind.
    pub fn find<'a>(&'static self, other: Fid<'a>) -> Option<&'a Object<F, T>> {
        let is_ours = other.header()?.ops == table(&self.0);
        // SAFETY: only `create` makes a header with these calls.
        is_ours.then(|| unsafe { &*other.0.cast() })
    }
}

/// A table of calls that libfabric reads through a mutable pointer, and never writes.
pub const fn table<T>(ops: &'static T) -> *mut T {
    std::ptr::from_ref(ops).cast_mut()
}
