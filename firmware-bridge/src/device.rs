//! The gateway's side of the protocol that `dormouse-client` speaks.

mod convert;
mod decode;
mod ledger;
mod link;
mod shape;
mod tcp;
#[cfg(test)]
mod tests;

pub use tcp::serve;
