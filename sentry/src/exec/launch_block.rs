//! Lays a command out as init will find it in its memory.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use nix::Result;
use nix::errno::Errno;
use zerocopy::IntoBytes;

use super::abi::{self, COMMAND_SPACE, Launch};
use crate::protocol::{Command, FileOp};

/// The bytes to write at `base`: a [`Launch`], then its strings, then its pointer lists.
///
/// `shell` runs a file that is neither a program nor a script, as `execvp` has it.
pub fn lay_out(base: u64, path: &[u8], shell: Option<&[u8]>, command: &Command) -> Result<Vec<u8>> {
    let mut block = vec![0; size_of::<Launch>()];
    let mut place = |text: &[u8]| {
        let address = base + block.len() as u64;
        block.extend(text.iter().chain(&[0]));
        address
    };
    let (path, shell) = (place(path), shell.map_or(0, &mut place));
    let mut list = |words: &[OsString]| -> Vec<u64> {
        words.iter().map(|word| place(word.as_bytes())).chain([0]).collect()
    };
    let (arg_list, env_list) = (list(&command.args), list(&command.env));

    let spare_slot = size_of::<u64>();
    block.resize(block.len().next_multiple_of(spare_slot) + spare_slot, 0);
    let args = base + block.len() as u64;
    block.extend(arg_list.as_bytes());
    let env = base + block.len() as u64;
    block.extend(env_list.as_bytes());

    let (ignored_signals, terminal) =
        (command.ignored_signals, command.terminal.map_or(3, u64::from));
    let (file_op, mode) = match command.file_op {
        None => (0, 0),
        Some(FileOp::Read) => (abi::READ_FILE, 0),
        Some(FileOp::Write { mode }) => (abi::WRITE_FILE, mode.map_or(abi::SAME_MODE, u64::from)),
        Some(FileOp::List) => (abi::LIST_FOLDER, 0),
        Some(FileOp::Pack) => (abi::PACK_FOLDER, 0),
        Some(FileOp::Unpack) => (abi::UNPACK_FOLDER, 0),
        Some(FileOp::Remove) => (abi::REMOVE, 0),
    };
    let launch = Launch { path, args, env, shell, ignored_signals, terminal, file_op, mode };
    block[..size_of::<Launch>()].copy_from_slice(launch.as_bytes());
    if block.len() > COMMAND_SPACE { Err(Errno::E2BIG) } else { Ok(block) }
}
