//! Ties a gateway's identity to its board, so that copies of one card become different gateways.
//!
//! The metadata holds a hash of the board's serial number, or zero if it had none, as the emulator in which an image
//! is made has not. A cluster is tied to no board.

use dormouse_cluster::Metadata;
use uuid::Uuid;

/// Seeds this thread's random numbers from the system, since boards without a clock all start at the same time.
/// A simulation seeds them itself.
pub(crate) fn seed() {
    fastrand::seed(Uuid::new_v4().as_u64_pair().1);
}

pub(crate) fn random_id() -> Uuid {
    uuid::Builder::from_random_bytes(fastrand::u128(..).to_le_bytes()).into_uuid()
}

/// Gives `metadata` a new id and name if it has none, or if they are another board's. Returns whether it did.
pub(crate) fn claim(metadata: &mut Metadata, board: Option<&str>, given_name: Option<&str>) -> bool {
    let (owner, board) = (metadata.board, board.map_or(0, hash));
    let has_moved = !metadata.cluster_id.is_nil() && board != 0 && owner != board;
    if !has_moved && !metadata.cluster_id.is_nil() {
        return false;
    }
    let id = random_id().as_u128();
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    (metadata.cluster_id, metadata.board) = (Uuid::from_u128(id), board);
    let old_name = std::mem::replace(&mut metadata.gateway_name, format!("{host}-{:08x}", id >> 96));
    if let Some(name) = given_name.filter(|_| has_moved) {
        log::warn!(
            "the data folder comes from another board, so the gateway takes a new id, but --gateway-name keeps it \
             {name:?}; if this is a clone, give it a name of its own"
        );
    } else if has_moved {
        log::warn!(
            "the data folder comes from another board, so the gateway that was {old_name:?} takes a new identity"
        );
    }
    true
}

/// What is left of a cluster keeps its identity on this board.
pub(crate) fn adopt(metadata: &mut Metadata, board: Option<&str>) {
    metadata.board = board.map_or(0, hash);
}

/// FNV-1a. It is part of the stored format.
fn hash(board: &str) -> u64 {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    board.bytes().fold(0xcbf2_9ce4_8422_2325, step).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_identity_changes_only_on_a_board_that_is_known_to_be_another() {
        let mut metadata = Metadata::default();
        let boards = [None, None, Some("a"), Some("a"), None, Some("b")];
        assert_eq!(
            boards.map(|board| claim(&mut metadata, board, None)),
            [true, false, true, false, false, true]
        );
    }
}
