//! Atomic operations, carried out by the target's CPU.

use std::cmp::Ordering;
use std::ffi::c_int;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::SeqCst};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::mem::{Span, View};

/// The most bytes that one operation updates: its operands and comparands fill one frame.
pub const MAX_BYTES: usize = crate::wire::MAX_PAYLOAD / 2;

macro_rules! numbered {
    ($(#[$doc:meta])* $name:ident: $($variant:ident)*) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum $name { $($variant),* }

        impl $name {
            pub fn from_number(number: u32) -> Option<$name> {
                [$($name::$variant),*].get(number as usize).copied()
            }
        }
    };
}

numbered! {
    /// Numbered as in libfabric.
    Type: I8 U8 I16 U16 I32 U32 I64 U64 F32 F64 ComplexF32 ComplexF64 LongDouble ComplexLongDouble I128 U128
}

numbered! {
    /// Numbered as in libfabric; fi_atomic(3) defines each.
    Op: Min Max Sum Product LogicalOr LogicalAnd Or And LogicalXor Xor Read Write
        SwapEq SwapNe SwapLe SwapLt SwapGe SwapGt SwapMasked Difference
}

impl Type {
    pub fn size(self) -> usize {
        [1, 1, 2, 2, 4, 4, 8, 8, 4, 8, 8, 16, 16, 32, 16, 16][self as usize]
    }
}

impl Op {
    pub fn compares(self) -> bool {
        (Op::SwapEq..=Op::SwapMasked).contains(&self)
    }
}

/// An operator and a type that it is defined for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operation {
    op: Op,
    kind: Type,
}

impl Operation {
    pub fn new(op: Op, kind: Type) -> Option<Operation> {
        use Op::*;
        let valid = match op {
            Or | And | Xor | SwapMasked => !(Type::F32..=Type::ComplexLongDouble).contains(&kind),
            Min | Max | SwapLe | SwapLt | SwapGe | SwapGt => !matches!(
                kind,
                Type::ComplexF32 | Type::ComplexF64 | Type::ComplexLongDouble
            ),
            _ => true,
        };
        valid.then_some(Operation { op, kind })
    }

    pub fn op(self) -> Op {
        self.op
    }

    pub fn size(self) -> usize {
        self.kind.size()
    }

    /// How many arrays of values come with it: operands, then comparands.
    pub fn arrays(self) -> usize {
        usize::from(self.op != Op::Read) + usize::from(self.op.compares())
    }

    pub(crate) fn pack(self, fetch: bool) -> u64 {
        self.op as u64 | (self.kind as u64) << 8 | u64::from(fetch) << 16
    }

    pub(crate) fn unpack(word: u64) -> Option<(Operation, bool)> {
        let [op, kind, fetch, ..] = word.to_le_bytes();
        Some((
            Operation::new(Op::from_number(op.into())?, Type::from_number(kind.into())?)?,
            fetch != 0,
        ))
    }

    /// Applies the operation to each element of `values`, which nobody else is using.
    pub fn combine(self, values: &mut [u8], operands: &[u8], comparands: &[u8]) {
        let combine = match self.kind {
            Type::I8 => combine::<i8>,
            Type::U8 => combine::<u8>,
            Type::I16 => combine::<i16>,
            Type::U16 => combine::<u16>,
            Type::I32 => combine::<i32>,
            Type::U32 => combine::<u32>,
            Type::I64 => combine::<i64>,
            Type::U64 => combine::<u64>,
            Type::I128 => combine::<i128>,
            Type::U128 => combine::<u128>,
            Type::F32 => combine::<f32>,
            Type::F64 => combine::<f64>,
            Type::LongDouble => combine::<LongDouble>,
            Type::ComplexF32 => combine::<[f32; 2]>,
            Type::ComplexF64 => combine::<[f64; 2]>,
            Type::ComplexLongDouble => combine::<[LongDouble; 2]>,
        };
        combine(self.op, values, operands, comparands);
    }

    /// Updates each element of `targets`, and appends the earlier values to `old`. The caller holds `Config::atomics`.
    pub(crate) fn execute(self, targets: &[Span], payload: View, old: &mut Vec<u8>) {
        let size = self.size();
        let total = payload.len() / self.arrays().max(1);
        let cells = targets
            .iter()
            .flat_map(|span| (0..span.len() / size).map(|index| span.slice(index * size, size)));
        for (index, cell) in cells.enumerate() {
            let mut inputs = [[0; 32]; 2];
            for (array, input) in inputs.iter_mut().enumerate().take(self.arrays()) {
                Span::from(&mut input[..]).fill(payload.slice(array * total + index * size, size));
            }
            let before = update(cell, self.op == Op::Read, |value| {
                self.combine(value, &inputs[0], &inputs[1])
            });
            old.extend_from_slice(&before[..size]);
        }
    }
}

/// Changes one element and returns its earlier bytes. An aligned element of up to 8 bytes is swapped by the
/// CPU, which also holds against other processes that map it and against the application's own atomics.
fn update(cell: Span, read_only: bool, change: impl Fn(&mut [u8])) -> [u8; 32] {
    let mut before = [0; 32];
    macro_rules! swap {
        ($atomic:ty) => {{
            // SAFETY: the cell is valid, and it has the size and alignment of this atomic.
            let atomic = unsafe { <$atomic>::from_ptr(cell.ptr().cast()) };
            let (Ok(old) | Err(old)) = atomic.fetch_update(SeqCst, SeqCst, |mut value| {
                change(value.as_mut_bytes());
                (!read_only).then_some(value)
            });
            before[..cell.len()].copy_from_slice(old.as_bytes());
        }};
    }
    match (cell.len(), cell.ptr().addr() % cell.len()) {
        (1, _) => swap!(AtomicU8),
        (2, 0) => swap!(AtomicU16),
        (4, 0) => swap!(AtomicU32),
        (8, 0) => swap!(AtomicU64),
        (len, _) => {
            Span::from(&mut before[..]).fill(cell.view());
            let mut value = before;
            change(&mut value[..len]);
            if !read_only {
                cell.fill(value[..].into());
            }
        }
    }
    before
}

trait Number: Copy + FromBytes + IntoBytes + Immutable {
    fn from_bool(value: bool) -> Self;
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn order(self, other: Self) -> Option<Ordering>;
}

fn combine<T: Number>(op: Op, values: &mut [u8], operands: &[u8], comparands: &[u8]) {
    let load = |bytes: &[u8], at: usize| {
        T::read_from_prefix(bytes.get(at..).unwrap_or(&[])).map_or(T::new_zeroed(), |x| x.0)
    };
    for (index, slot) in values.chunks_exact_mut(size_of::<T>()).enumerate() {
        let at = index * size_of::<T>();
        slot.copy_from_slice(
            apply(op, load(slot, 0), load(operands, at), load(comparands, at)).as_bytes(),
        );
    }
}

fn apply<T: Number>(op: Op, value: T, operand: T, comparand: T) -> T {
    use Ordering::{Equal, Greater, Less};
    let truth = |x: T| x.order(T::from_bool(false)) != Some(Equal);
    let swap_if = |condition: bool| if condition { operand } else { value };
    let bitwise = |f: fn(u8, u8, u8) -> u8| {
        let mut result = value;
        let inputs = operand.as_bytes().iter().zip(comparand.as_bytes());
        result
            .as_mut_bytes()
            .iter_mut()
            .zip(inputs)
            .for_each(|(byte, (x, mask))| *byte = f(*byte, *x, *mask));
        result
    };
    match op {
        Op::Min => swap_if(operand.order(value) == Some(Less)),
        Op::Max => swap_if(operand.order(value) == Some(Greater)),
        Op::Sum => value.plus(operand),
        Op::Difference => value.minus(operand),
        Op::Product => value.times(operand),
        Op::LogicalOr => T::from_bool(truth(value) || truth(operand)),
        Op::LogicalAnd => T::from_bool(truth(value) && truth(operand)),
        Op::LogicalXor => T::from_bool(truth(value) != truth(operand)),
        Op::Or => bitwise(|byte, x, _| byte | x),
        Op::And => bitwise(|byte, x, _| byte & x),
        Op::Xor => bitwise(|byte, x, _| byte ^ x),
        Op::SwapMasked => bitwise(|byte, x, mask| x & mask | byte & !mask),
        Op::Read => value,
        Op::Write => operand,
        Op::SwapEq => swap_if(comparand.order(value) == Some(Equal)),
        Op::SwapNe => swap_if(comparand.order(value) != Some(Equal)),
        Op::SwapLe => swap_if(comparand.order(value).is_some_and(Ordering::is_le)),
        Op::SwapLt => swap_if(comparand.order(value) == Some(Less)),
        Op::SwapGe => swap_if(comparand.order(value).is_some_and(Ordering::is_ge)),
        Op::SwapGt => swap_if(comparand.order(value) == Some(Greater)),
    }
}

macro_rules! numbers {
    ($plus:ident $minus:ident $times:ident: $($type:ty)*) => {$(
        impl Number for $type {
            fn from_bool(value: bool) -> Self { value.into() }
            fn plus(self, other: Self) -> Self { self.$plus(other) }
            fn minus(self, other: Self) -> Self { self.$minus(other) }
            fn times(self, other: Self) -> Self { self.$times(other) }
            fn order(self, other: Self) -> Option<Ordering> { self.partial_cmp(&other) }
        }
    )*};
}

use std::ops::{Add, Mul, Sub};
numbers!(wrapping_add wrapping_sub wrapping_mul: i8 u8 i16 u16 i32 u32 i64 u64 i128 u128);
numbers!(add sub mul: f32 f64);

/// A complex number: the real part, then the imaginary one.
impl<T: Number> Number for [T; 2] {
    fn from_bool(value: bool) -> Self {
        [T::from_bool(value), T::from_bool(false)]
    }

    fn plus(self, [c, d]: Self) -> Self {
        [self[0].plus(c), self[1].plus(d)]
    }

    fn minus(self, [c, d]: Self) -> Self {
        [self[0].minus(c), self[1].minus(d)]
    }

    fn times(self, [c, d]: Self) -> Self {
        let [a, b] = self;
        [a.times(c).minus(b.times(d)), a.times(d).plus(b.times(c))]
    }

    fn order(self, [c, d]: Self) -> Option<Ordering> {
        [self[0].order(c), self[1].order(d)]
            .iter()
            .all(|part| *part == Some(Ordering::Equal))
            .then_some(Ordering::Equal)
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
struct LongDouble([u8; 16]);

// SAFETY: these match long_double.c, which touches the 16 bytes behind each pointer and nothing else.
unsafe extern "C" {
    safe fn weft_long_double_apply(a: &mut LongDouble, operator: c_int, b: &LongDouble);
    safe fn weft_long_double_compare(a: &LongDouble, b: &LongDouble) -> c_int;
    safe fn weft_long_double_from_int(a: &mut LongDouble, value: c_int);
}

impl LongDouble {
    fn with(mut self, operator: u8, other: Self) -> Self {
        weft_long_double_apply(&mut self, operator.into(), &other);
        self
    }
}

impl Number for LongDouble {
    fn from_bool(value: bool) -> Self {
        let mut result = LongDouble([0; 16]);
        weft_long_double_from_int(&mut result, value.into());
        result
    }

    fn plus(self, other: Self) -> Self {
        self.with(b'+', other)
    }

    fn minus(self, other: Self) -> Self {
        self.with(b'-', other)
    }

    fn times(self, other: Self) -> Self {
        self.with(b'*', other)
    }

    fn order(self, other: Self) -> Option<Ordering> {
        Some(weft_long_double_compare(&self, &other))
            .filter(|sign| *sign != 2)
            .map(|sign| sign.cmp(&0))
    }
}
