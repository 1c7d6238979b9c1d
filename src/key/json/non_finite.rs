//! `NaN` and the infinities, which JSON lacks and Python writes all the same.

const WORDS: [&str; 3] = ["NaN", "Infinity", "-Infinity"];
/// Valid wherever a number is, and never a key.
const STAND_IN: &str = "[]";

/// `text` with those words replaced outside its strings, or `None` if it has none.
pub fn replace(text: &str) -> Option<String> {
    let (bytes, mut replaced) = (text.as_bytes(), String::new());
    let (mut at, mut copied, mut in_string) = (0, 0, false);
    while let Some(byte) = bytes.get(at) {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' if in_string => at += 1,
            b'N' | b'I' | b'-' if !in_string => {
                if let Some(word) = WORDS.iter().find(|word| text[at..].starts_with(**word)) {
                    replaced.extend([&text[copied..at], STAND_IN]);
                    at += word.len();
                    copied = at;
                    continue;
                }
            }
            _ => {}
        }
        at += 1;
    }
    (copied > 0).then(|| replaced + &text[copied..])
}
