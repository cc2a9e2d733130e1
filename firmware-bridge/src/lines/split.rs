//! Cuts a stream of bytes into lines, as sensors print them and people save them.

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// Finds the lines in bytes that arrive in any pieces. It skips blank ones, and holds at most one.
#[derive(Debug)]
pub struct Splitter {
    max_bytes: usize,
    /// A second byte that ends a line, or LF again.
    other_ending: u8,
    /// The start of a line whose end has yet to come, or the line last handed out.
    held: Vec<u8>,
    is_held_spent: bool,
    /// The rest of a line that was too long is still to come.
    is_skipping: bool,
    is_after_cr: bool,
    lines_ended: u64,
}

/// A line, without its ending or a byte order mark.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Line<'a> {
    /// From 1, counting blank lines.
    pub number: u64,
    /// What it holds.
    pub text: &'a [u8],
    /// Whether it is too long, so that this is only its start.
    pub is_cut: bool,
}

impl Splitter {
    /// Lines end with LF or CRLF, and with a lone CR if `cr_ends_lines`.
    pub fn new(max_bytes: usize, cr_ends_lines: bool) -> Self {
        Self {
            max_bytes,
            other_ending: if cr_ends_lines { b'\r' } else { b'\n' },
            held: Vec::new(),
            is_held_spent: false,
            is_skipping: false,
            is_after_cr: false,
            lines_ended: 0,
        }
    }

    /// Takes the next line off `input`. `None` means that all of `input` is used up. A line that is too long
    /// comes as soon as that is known.
    pub fn next<'a, 'input: 'a>(&'a mut self, input: &mut &'input [u8]) -> Option<Line<'a>> {
        // The longest line, with a byte order mark and a CR, and one more to show that it is too long.
        let most_held = self.max_bytes + BYTE_ORDER_MARK.len() + 2;
        loop {
            self.drop_spent();
            if !input.is_empty() && std::mem::take(&mut self.is_after_cr) {
                *input = input.strip_prefix(b"\n").unwrap_or(input);
            }
            let (number, end) = (self.lines_ended + 1, memchr::memchr2(b'\n', self.other_ending, input));
            let piece = &input[..end.unwrap_or(input.len())];
            self.is_after_cr |= end.is_some_and(|end| input[end] == b'\r');
            *input = input.get(piece.len() + 1..).unwrap_or_default();
            self.lines_ended += u64::from(end.is_some());

            if self.is_skipping {
                end?;
                self.is_skipping = false;
            } else if end.is_some() && self.held.is_empty() {
                if let Some(line) = Line::of(piece, number, self.max_bytes) {
                    return Some(line);
                }
            } else {
                self.held.extend_from_slice(&piece[..piece.len().min(most_held - self.held.len())]);
                if end.is_none() && self.held.len() < most_held {
                    return None;
                }
                (self.is_held_spent, self.is_skipping) = (true, end.is_none());
                if Line::of(&self.held, number, self.max_bytes).is_some() {
                    return Line::of(&self.held, number, self.max_bytes);
                }
            }
        }
    }

    /// The last line, if the stream ended in the middle of one. What follows is a new stream.
    pub fn finish(&mut self) -> Option<Line<'_>> {
        self.drop_spent();
        (self.is_held_spent, self.is_skipping, self.is_after_cr) = (true, false, false);
        Line::of(&self.held, std::mem::take(&mut self.lines_ended) + 1, self.max_bytes)
    }

    fn drop_spent(&mut self) {
        if std::mem::take(&mut self.is_held_spent) {
            self.held.clear();
        }
    }
}

impl<'a> Line<'a> {
    /// Any line may have a byte order mark, since files get joined.
    fn of(bytes: &'a [u8], number: u64, max_bytes: usize) -> Option<Self> {
        let text = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes);
        let text = text.strip_suffix(b"\r").unwrap_or(text);
        let is_cut = text.len() > max_bytes;
        let text = &text[..text.len().min(max_bytes)];
        (is_cut || !text.trim_ascii().is_empty()).then_some(Self { number, text, is_cut })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Wherever the reads fall, the lines are the same.
    fn lines_of(text: &[u8], cr_ends_lines: bool) -> Vec<String> {
        let show = |Line { number, text, is_cut }: Line| {
            format!("{number}:{}{}", text.escape_ascii(), if is_cut { "…" } else { "" })
        };
        let read_by = |size| {
            let (mut splitter, mut lines) = (Splitter::new(5, cr_ends_lines), Vec::new());
            for mut piece in text.chunks(size) {
                while let Some(line) = splitter.next(&mut piece) {
                    lines.push(show(line));
                }
                assert!(piece.is_empty());
            }
            lines.extend(splitter.finish().map(show));
            assert!(splitter.finish().is_none());
            lines
        };
        (2..=text.len()).for_each(|size| assert_eq!(read_by(size), read_by(1), "in reads of {size}"));
        read_by(1)
    }

    #[test]
    fn untidy_text_gives_clean_lines() {
        let text = b"\xef\xbb\xbfone\r\n\r\n  \n two \n\n\xef\xbb\xbfa\rb\r\nlast";
        assert_eq!(lines_of(text, false), ["1:one", "4: two ", "6:a\\rb", "7:last"]);
        assert_eq!(lines_of(text, true), ["1:one", "4: two ", "6:a", "7:b", "8:last"]);
    }

    #[test]
    fn a_line_past_the_limit_is_cut_and_the_next_is_read() {
        let text = b"\xef\xbb\xbf12345\r\n123456\n12345678901234567890123\r\nnext\n";
        for cr_ends_lines in [false, true] {
            assert_eq!(lines_of(text, cr_ends_lines), ["1:12345", "2:12345…", "3:12345…", "4:next"]);
        }
    }
}
