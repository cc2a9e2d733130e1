//! How bytes are laid out, whichever file they are in.

mod columns;
mod frame;
mod pack;

pub(crate) use frame::{Frame, Place, Salt};
pub(crate) use pack::{Pack, Packer};

/// The version of every format in the folder. Each frame carries it, as does the head of each checkpoint.
pub(crate) const VERSION: u8 = 1;
