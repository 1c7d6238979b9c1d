//! Reads the child's output by lines, in bounded memory however long they are.

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};

const MAX_PIECE: u64 = 64 << 10;
/// Enough for the 300 characters of a reason, even if each is written as two `\u` escapes.
const MAX_STRING: usize = 4 << 10;
const MAX_KEPT: usize = 1 << 20;

/// Passes on each line that is not blank. A long one is abridged.
pub async fn each_line(pipe: impl AsyncRead + Unpin, mut on_line: impl FnMut(&str)) {
    let mut pass_on = |line: &[u8]| {
        if let line @ [_, ..] = line.trim_ascii_end() {
            on_line(&String::from_utf8_lossy(line));
        }
    };
    let mut long: Option<AbridgedLine> = None;
    each_piece(pipe, |piece| {
        let ends_line = piece.ends_with(b"\n");
        if ends_line && long.is_none() {
            return pass_on(piece);
        }
        long.get_or_insert_default().extend(piece);
        long.take_if(|_| ends_line).into_iter().for_each(|line| pass_on(&line.finish()));
    })
    .await;
    long.into_iter().for_each(|line| pass_on(&line.finish()));
}

/// Passes on each line with its ending, or a long one in pieces.
pub async fn each_piece(pipe: impl AsyncRead + Unpin, mut on_piece: impl FnMut(&[u8])) {
    let (mut pipe, mut piece) = (BufReader::new(pipe), Vec::new());
    while let Ok(1..) = (&mut pipe).take(MAX_PIECE).read_until(b'\n', &mut piece).await {
        on_piece(&piece);
        piece.clear();
    }
}

/// A line of JSON without what no answer needs: the ends of long strings, and the contents of
/// nested lists and objects.
#[derive(Default)]
struct AbridgedLine {
    kept: Vec<u8>,
    depth: usize,
    string: Option<OpenString>,
}

#[derive(Default)]
struct OpenString {
    /// Grows only between escapes, so that none is cut in two.
    length: usize,
    after_backslash: bool,
    hex_digits_left: u8,
}

impl AbridgedLine {
    fn extend(&mut self, piece: &[u8]) {
        for &byte in piece {
            if self.keeps(byte) && self.kept.len() < MAX_KEPT {
                self.kept.push(byte);
            }
        }
    }

    fn finish(self) -> Vec<u8> {
        self.kept
    }

    fn keeps(&mut self, byte: u8) -> bool {
        let Some(string) = &mut self.string else {
            let before = self.depth;
            match byte {
                b'"' => self.string = Some(OpenString::default()),
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
            return before.min(self.depth) <= 1;
        };
        if std::mem::take(&mut string.after_backslash) {
            string.hex_digits_left = if byte == b'u' { 4 } else { 0 };
        } else if string.hex_digits_left > 0 {
            string.hex_digits_left -= 1;
        } else if byte == b'"' {
            self.string = None;
            return self.depth <= 1;
        } else {
            string.length += 1;
            string.after_backslash = byte == b'\\';
        }
        self.depth <= 1 && string.length <= MAX_STRING
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::handler::Failure;
    use crate::handler::outcome::Outcome;
    use crate::key::Shard;
    use crate::testing::seeded;

    fn read(line: &str) -> Outcome {
        let mut abridged = AbridgedLine::default();
        line.as_bytes().chunks(1000).for_each(|piece| abridged.extend(piece));
        let kept = abridged.finish();
        assert!(kept.len() < 7 * MAX_STRING);
        serde_json::from_str(&String::from_utf8_lossy(&kept)).unwrap()
    }

    #[test]
    fn a_reason_that_is_no_valid_text_does_not_cost_the_answer() {
        for (error, reason) in [(r#""\udc80""#, r#""\udc80""#), ("42", "42")] {
            let answer =
                read(&format!(r#"{{"shard":1,"id":"a","outcome":"retry","error":{error}}}"#));
            assert_eq!(answer.result().unwrap_err().reason(), reason);
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_fields_that_follow_long_values_are_found(text in r#"([\]\["\\{}\x01]|\PC){3,9}"#) {
            let error = text.repeat(2000);
            let line = json!({
                "detail": [{"shard": 9, "text": error}], "error": error,
                "id": "a", "outcome": "reject", "shard": 1,
            });
            let answer = read(&line.to_string());
            prop_assert_eq!((answer.shard, answer.id.as_deref()), (Some(Shard(1)), Some("a")));
            prop_assert_eq!(answer.result().unwrap_err().reason, Failure::reject(error).reason);
        }
    }
}
