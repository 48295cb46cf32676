//! The arithmetic of each operator on each datatype.

use std::cmp::Ordering;
use std::ffi::c_int;
use std::ops::{Add, Mul, Sub};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::operator::Operator;

pub trait Number: Copy + FromBytes + IntoBytes + Immutable {
    fn from_bool(value: bool) -> Self;
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn order(self, other: Self) -> Option<Ordering>;
}

pub fn combine<T: Number>(op: Operator, values: &mut [u8], operands: &[u8], comparands: &[u8]) {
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

fn apply<T: Number>(op: Operator, value: T, operand: T, comparand: T) -> T {
    use Ordering::{Equal, Greater, Less};
    let truth = |x: T| x.order(T::from_bool(false)) != Some(Equal);
    let swap_if = |condition: bool| if condition { operand } else { value };
    let bitwise = |f: fn(u8, u8, u8) -> u8| {
        let mut result = value;
        let inputs = operand.as_bytes().iter().zip(comparand.as_bytes());
        for (byte, (x, mask)) in result.as_mut_bytes().iter_mut().zip(inputs) {
            *byte = f(*byte, *x, *mask);
        }
        result
    };
    match op {
        Operator::Min => swap_if(operand.order(value) == Some(Less)),
        Operator::Max => swap_if(operand.order(value) == Some(Greater)),
        Operator::Sum => value.plus(operand),
        Operator::Difference => value.minus(operand),
        Operator::Product => value.times(operand),
        Operator::LogicalOr => T::from_bool(truth(value) || truth(operand)),
        Operator::LogicalAnd => T::from_bool(truth(value) && truth(operand)),
        Operator::LogicalXor => T::from_bool(truth(value) != truth(operand)),
        Operator::Or => bitwise(|byte, x, _| byte | x),
        Operator::And => bitwise(|byte, x, _| byte & x),
        Operator::Xor => bitwise(|byte, x, _| byte ^ x),
        Operator::SwapMasked => bitwise(|byte, x, mask| x & mask | byte & !mask),
        Operator::Read => value,
        Operator::Write => operand,
        Operator::SwapEq => swap_if(comparand.order(value) == Some(Equal)),
        Operator::SwapNe => swap_if(comparand.order(value) != Some(Equal)),
        Operator::SwapLe => swap_if(comparand.order(value).is_some_and(Ordering::is_le)),
        Operator::SwapLt => swap_if(comparand.order(value) == Some(Less)),
        Operator::SwapGe => swap_if(comparand.order(value).is_some_and(Ordering::is_ge)),
        Operator::SwapGt => swap_if(comparand.order(value) == Some(Greater)),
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
pub struct LongDouble([u8; 16]);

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
