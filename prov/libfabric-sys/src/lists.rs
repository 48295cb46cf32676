//! Turns the lists in `constants.rs` and `grown.rs` into items.

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => { $(pub const $name: $type = $value;)* };
}

macro_rules! structures {
    ($($name:ident { $($field:ident: $type:ty,)* })*) => {$(
        #[derive(Clone, Copy, Debug, Default)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),* }
    )*};
}
