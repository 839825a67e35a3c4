//! Turns a function with typed arguments into a handler: registers are decoded once, here.

use nix::Result;

use crate::syscalls::{Argument, Call};
use crate::task::Reply;

type Run = dyn Fn(&Call) -> Result<Reply> + Send + Sync;

pub struct Handler {
    pub run: Box<Run>,
    /// The call's arguments, for `--strace`.
    pub describe: fn(&Call) -> Vec<String>,
}

pub trait IntoHandler<Arguments> {
    fn into_handler(self) -> Handler;
}

macro_rules! handler_of {
    ($($index:tt $type:ident)*) => {
        impl<F, $($type: Argument),*> IntoHandler<($($type,)*)> for F
        where
            F: Fn(&Call, $($type),*) -> Result<Reply> + Send + Sync + 'static,
        {
            fn into_handler(self) -> Handler {
                Handler {
                    run: Box::new(move |call| self(call, $($type::decode(call.args()[$index])),*)),
                    describe: |_call| vec![$($type::decode(_call.args()[$index]).describe(_call.memory())),*],
                }
            }
        }
    };
}

handler_of!();
handler_of!(0 A);
handler_of!(0 A 1 B);
handler_of!(0 A 1 B 2 C);
handler_of!(0 A 1 B 2 C 3 D);
handler_of!(0 A 1 B 2 C 3 D 4 E);
handler_of!(0 A 1 B 2 C 3 D 4 E 5 G);
