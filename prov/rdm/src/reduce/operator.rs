//! libfabric's atomic operators and datatypes.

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
    Datatype: I8 U8 I16 U16 I32 U32 I64 U64 F32 F64 ComplexF32 ComplexF64 LongDouble ComplexLongDouble I128 U128
}

numbered! {
    /// Numbered as in libfabric; fi_atomic(3) defines each.
    Operator: Min Max Sum Product LogicalOr LogicalAnd Or And LogicalXor Xor Read Write
        SwapEq SwapNe SwapLe SwapLt SwapGe SwapGt SwapMasked Difference
}

impl Datatype {
    pub fn size(self) -> usize {
        [1, 1, 2, 2, 4, 4, 8, 8, 4, 8, 8, 16, 16, 32, 16, 16][self as usize]
    }
}

impl Operator {
    pub fn compares(self) -> bool {
        (Operator::SwapEq..=Operator::SwapMasked).contains(&self)
    }
}
