//! Cuts a byte stream into lines, as people really save them.

use std::io::{self, Read};

use anyhow::{Context, bail};

/// Leaves room for framing within Kafka's default limit of 1,048,588 bytes a batch.
pub const MAX_LINE_BYTES: usize = 1_000_000;

/// Hands out whole lines in chunks: as many as one read brings, so that a file goes in large batches and
/// a slow pipe is not kept waiting.
pub struct Chunks<R> {
    input: R,
    buffer: Vec<u8>,
    /// How much of the buffer holds input that has not been handed out.
    filled: usize,
    lines_read: u64,
    ended: bool,
}

/// Whole lines.
pub struct Chunk {
    text: Vec<u8>,
    first_number: u64,
}

impl<R: Read> Chunks<R> {
    pub fn new(input: R) -> Self {
        // The longest line, with a byte order mark and CRLF.
        Self { input, buffer: vec![0; MAX_LINE_BYTES + 5], filled: 0, lines_read: 0, ended: false }
    }

    /// Blocks until there is at least one more line. A line that is too long comes out cut short, still
    /// too long.
    pub fn read(&mut self) -> anyhow::Result<Option<Chunk>> {
        let mut end = None;
        while end.is_none() && !self.ended && self.filled < self.buffer.len() {
            let count = match self.input.read(&mut self.buffer[self.filled..]) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                count => count.context("cannot read standard input")?,
            };
            let fresh = &self.buffer[self.filled..][..count];
            end = memchr::memrchr(b'\n', fresh).map(|at| self.filled + at + 1);
            self.filled += count;
            self.ended = count == 0;
        }
        let end = end.unwrap_or(self.filled);
        let mut text = &self.buffer[..end];
        if self.lines_read == 0 {
            if text.starts_with(b"\xff\xfe") || text.starts_with(b"\xfe\xff") {
                bail!("the input is UTF-16; convert it with `iconv -f UTF-16 -t UTF-8`");
            }
            text = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text);
        }
        let chunk = Chunk { text: text.to_vec(), first_number: self.lines_read + 1 };
        self.lines_read += memchr::memchr_iter(b'\n', text).count() as u64;
        self.buffer.copy_within(end..self.filled, 0);
        self.filled -= end;
        Ok((end > 0).then_some(chunk))
    }
}

impl Chunk {
    /// Each line that is not blank, with its number and without its ending.
    pub fn lines(&self) -> impl Iterator<Item = (u64, &[u8])> {
        let mut start = 0;
        let lines = memchr::memchr_iter(b'\n', &self.text).chain([self.text.len()]).map(move |end| {
            let line = &self.text[start..end];
            start = end + 1;
            line.strip_suffix(b"\r").unwrap_or(line)
        });
        let is_blank = |line: &[u8]| line.len() <= MAX_LINE_BYTES && line.trim_ascii().is_empty();
        (self.first_number..).zip(lines).filter(move |(_, line)| !is_blank(line))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines_of(input: impl Read) -> Vec<(u64, Vec<u8>)> {
        let mut chunks = Chunks::new(input);
        let mut lines = Vec::new();
        while let Some(chunk) = chunks.read().unwrap() {
            lines.extend(chunk.lines().map(|(number, line)| (number, line.to_vec())));
        }
        lines
    }

    #[test]
    fn untidy_text_gives_clean_lines_wherever_the_reads_fall() {
        let text = b"\xef\xbb\xbfone\r\n\r\n  \n two \n\nthree";
        let expected = [(1, b"one".to_vec()), (4, b" two ".to_vec()), (6, b"three".to_vec())];
        for cut in 0..text.len() {
            assert_eq!(lines_of(text[..cut].chain(&text[cut..])), expected, "cut at {cut}");
        }
    }

    #[test]
    fn the_longest_line_passes_whole_and_a_longer_one_shows_as_too_long() {
        let longest = vec![b'x'; MAX_LINE_BYTES];
        let text = [b"\xef\xbb\xbf", &longest[..], b"\r\nnext"].concat();
        assert_eq!(lines_of(&text[..]), [(1, longest), (2, b"next".to_vec())]);
        let endless = Chunks::new(io::repeat(b'x')).read().unwrap().unwrap();
        assert!(endless.lines().next().unwrap().1.len() > MAX_LINE_BYTES);
    }

    #[test]
    fn utf16_is_named() {
        let error = Chunks::new(&b"\xff\xfea\0\n\0"[..]).read().err().unwrap();
        assert!(error.to_string().contains("UTF-16"));
    }
}
