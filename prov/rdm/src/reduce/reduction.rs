//! Applying an operator to arrays, and atomically to a target's memory.

use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;
use weft_transport::{Span, View};
use zerocopy::IntoBytes;

use super::number::{LongDouble, combine};
use super::operator::{Datatype, Operator};

/// The most bytes that one operation updates: its operands and comparands fill one frame.
pub const MAX_BYTES: usize = crate::wire::MAX_PAYLOAD / 2;

/// An operator and a type that it is defined for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reduction {
    op: Operator,
    datatype: Datatype,
}

impl Reduction {
    pub fn new(op: Operator, datatype: Datatype) -> Option<Reduction> {
        use Operator::*;
        let valid = match op {
            Or | And | Xor | SwapMasked => {
                !(Datatype::F32..=Datatype::ComplexLongDouble).contains(&datatype)
            }
            Min | Max | SwapLe | SwapLt | SwapGe | SwapGt => !matches!(
                datatype,
                Datatype::ComplexF32 | Datatype::ComplexF64 | Datatype::ComplexLongDouble
            ),
            _ => true,
        };
        valid.then_some(Reduction { op, datatype })
    }

    pub fn operator(self) -> Operator {
        self.op
    }

    pub fn size(self) -> usize {
        self.datatype.size()
    }

    /// How many arrays of values come with it: operands, then comparands.
    pub fn arrays(self) -> usize {
        usize::from(self.op != Operator::Read) + usize::from(self.op.compares())
    }

    pub(crate) fn pack(self, fetch: bool) -> u64 {
        self.op as u64 | (self.datatype as u64) << 8 | u64::from(fetch) << 16
    }

    pub(crate) fn unpack(word: u64) -> Option<(Reduction, bool)> {
        let [op, datatype, fetch, ..] = word.to_le_bytes();
        let operator = Operator::from_number(op.into())?;
        let datatype = Datatype::from_number(datatype.into())?;
        Some((Reduction::new(operator, datatype)?, fetch != 0))
    }

    /// Applies the operation to each element of `values`, which nobody else is using.
    pub fn combine(self, values: &mut [u8], operands: &[u8], comparands: &[u8]) {
        let combine = match self.datatype {
            Datatype::I8 => combine::<i8>,
            Datatype::U8 => combine::<u8>,
            Datatype::I16 => combine::<i16>,
            Datatype::U16 => combine::<u16>,
            Datatype::I32 => combine::<i32>,
            Datatype::U32 => combine::<u32>,
            Datatype::I64 => combine::<i64>,
            Datatype::U64 => combine::<u64>,
            Datatype::I128 => combine::<i128>,
            Datatype::U128 => combine::<u128>,
            Datatype::F32 => combine::<f32>,
            Datatype::F64 => combine::<f64>,
            Datatype::LongDouble => combine::<LongDouble>,
            Datatype::ComplexF32 => combine::<[f32; 2]>,
            Datatype::ComplexF64 => combine::<[f64; 2]>,
            Datatype::ComplexLongDouble => combine::<[LongDouble; 2]>,
        };
        combine(self.op, values, operands, comparands);
    }

    /// Updates each element of `targets`, and appends the earlier values to `old`. `lock` is `Config::atomics`.
    pub(crate) fn execute(
        self,
        targets: &[Span],
        payload: View,
        old: &mut Vec<u8>,
        lock: &Mutex<()>,
    ) {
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
            let before = update(cell, self.op == Operator::Read, lock, |value| {
                self.combine(value, &inputs[0], &inputs[1])
            });
            old.extend_from_slice(&before[..size]);
        }
    }
}

/// Changes one element and returns its earlier bytes. An aligned element of up to 8 bytes is swapped by the
/// CPU, which also holds against other processes that map it and against the application's own atomics.
fn update(cell: Span, read_only: bool, lock: &Mutex<()>, change: impl Fn(&mut [u8])) -> [u8; 32] {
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
            let _one_at_a_time = lock.lock();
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
