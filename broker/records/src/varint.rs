//! Kafka's variable-length integers: seven bits a byte, low bits first, signed ones zigzagged.

/// Appends an unsigned value.
#[inline]
pub fn put_unsigned(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// Appends a signed value.
#[inline]
pub fn put(out: &mut Vec<u8>, value: i64) {
    put_unsigned(out, zigzag(value));
}

/// How many bytes [`put`] appends.
#[inline]
pub fn size(value: i64) -> usize {
    (zigzag(value) | 1).ilog2() as usize / 7 + 1
}

/// Takes an unsigned value from the front of `input`.
#[inline]
pub fn take_unsigned(input: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for (index, &byte) in input.iter().enumerate().take(10) {
        value |= u64::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            *input = &input[index + 1..];
            return Some(value);
        }
    }
    None
}

/// Takes a signed value from the front of `input`.
#[inline]
pub fn take(input: &mut &[u8]) -> Option<i64> {
    take_unsigned(input).map(|raw| (raw >> 1) as i64 ^ -((raw & 1) as i64))
}

/// Takes a signed value of at most five bytes, as Java reads a 32-bit one.
#[inline]
pub fn take_short(input: &mut &[u8]) -> Option<i64> {
    let length = input.len();
    take(input).filter(|_| length - input.len() <= 5)
}

fn zigzag(value: i64) -> u64 {
    (value << 1 ^ value >> 63) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn edge_values_round_trip_in_the_stated_size() {
        for value in [0, -1, 1, 63, -64, 64, 8191, 8192, i64::from(i32::MAX), i64::MAX, i64::MIN] {
            let mut bytes = Vec::new();
            put(&mut bytes, value);
            assert_eq!(bytes.len(), size(value));
            assert_eq!(take(&mut &bytes[..]), Some(value));
            assert_eq!(take(&mut &bytes[..bytes.len() - 1]), None);
        }
    }
}
