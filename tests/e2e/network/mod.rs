//! The network: sockets behave as Linux's do, and only what the rules allow is reached.

mod gateway;
mod mocks;
mod sockets;
