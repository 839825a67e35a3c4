//! The sockets, DNS and gateway of the usrun sandbox.
