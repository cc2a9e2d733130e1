//! The promise, as a check: each thing that was sent arrives once, and in order.

/// The first way in which what arrived differs from what was sent.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Flaw<T> {
    /// It was sent, and did not arrive.
    #[error("lost: {0:?}")]
    Lost(T),
    /// It arrived more often than it was sent.
    #[error("repeated: {0:?}")]
    Repeated(T),
    /// It arrived before something that was sent earlier.
    #[error("out of order: {0:?}")]
    Early(T),
    /// It arrived, and was never sent.
    #[error("never sent: {0:?}")]
    Foreign(T),
}

/// Checks that `arrived` is exactly `sent`, and names the first flaw if it is not.
pub fn once_in_order<'a, T: PartialEq>(sent: &'a [T], arrived: &'a [T]) -> Result<(), Flaw<&'a T>> {
    let agreed = sent.iter().zip(arrived).take_while(|(sent, arrived)| sent == arrived).count();
    let (still_due, rest) = (&sent[agreed..], &arrived[agreed..]);
    match (still_due.first(), rest.first()) {
        (_, Some(next)) if !sent.contains(next) => Err(Flaw::Foreign(next)),
        (_, Some(next)) if !still_due.contains(next) => Err(Flaw::Repeated(next)),
        (Some(due), _) if !rest.contains(due) => Err(Flaw::Lost(due)),
        (_, Some(next)) => Err(Flaw::Early(next)),
        (_, None) => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SENT: [u8; 4] = [1, 2, 3, 4];

    #[test]
    fn a_faithful_copy_passes() {
        assert_eq!(once_in_order(&SENT, &SENT), Ok(()));
    }

    #[test]
    fn a_loss_is_caught_wherever_it_is_planted() {
        for place in 0..SENT.len() {
            let mut arrived = SENT.to_vec();
            let lost = arrived.remove(place);
            assert_eq!(once_in_order(&SENT, &arrived), Err(Flaw::Lost(&lost)));
        }
    }

    #[test]
    fn a_duplicate_is_caught_wherever_it_is_planted() {
        for (original, repeated) in SENT.iter().enumerate() {
            for place in original + 1..=SENT.len() {
                let mut arrived = SENT.to_vec();
                arrived.insert(place, *repeated);
                assert_eq!(once_in_order(&SENT, &arrived), Err(Flaw::Repeated(repeated)));
            }
        }
    }

    #[test]
    fn a_swap_and_an_altered_item_are_caught() {
        assert_eq!(once_in_order(&SENT, &[1, 3, 2, 4]), Err(Flaw::Early(&3)));
        assert_eq!(once_in_order(&SENT, &[1, 9, 3, 4]), Err(Flaw::Foreign(&9)));
    }
}
